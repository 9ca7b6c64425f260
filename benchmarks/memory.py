"""Peak memory of prepare, train and predict on Criteo-shaped logs of growing length. Linux only."""

import argparse
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

import psutil

from benchmarks.harness import command, header, row, scratch, t2g
from data_pipeline.dataset import Dataset


def measure(*arguments: object) -> str:
    """The most that the command's processes held together: the sum of the live ones' resident high-water marks."""
    start, peak = time.perf_counter(), 0
    with TemporaryFile("w+") as log, psutil.Popen(command(*arguments), stdout=subprocess.DEVNULL, stderr=log) as job:
        while job.poll() is None:
            with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
                states = (Path(f"/proc/{each.pid}/status").read_text() for each in (job, *job.children(recursive=True)))
                peak = max(peak, sum(map(int, re.findall(r"VmHWM:\s*(\d+) kB", "".join(states)))))
            time.sleep(0.1)
        if job.returncode:
            log.seek(0)
            sys.exit(log.read())
    return f"{peak * 1024 / 1e9:.2f} GB, {time.perf_counter() - start:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to prepare.")
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--workers", type=int, default=2)
    options, flags = parser.parse_known_args()
    header("Rows", "Embedding rows", "prepare", f"train, {options.workers} workers together", "predict")
    for rows in options.rows:
        with scratch() as folder:
            source, data, run = folder / "clicks.txt", folder / "dataset", folder / "run"
            t2g("generate", "clicks", "--rows", rows, "--out", source)
            peaks = (
                measure("prepare", source, "--format", "criteo", *flags, "--out", data),
                measure("train", data, "--workers", options.workers, "--epochs", 1, "--device", "cpu", "--out", run),
                measure("predict", run, source, "--device", "cpu", "--out", folder / "predictions.parquet"),
            )
            row(f"{rows:,}", f"{sum(feature.codes for feature in Dataset(data).schema.features):,}", *peaks)


if __name__ == "__main__":
    main()
