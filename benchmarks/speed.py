"""Speed on Criteo-shaped rows, beside each peer on the same cores and data. Linux only."""

import argparse
import csv
import json
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from math import inf
from pathlib import Path
from statistics import median
from time import perf_counter, sleep

import numpy as np
import polars as pl

from benchmarks.harness import header, row, scratch, t2g
from benchmarks.scale import whole_job
from cluster.launch.machine import cores
from cluster.launch.node import MALLOC
from cluster.report.figures import BLUE, GREY, canvas, svg
from data_pipeline.dataset.folder import Dataset

OURS = "Table2Graph"
LARGE_BATCH = 32_768
WIDE_TABLES = (40, 400, 1000)
WIDE_ROWS = 210_000


def peer(*arguments: object):
    """Runs with the malloc settings and the threads that one of our own workers gets."""
    settings = {name: str(size) for name, size in MALLOC.items()} | {"OMP_NUM_THREADS": str(cores())}
    program = [sys.executable, "-m", "benchmarks.peers", *map(str, arguments)]
    done = subprocess.run(program, env=settings | dict(os.environ), capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.split()[-1])


def train(dataset: Path, *flags: object, core: int | None = None) -> dict:
    """core: the one of the allowed cores to run on."""
    allowed = sorted(os.sched_getaffinity(0))
    try:
        os.sched_setaffinity(0, allowed if core is None else [allowed[core]])
        with scratch() as run:
            return t2g("train", dataset, *flags, "--out", run)
    finally:
        os.sched_setaffinity(0, allowed)


def rate(dataset: Path, steps: int, *flags: object, core: int | None = None) -> float:
    return train(dataset, "--max-steps", steps, "--device", "cpu", *flags, core=core)["rows_per_second"]


def take_turns(contenders: dict[str, Callable[[], float]], rounds: int) -> dict[str, tuple[float, ...]]:
    found = zip(*([run() for run in contenders.values()] for _ in range(rounds)), strict=True)
    return dict(zip(contenders, found, strict=True))


def compare(unit: str, found: Mapping[str, Sequence[float]]) -> dict[str, float]:
    """Prints each contender's measurements, set against those of the first. Returns the medians."""
    header("", f"{unit}, median", "Range", "Times the first")
    medians: dict[str, float] = {}
    for name, values in found.items():
        medians[name] = median(values)
        form = ",.0f" if median(values) > 1000 else ".1f"
        ratio = medians[name] / next(iter(medians.values()))
        row(name, format(medians[name], form), f"{min(values):{form}} to {max(values):{form}}", f"{ratio:.2f}")
    print()
    return medians


@svg
def chart(speeds: dict[str, float]):
    axes = canvas(7, 2.6)
    names = sorted(speeds, key=speeds.get)
    bars = axes.barh(names, [speeds[name] for name in names], color=[BLUE if name == OURS else GREY for name in names])
    axes.bar_label(bars, fmt="{:,.0f}", padding=3)
    axes.set(xlabel=f"training rows a second, on {cores()} CPU cores", xticks=[], xlim=(0, 1.15 * max(speeds.values())))
    return axes


def prepared(source: Path, name: str, *flags: object) -> Path:
    t2g("prepare", source, "--format", "criteo", "--min-count", 2, *flags, "--out", source.with_name(name))
    return source.with_name(name)


def peers(source: Path, data: Path, options: argparse.Namespace) -> None:
    short = prepared(source, "short", "--fractions", "1000,1,0")  # Fi-GNN would take minutes over the usual checks
    contenders = {
        "DeepFM (TorchRec's FBGEMM kernels)": lambda: peer("fbgemm", data, 100),
        "DeepFM (PyTorch, sparse Adagrad)": lambda: peer("sparse", data, 100),
        "DeepFM (torch-rechub, dense Adam)": lambda: peer("rechub", data, "deepfm", 30),
        "DCNv2 (torch-rechub, dense Adam)": lambda: peer("rechub", data, "dcn", 8),
        "Fi-GNN (`--model fi-gnn`)": lambda: rate(short, 4, "--model", "fi-gnn", "--frequencies", 0),
        OURS: lambda: rate(data, 400),
    }
    found = take_turns(contenders, options.rounds)
    fastest, *slower = sorted(found.keys() - {OURS}, key=lambda name: -median(found[name]))
    ratio = median(found[OURS]) / median(found[fastest])
    print(f"{OURS} trains {ratio:.2f} times as fast as the fastest peer, {fastest}.\n")
    speeds = compare("Rows/s", {name: found[name] for name in (fastest, OURS, *slower)})
    if options.chart:
        options.chart.write_text(chart({name.split(" (`")[0]: speed for name, speed in speeds.items()}))


