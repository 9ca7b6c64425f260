"""How far a run's weighted scores lie from scikit-learn's on the same predictions, on 1 and 2 workers."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import metrics

import cluster
from benchmarks.harness import header, row, scratch
from data_pipeline.dataset.folder import Dataset, Rows
from data_pipeline.readers.table import CRITEO_COLUMNS

NAMES = ("pr_auc", "normalized_entropy", "calibration", "group_auc", "mae")


def of_two_classes(rows: pd.DataFrame) -> dict[str, float]:
    by_weight = {"sample_weight": rows.w}
    share = np.average(rows.label, weights=rows.w)
    entropy = metrics.log_loss(rows.label, np.full(len(rows), share), **by_weight)
    mixed = [own for _, own in rows.groupby("C2") if own.label.nunique() == 2]
    aucs = [metrics.roc_auc_score(own.label, own.prediction, sample_weight=own.w) for own in mixed]
    return {
        "pr_auc": metrics.average_precision_score(rows.label, rows.prediction, **by_weight),
        "normalized_entropy": metrics.log_loss(rows.label, rows.prediction, **by_weight) / entropy,
        "calibration": np.average(rows.prediction, weights=rows.w) / share,
        "group_auc": np.average(aucs, weights=[own.w.sum() for own in mixed]),
    }


def of_values(rows: pd.DataFrame) -> dict[str, float]:
    return {"mae": metrics.mean_absolute_error(rows.median_house_value, rows.prediction, sample_weight=rows.w)}


def scored_rows(run: str, table: pd.DataFrame, split: str) -> pd.DataFrame:
    dataset = Dataset(Path(run, "dataset"))
    numbers = Rows.joined(dataset.map(split, shard) for shard in range(len(dataset.shards[split]))).row
    rows = table.iloc[numbers]
    return rows.join(cluster.predict(run, rows).predictions)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the real tables")
    data = parser.parse_args().data
    clicks = pd.read_csv(data / "criteo/train.txt.gz", sep="\t", names=CRITEO_COLUMNS)
    houses = pd.read_csv(data / "california_housing/housing.csv")
    tasks = [
        (clicks, {"target": "label", "group_by": "C2"}, of_two_classes),
        (houses, {"target": "median_house_value"}, of_values),
    ]
    header("Workers", *(f"`{name}`" for name in NAMES))
    for workers in (1, 2):
        gaps = dict.fromkeys(NAMES, 0.0)
        for table, options, reference in tasks:
            table = table.assign(w=np.random.default_rng(0).choice([0.25, 1, 8], len(table)))
            with scratch() as folder:
                run = cluster.train(table, weight="w", model="fm", epochs=1, workers=workers, out=folder, **options)
                for split in ("valid", "test"):
                    for name, expected in reference(scored_rows(run.run, table, split)).items():
                        gaps[name] = max(gaps[name], abs(run[split][name] / expected - 1))
        row(workers, *(f"{gap:.0e}" for gap in gaps.values()))


if __name__ == "__main__":
    main()
