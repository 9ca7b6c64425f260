"""Test scores on real tables with default settings, beside a linear model and LightGBM on the same rows."""

import argparse
import time
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from benchmarks.harness import header, row, scratch, t2g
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
    """Row numbers in the source, and targets. Of several classes, the second stands against the rest."""
    shards = [dataset.map(split, i) for i in range(len(dataset.shards[split]))]
    rows = np.concatenate([x.row for x in shards])
    targets = np.concatenate([x.target for x in shards])
    return rows, targets == 1 if dataset.schema.target.classes else targets


def score(truth: np.ndarray, predictions: np.ndarray) -> float:
    if truth.dtype != bool:
        return r2_score(truth, predictions)
    return roc_auc_score(truth, predictions) if 0 < truth.mean() < 1 else np.nan


def features(table: Table, files: list[Path], dataset: Dataset) -> pd.DataFrame:
    frame = pd.concat([pd.read_csv(file, **table.reading or {}) for file in files], ignore_index=True)
    frame = frame.iloc[:, :-1] if "--target last" in table.flags else frame[list(dataset.schema.columns)]
    texts = [name for name in frame if table.categories or not pd.api.types.is_numeric_dtype(frame[name])]
    frame[texts] = frame[texts].map(str)
    return frame.astype(dict.fromkeys(texts, "category")).set_axis([f"c{i}" for i in range(frame.shape[1])], axis=1)


def references(frame: pd.DataFrame, dataset: Dataset) -> tuple[float, float, float]:
    """The linear model, with the better of two penalties on the validation rows, and untuned LightGBM with its time."""
    (rows, targets), valid, test = (split_rows(dataset, split) for split in ("train", "valid", "test"))
    classes = bool(dataset.schema.target.classes)

    def scored(model: Any, rows: np.ndarray, truth: np.ndarray) -> float:
        return score(truth, model.predict_proba(frame.iloc[rows])[:, 1] if classes else model.predict(frame.iloc[rows]))

    def linear(c: float) -> Any:
        coding = make_column_transformer(
            (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_include="category")),
            remainder=make_pipeline(SimpleImputer(), StandardScaler()),
        )
        model = LogisticRegression(C=c, max_iter=2000) if classes else Ridge(1 / c)
        return make_pipeline(coding, model).fit(frame.iloc[rows], targets)

    best = max(map(linear, (1, 0.05)), key=lambda model: scored(model, *valid))
    start = time.perf_counter()
    trees = (LGBMClassifier if classes else LGBMRegressor)(verbose=-1).fit(frame.iloc[rows], targets)
    seconds = time.perf_counter() - start
    return scored(best, *test), scored(trees, *test), seconds


def ours(run: Path, dataset: Dataset) -> float:
    target = dataset.schema.target
    (rows, truth) = split_rows(dataset, "test")
    column = f"probability_{target.classes[1]}" if target.task == "multiclass" else "prediction"
    return score(truth, pd.read_csv(run / "test_predictions.csv", index_col="row")[column][rows].to_numpy())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the tables")
    parser.add_argument("--only", nargs="+", choices=TABLES, default=[name for name in TABLES if name != "p53"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    header("Table", "Rows", "Table2Graph, each seed", "Mean", "Linear", "LightGBM", "Seconds", "LightGBM's")
    for name in options.only:
        table = TABLES[name]
        results = []
        for seed in options.seeds:
            with scratch() as folder:
                files = sources(table, options.data, folder)
                run = folder / "run"
                result = t2g("train", *files, *table.flags.split(), "--seed", seed, "--out", run)
                dataset = Dataset(run / "dataset")
                seconds = result["seconds"]
                results.append((ours(run, dataset), *references(features(table, files, dataset), dataset), seconds))
        *scores, theirs, seconds = zip(*results, strict=True)
        each = ", ".join(f"{x:.3f}" for x in scores[0])
        means = (f"{np.nanmean(x):.3f}" for x in scores)
        row(name, f"{sum(dataset.rows.values()):,}", each, *means, f"{mean(seconds):.0f}", f"{mean(theirs):.1f}")


if __name__ == "__main__":
    main()
