"""The whole job on Criteo's rows, generated or real: each stage's time, peak memory and disk. Linux only."""

import argparse
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.harness import header, measure, row, scratch, t2g
from cluster.checkpoints import checkpoint_steps
from data_pipeline.dataset.folder import Dataset
from data_pipeline.synthetic import CRITEO_ROWS, click_odds

DISK_FOR_A_ROW = 800


def best_auc(dataset: Dataset) -> float:
    """That of the generator's own odds, on the test rows."""
    shards = (dataset.map("test", i) for i in range(len(dataset.shards["test"])))
    labels, odds = zip(
        *((rows.target.copy(), click_odds(rows.row, 0, long_tail=True)[1]) for rows in shards), strict=True
    )
    return roc_auc_score(np.concatenate(labels), np.concatenate(odds))


def whole_job(rows: int, real: Path | None = None, flags: tuple[str, ...] = ()) -> None:
    with scratch() as folder:
        source = real or folder / "criteo.txt"
        data = folder / "dataset"
        run = folder / "run"
        if (free := shutil.disk_usage(folder).free) < (needed := DISK_FOR_A_ROW * rows):
            sys.exit(f"this needs {needed / 1e9:.0f} GB in {folder.parent}, which has {free / 1e9:.0f}. Set TMPDIR.")

        def stage(name: str, *arguments: object, stop: Callable[[], object] = bool) -> None:
            used = [0]

            def watch() -> object:
                used.append(free - shutil.disk_usage(folder).free)
                return stop()

            row(name, measure(*arguments, until=watch), f"{max(used) / 1e9:.1f} GB")

        header(f"{rows:,} rows", "Peak memory, time", "Peak disk")
        if not real:
            stage("`generate`", "generate", "criteo", "--rows", rows, "--out", source)
        stage("`prepare`", "prepare", source, "--format", "criteo", *flags, "--out", data)
        third = (dataset := Dataset(data)).rows["train"] // 4096 // 3
        training = "train", data, "--workers", 2, "--epochs", 1, "--checkpoint-every", third, "--out", run
        stage("`train`, killed after a third", *training, stop=lambda: checkpoint_steps(run))
        stage("`resume`", "resume", run)
        for name in ("evaluate", "explain"):
            stage(f"`{name}`", name, run)
        stage("`predict`, all rows", "predict", run, source, "--out", folder / "predictions.parquet")
        result = t2g("status", run)
        codes = sum(feature.codes for feature in dataset.schema.features)
        best = "" if real else f"; the generator allows {best_auc(dataset):.4f}"
        print(
            f"\n{codes:,} embedding rows, {result['rows_per_second']:,.0f} rows/s, "
            f"test AUC {result['test']['auc']:.4f}{best}"
        )
        print("\n".join((run / "interactions.csv").read_text().splitlines()[:9]), end="\n\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to prepare.")
    parser.add_argument("--rows", type=int, nargs="+", default=[CRITEO_ROWS])
    parser.add_argument("--source", type=Path, help="Criteo's own train.txt, in place of generated rows")
    options, flags = parser.parse_known_args()
    for rows in options.rows:
        whole_job(rows, options.source, tuple(flags))


if __name__ == "__main__":
    main()
