"""Test AUC on 3 million real flights, beside LightGBM with large trees on the same rows."""

import argparse
from pathlib import Path
from time import perf_counter

import pandas as pd
from lightgbm import LGBMClassifier
from sklearn.metrics import roc_auc_score

from benchmarks.harness import header, row, scratch, t2g
from benchmarks.tables import split_rows
from data_pipeline.dataset.folder import Dataset

LATE_MINUTES = 15


def tree_features(flights: pd.DataFrame) -> pd.DataFrame:
    """The date as its moment and its parts, which is what our own encoder makes of it."""
    date = flights["date"].dt
    parts = {"month": date.month, "day": date.day, "weekday": date.day_of_week, "hour": date.hour}
    columns = flights[["distance", "origin", "destination"]].astype({"origin": "category", "destination": "category"})
    return columns.assign(moment=flights["date"].astype("int64"), **parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the tables")
    flights = pd.read_parquet(parser.parse_args().data / "flights/flights-3m.parquet")
    flights["late"] = (flights.pop("delay") > LATE_MINUTES).astype(int)
    header("Model", "Test AUC", "Seconds of training")
    with scratch() as folder:
        flights.to_parquet(folder / "flights.parquet")
        result = t2g("train", folder / "flights.parquet", "--target", "late", "--out", folder / "run")
        row("Table2Graph", f"{result['test']['auc']:.3f}", f"{result['seconds']:.0f}")
        dataset = Dataset(folder / "run/dataset")
        training_rows, training_labels = split_rows(dataset, "train")
        test_rows, test_labels = split_rows(dataset, "test")
    features = tree_features(flights)
    started = perf_counter()
    trees = LGBMClassifier(n_estimators=300, num_leaves=255, verbose=-1)
    trees.fit(features.iloc[training_rows], training_labels)
    seconds = perf_counter() - started
    auc = roc_auc_score(test_labels, trees.predict_proba(features.iloc[test_rows])[:, 1])
    row("LightGBM, 300 trees of 255 leaves", f"{auc:.3f}", f"{seconds:.0f}")


if __name__ == "__main__":
    main()
