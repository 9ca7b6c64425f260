"""Test scores on real tables with default settings, beside a linear model, LightGBM and CatBoost on the same rows."""

import argparse
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import accuracy_score, r2_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from benchmarks.harness import header, row, scratch, spread, t2g
from data_pipeline.dataset.folder import Dataset


class Table(NamedTuple):
    files: str
    flags: str
    reading: dict[str, Any] | None = None
    """For pandas, which reads the rows for the other models."""
    categories: bool = False
    """The other models are told that every column is a category."""
    allele: str | None = None
    """Take this allele's peptides, with a column for each of their nine letters."""


OURS = "Table2Graph"
PEERS = ("Linear", "LightGBM", "CatBoost")
METRICS = {"binary": "auc", "multiclass": "accuracy", "regression": "r2"}
CRITEO = {"sep": "\t", "names": ["label", *(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27))]}
TABLES = {
    "Criteo": Table("criteo/train.txt.gz", "--format criteo", CRITEO),
    "Terabyte": Table("criteo/terabyte_day_0_part.txt.gz", "--format criteo", CRITEO),
    "Avazu": Table("avazu/train_head.csv.gz", "--target click", categories=True),
    "Frappe": Table("frappe/*.csv.gz", "--target label", categories=True),
    "Credit card": Table("creditcard/*.csv.gz", "--target Class"),
    "Adult": Table("adult/adult.*.gz", "--target last", {"header": None, "comment": "|", "skipinitialspace": True}),
    "Bank": Table("bank_marketing/*.csv.gz", "--target y", {"sep": ";"}),
    "Covertype": Table("covertype/train.csv.gz", "--target Cover_Type"),
    "Housing": Table("california_housing/housing.csv", "--target median_house_value"),
    "IEDB": Table("iedb_mhc1/three_alleles_9mers.csv", "--target binder --ignore ic50"),
    **{
        f"IEDB {allele}": Table("iedb_mhc1/three_alleles_9mers.csv", "--target binder", allele=allele)
        for allele in ("A*02:01", "A*02:06", "A*24:02")
    },
    "p53": Table("p53_pathways/expression.csv.gz", "--target mutation"),
}


def sources(table: Table, data: Path, folder: Path) -> list[Path]:
    files = sorted(data.glob(table.files))
    if table.allele is None:
        return files
    frame = pd.read_csv(files[0])
    frame = frame[frame["allele"].str.endswith(table.allele)]
    letters = {f"position{i + 1}": frame["peptide"].str[i] for i in range(9)}
    pd.DataFrame(letters | {"binder": frame["binder"]}).to_csv(folder / "letters.csv", index=False)
    return [folder / "letters.csv"]


def split_rows(dataset: Dataset, split: str) -> tuple[np.ndarray, np.ndarray]:
    """Row numbers in the source, and targets: values, or the places of classes."""
    shards = [dataset.map(split, i) for i in range(len(dataset.shards[split]))]
    rows = np.concatenate([x.row for x in shards])
    targets = np.concatenate([x.target for x in shards])
    return rows, targets.astype(int) if dataset.schema.target.classes else targets


def score(model: Any, task: str, frame: pd.DataFrame, truth: np.ndarray) -> float:
    """By the task's metric in METRICS."""
    if task == "binary":
        return roc_auc_score(truth, model.predict_proba(frame)[:, 1]) if 0 < truth.mean() < 1 else np.nan
    metric = r2_score if task == "regression" else accuracy_score
    return metric(truth, np.ravel(model.predict(frame)))


def features(table: Table, files: list[Path], dataset: Dataset) -> pd.DataFrame:
    frame = pd.concat([pd.read_csv(file, **table.reading or {}) for file in files], ignore_index=True)
    frame = frame.iloc[:, :-1] if "--target last" in table.flags else frame[list(dataset.schema.columns)]
    texts = [name for name in frame if table.categories or not pd.api.types.is_numeric_dtype(frame[name])]
    frame[texts] = frame[texts].map(str)
    return frame.astype(dict.fromkeys(texts, "category")).set_axis([f"c{i}" for i in range(frame.shape[1])], axis=1)


def references(frame: pd.DataFrame, dataset: Dataset, with_catboost: bool) -> dict[str, tuple[float, float]]:
    """Each peer's test score and seconds. The validation rows choose the linear model's penalty, and stop CatBoost."""
    task = dataset.schema.target.task
    splits = (split_rows(dataset, split) for split in ("train", "valid", "test"))
    training, valid, test = ((frame.iloc[rows], targets) for rows, targets in splits)
    is_regression = task == "regression"

    def linear_with(c: float) -> Any:
        coding = make_column_transformer(
            (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_include="category")),
            remainder=make_pipeline(SimpleImputer(), StandardScaler()),
        )
        model = Ridge(1 / c) if is_regression else LogisticRegression(C=c, max_iter=2000)
        return make_pipeline(coding, model).fit(*training)

    def linear() -> Any:
        return max(map(linear_with, (1, 0.05)), key=lambda model: score(model, task, *valid))

    def lightgbm() -> Any:
        return (LGBMRegressor if is_regression else LGBMClassifier)(verbose=-1).fit(*training)

    def catboost() -> Any:
        from catboost import CatBoostClassifier, CatBoostRegressor

        categories = list(frame.select_dtypes("category"))
        kind = CatBoostRegressor if is_regression else CatBoostClassifier
        model = kind(cat_features=categories, early_stopping_rounds=50, verbose=0, allow_writing_files=False)
        return model.fit(*training, eval_set=valid)

    peers = {"Linear": linear, "LightGBM": lightgbm} | ({"CatBoost": catboost} if with_catboost else {})
    results = {}
    for name, fit in peers.items():
        start = time.perf_counter()
        model = fit()
        seconds = time.perf_counter() - start
        results[name] = score(model, task, *test), seconds
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the tables")
    parser.add_argument("--only", nargs="+", choices=TABLES, default=[name for name in TABLES if name != "p53"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--catboost", type=int, default=3, help="how many of the seeds CatBoost runs on")
    options = parser.parse_args()
    header("Table", "Rows", OURS, *PEERS[:2], *(f"Ahead of {peer} by" for peer in PEERS), "Seconds of each")
    for name in options.only:
        table = TABLES[name]
        results = []
        for place, seed in enumerate(options.seeds):
            with scratch() as folder:
                files = sources(table, options.data, folder)
                start = time.perf_counter()
                result = t2g("train", *files, *table.flags.split(), "--seed", seed, "--out", folder / "run")
                seconds = time.perf_counter() - start
                dataset = Dataset(folder / "run/dataset")
                ours = result["test"][METRICS[dataset.schema.target.task]]
                peers = references(features(table, files, dataset), dataset, place < options.catboost)
                if ours is not None:  # a tiny table's test rows may hold one class
                    results.append([(ours, seconds), *(peers.get(peer, (np.nan, np.nan)) for peer in PEERS)])
        scores, seconds = np.array(results).T
        means = [f"{each.mean():.4f}" for each in scores[:3]]
        leads = [lead[~np.isnan(lead)] for lead in scores[0] - scores[1:]]
        times = " / ".join(f"{np.nanmedian(each):.1f}" for each in seconds)
        row(name, f"{sum(dataset.rows.values()):,}", *means, *(spread(x) if len(x) else "" for x in leads), times)


if __name__ == "__main__":
    main()
