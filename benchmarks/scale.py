"""The whole job on Criteo's rows, generated or real: each stage's time, peak memory and disk. Linux only."""

import argparse
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
import psutil
from sklearn.metrics import roc_auc_score

from benchmarks.harness import command, header, row, scratch, t2g
from cluster.checkpoints import checkpoint_steps
from data_pipeline.dataset import Dataset
from data_pipeline.synthetic import CRITEO_ROWS, click_odds

DISK_FOR_A_ROW = 800


def measure(*arguments: object, until: Callable[[], object] = bool) -> str:
    """The most that the command's processes held together: the sum of the live ones' resident high-water marks.

    until: when this holds, the command is killed.
    """
    start, peak, killed = time.perf_counter(), 0, False
    with TemporaryFile("w+") as log, psutil.Popen(command(*arguments), stdout=subprocess.DEVNULL, stderr=log) as job:
        while job.poll() is None:
            with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
                states = (Path(f"/proc/{each.pid}/status").read_text() for each in (job, *job.children(recursive=True)))
                peak = max(peak, sum(map(int, re.findall(r"VmHWM:\s*(\d+) kB", "".join(states)))))
            if killed := until():
                for each in (*job.children(recursive=True), job):
                    each.kill()
                job.wait()
            time.sleep(0.1)
        if job.returncode and not killed:
            log.seek(0)
            sys.exit(log.read())
    return f"{peak * 1024 / 1e9:.2f} GB, {time.perf_counter() - start:.0f} s"


def best_auc(dataset: Dataset) -> float:
    """That of the generator's own odds, on the test rows."""
    shards = (dataset.map("test", i) for i in range(len(dataset.shards["test"])))
    labels, odds = zip(
        *((rows.target.copy(), click_odds(rows.row, 0, long_tail=True)[1]) for rows in shards), strict=True
    )
    return roc_auc_score(np.concatenate(labels), np.concatenate(odds))


def whole_job(rows: int, real: Path | None = None, flags: tuple[str, ...] = ()) -> None:
    with scratch() as folder:
        source, data, run = real or folder / "criteo.txt", folder / "dataset", folder / "run"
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
        result, codes = t2g("status", run), sum(feature.codes for feature in dataset.schema.features)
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