def validation_aucs(run: Path) -> list[float]:
    with suppress(FileNotFoundError), (run / "metrics.csv").open() as file:
        return [float(line["valid_auc"]) for line in csv.DictReader(file) if line["valid_auc"]]
    return []


def from_raw_file(source: Path, auc: float) -> tuple[float, float, dict]:
    """The default command's seconds until a validation has that AUC and until its end, and its result."""
    with scratch() as folder, ThreadPoolExecutor() as pool:
        start = perf_counter()
        job = pool.submit(t2g, "train", source, "--format", "criteo", "--out", folder / "run")
        while not job.done() and max(validation_aucs(folder / "run"), default=0) < auc:
            sleep(0.1)
        reached = perf_counter() - start
        result = job.result()
        return reached if result["valid"]["auc"] >= auc else inf, perf_counter() - start, result


def defaults(source: Path, data: Path, options: argparse.Namespace) -> None:
    """LightGBM is charged for Polars's parse and its own fit, and is given our encoding of the columns for nothing."""
    t2g("prepare", source, "--format", "criteo", "--out", encoded := source.with_name("encoded"))
    found: dict[str, list[float]] = defaultdict(list)
    for _ in range(options.rounds):
        auc, fitting = peer("lightgbm", encoded)
        found["LightGBM, to its best AUC"].append(peer("parse", source) + fitting)
        reached, ended, result = from_raw_file(source, auc)
        found[f"{OURS}, to that AUC"].append(reached)
        found[f"{OURS}, to the end of the command"].append(ended)
    print(f"The best validation AUC of LightGBM is {auc:.4f}, and ours {result['valid']['auc']:.4f}.")
    print(f"Our last run trained {result['rows_per_second']:,.0f} rows a second.\n")
    compare("Seconds from the raw file", found)


def workers(source: Path, data: Path, options: argparse.Namespace) -> None:
    """Two separate jobs share nothing but the machine, so they show what it allows."""

    def apart(*flags: object) -> float:
        with ThreadPoolExecutor() as pool:
            return sum(pool.map(lambda core: rate(data, *flags, core=core), (0, 1)))

    for size in (4096, LARGE_BATCH):
        flags = 40 * LARGE_BATCH // size, "--batch-size", size
        contenders = {
            "One worker on one core": partial(rate, data, *flags, core=0),
            "Two workers": partial(rate, data, *flags, "--workers", 2),
            "Two separate jobs": partial(apart, *flags),
        }
        compare(f"Rows/s at batch {size:,}", take_turns(contenders, options.rounds))


def wide(source: Path, data: Path, options: argparse.Namespace) -> None:
    """One epoch of a large table with half numbers and half categories. Its first steps are on the dense graph."""
    header("Columns", "Kernel", "Rows/s", "Microseconds for each row and column")
    for columns in WIDE_TABLES:
        with scratch() as folder:
            random = np.random.default_rng(0)
            numbers = random.standard_normal((WIDE_ROWS, columns // 2), np.float32)
            categories = {f"c{i}": random.integers(30, size=WIDE_ROWS, dtype=np.int8) for i in range(columns // 2)}
            table = pl.DataFrame(numbers).with_columns(**categories, y=numbers[:, 0] * numbers[:, 1] > 0)
            table.write_parquet(folder / "wide.parquet")
            flags = "--target", "y", "--categorical", "c[0-9]*", "--fractions", "100,1,0", "--no-refit", "--epochs", 1
            result = train(folder / "wide.parquet", *flags, "--device", "cpu")
        speed = result["rows_per_second"]
        row(columns, result["kernel"], f"{speed:,.0f}", f"{1e6 / speed / columns:.3f}")
    print()


def main() -> None:
    parts = {part.__name__: part for part in (peers, workers, defaults, wide)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default, all")
    parser.add_argument("--rows", type=int, default=3_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    parser.add_argument("--scale", type=int, nargs="*", default=[], help="rows on which to run benchmarks.scale too")
    options = parser.parse_args()
    with scratch() as folder:
        t2g("generate", "clicks", "--rows", options.rows, "--out", source := folder / "clicks.txt")
        data = prepared(source, "dataset")
        print(f"{cores()} cores, {sum(feature.codes for feature in Dataset(data).schema.features):,} embedding rows\n")
        for name in options.parts or parts:
            parts[name](source, data, options)
    for rows in options.scale:
        whole_job(rows)


if __name__ == "__main__":
    main()
