"""Test AUC on 3 million real flights, beside LightGBM with large trees on the same rows."""

import argparse
from collections import defaultdict
from pathlib import Path
from time import perf_counter

import pandas as pd
from lightgbm import LGBMClassifier
from sklearn.metrics import roc_auc_score

from benchmarks.harness import header, row, scratch, spread, t2g
from benchmarks.tables import split_rows
from data_pipeline.dataset.folder import Dataset

LATE_MINUTES = 15
SPLITS = {"time": [], "random": ["--split", "random"]}


def late_flights(data: Path) -> pd.DataFrame:
    flights = pd.read_parquet(data / "flights/flights-3m.parquet")
    flights["late"] = (flights.pop("delay") > LATE_MINUTES).astype(int)
    return flights


def tree_features(flights: pd.DataFrame) -> pd.DataFrame:
    """The date as its moment and its parts, which is what our own encoder makes of it."""
    date = flights["date"].dt
    parts = {"month": date.month, "day": date.day, "weekday": date.day_of_week, "hour": date.hour}
    columns = flights[["distance", "origin", "destination"]].astype({"origin": "category", "destination": "category"})
    return columns.assign(moment=flights["date"].astype("int64"), **parts)


def with_views(features: pd.DataFrame, flights: pd.DataFrame) -> pd.DataFrame:
    """With the time of day and the calendar day too, which our crosses can take of a date."""
    date = flights["date"].dt
    return features.assign(minute=60 * date.hour + date.minute, calendar_day=date.day_of_year)


def trees(features: pd.DataFrame, dataset: Dataset) -> tuple[float, float]:
    """The test AUC, and the seconds of fitting alone."""
    training_rows, training_labels = split_rows(dataset, "train")
    test_rows, test_labels = split_rows(dataset, "test")
    training = features.iloc[training_rows]
    started = perf_counter()
    model = LGBMClassifier(n_estimators=300, num_leaves=255, verbose=-1).fit(training, training_labels)
    seconds = perf_counter() - started
    return roc_auc_score(test_labels, model.predict_proba(features.iloc[test_rows])[:, 1]), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the tables")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--splits", nargs="+", choices=SPLITS, default=list(SPLITS))
    options = parser.parse_args()
    flights = late_flights(options.data)
    features = tree_features(flights)
    header("Split", "Model", "Test AUC", "Seconds")
    with scratch() as folder:
        source = folder / "flights.parquet"
        flights.to_parquet(source)
        for split in options.splits:
            results = defaultdict(list)
            for seed in options.seeds:
                run = folder / f"{split}-{seed}"
                started = perf_counter()
                result = t2g("train", source, "--target", "late", *SPLITS[split], "--seed", seed, "--out", run)
                results["Table2Graph, the whole command"].append((result["test"]["auc"], perf_counter() - started))
                dataset = Dataset(run / "dataset")
                # A time split is the same for every seed, and so are the trees.
                if split == "random" or seed == options.seeds[0]:
                    results["LightGBM, 300 trees of 255 leaves"].append(trees(features, dataset))
                if seed == options.seeds[0]:
                    results["The same, with our views of the date"].append(
                        trees(with_views(features, flights), dataset)
                    )
            for model, measured in results.items():
                aucs, seconds = zip(*measured, strict=True)
                row(split, model, spread(aucs), spread(seconds, 1))


if __name__ == "__main__":
    main()
