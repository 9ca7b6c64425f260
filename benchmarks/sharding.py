"""A sharded embedding table: what workers exchange as they grow in number, and their memory for 40 million rows."""

import argparse
import re
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.click_dataset import write_click_dataset
from benchmarks.harness import command, header, row, scratch, t2g
from cluster.checkpoints import checkpoint_steps
from data_pipeline.dataset.folder import Dataset

STORES = ("replicated", "sharded")
STEPS = 12
ID_COLUMNS = 20
ROW_BYTES = 4 * (16 + 1)
"""A row of the table at width 16, with its sum of squares."""


def traffic(options: argparse.Namespace) -> None:
    """Rank 0's, for each step, on Criteo-shaped rows. A validation of 64 rows is part of it."""
    header("Workers", "Rows of each", *(f"{store}: {what}" for store in STORES for what in ("MB", "gradients applied")))
    own_batch = [(workers, options.own_rows) for workers in options.workers]
    global_batch = [(workers, options.own_rows * max(options.workers) // workers) for workers in options.workers]
    with scratch() as folder:
        dataset = write_click_dataset(folder / "dataset", options.rows, 64).folder
        for workers, own_rows in [*own_batch, *global_batch[:-1]]:
            flags = ["--workers", workers, "--batch-size", workers * own_rows, "--max-steps", STEPS]
            flags += ["--validate-every", STEPS, "--no-scan", "--crosses", 0, "--device", "cpu"]
            cells = []
            for store in STORES:
                with scratch() as run:
                    moved = t2g("train", dataset, *flags, "--embeddings", store, "--out", run)["traffic"]
                cells += [f"{(moved['bytes'] + moved['sent']) / 1e6:.2f}", f"{moved['gradients']:,.0f}"]
            row(workers, f"{own_rows:,}", *cells)


def write_id_table(path: Path, rows: int, distinct: bool) -> None:
    """Two small columns decide the label. In the others every row has an id of its own, or one of a few."""
    random = np.random.default_rng(0)
    shop, region = random.integers(20, size=(2, rows))
    clicked = random.logistic(size=rows) < (shop % 3) - (region % 4)
    ids = {f"id{i}": random.permutation(rows) if distinct else random.integers(9, size=rows) for i in range(ID_COLUMNS)}
    pq.write_table(pa.table({"shop": shop, "region": region, **ids, "clicked": clicked}), path)


def worker_peaks(*arguments: object, until: Callable[[], object] = bool) -> list[int]:
    """Each worker's most resident bytes, mapped files included. When `until` holds, the job is killed."""
    peaks: dict[str, int] = {}
    with psutil.Popen(command(*arguments), stdout=subprocess.DEVNULL) as job:
        while job.poll() is None and not until():
            with suppress(psutil.NoSuchProcess, OSError):
                for process in job.children(recursive=True):
                    found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
                    if found and process.name().startswith("t2g-rank-"):
                        peaks[process.name()] = 1024 * int(found[1])
            time.sleep(0.1)
        if job.returncode:
            sys.exit(job.returncode)
        with suppress(psutil.NoSuchProcess):
            for process in (*job.children(recursive=True), job):
                process.kill()
    return list(peaks.values())


def room(options: argparse.Namespace) -> None:
    """The fixed cost is a worker's memory on as many rows with few ids."""
    rows = round(options.table_rows / ID_COLUMNS / 0.98)
    preparing = ["--target", "clicked", "--categorical", "*", "--min-count", 1, "--max-vocabulary", rows]
    flags = ["--embeddings", "sharded", "--workers", 4, "--max-steps", 60, "--validate-every", 30]
    flags += ["--checkpoint-every", 30, "--device", "cpu"]
    with scratch() as folder:
        for name, distinct in (("few", False), ("many", True)):
            write_id_table(folder / f"{name}.parquet", rows, distinct)
            t2g("prepare", folder / f"{name}.parquet", *preparing, "--fractions", "98,1,1", "--out", folder / name)
        table_rows = sum(feature.codes for feature in Dataset(folder / "many").schema.features)
        fixed = min(worker_peaks("train", folder / "few", *flags, "--out", folder / "small"))
        print(
            f"{table_rows:,} rows take {table_rows * ROW_BYTES / 1e9:.2f} GB; the fixed cost is {fixed / 1e9:.2f} GB\n"
        )

        run = folder / "run"
        jobs = {
            "`train`, killed": worker_peaks(
                "train", folder / "many", *flags, "--out", run, until=lambda: checkpoint_steps(run)
            ),
            "`resume`": worker_peaks("resume", run, "--workers", 5),
        }
        header("Job", "Workers", "Largest peak", "Less the fixed cost, as a share of the table")
        for name, peaks in jobs.items():
            share = (max(peaks) - fixed) / (table_rows * ROW_BYTES)
            row(name, len(peaks), f"{max(peaks) / 1e9:.2f} GB", f"{share:.0%}")
        pq.write_table(pq.read_table(folder / "many.parquet")[:100_000], folder / "new.parquet")
        scores = t2g("evaluate", run)
        predicted = t2g("predict", run, folder / "new.parquet", "--out", folder / "scores.parquet")
        print(f"\nThe test AUC is {scores['auc']:.3f}, and {predicted['rows']:,} rows were predicted.")


def main() -> None:
    parts = {part.__name__: part for part in (traffic, room)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--rows", type=int, default=1_000_000, help="training rows, for traffic")
    parser.add_argument("--own-rows", type=int, default=1024)
    parser.add_argument("--workers", type=int, nargs="+", default=[2, 4, 16])
    parser.add_argument("--table-rows", type=int, default=40_000_000)
    options = parser.parse_args()
    parts[options.part](options)


if __name__ == "__main__":
    main()
