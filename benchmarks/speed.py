"""Speed on Criteo-shaped rows, beside each peer on the same cores and data. Linux only."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter

from benchmarks.harness import command, header, row, scratch, t2g
from benchmarks.scale import whole_job
from cluster.launchers.node import MALLOC
from cluster.machine.devices import cores
from cluster.report.figures import BLUE, GREY, canvas, svg
from data_pipeline.dataset.folder import Dataset

FLOP_IN_A_ROW = 2 * 3 * 2 * 39 * 16 * (16 + 39)
"""Two layers of X W and A X, each once forward and twice backward."""
OURS = "Table2Graph"
LARGE_BATCH = 32_768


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


def seconds(*arguments: object) -> float:
    with scratch() as folder:
        start = perf_counter()
        t2g(*arguments, "--out", folder / "out.parquet")
        return perf_counter() - start


def take_turns(contenders: dict[str, Callable[[], float]], rounds: int) -> dict[str, tuple[float, ...]]:
    found = zip(*([measure() for measure in contenders.values()] for _ in range(rounds)), strict=True)
    return dict(zip(contenders, found, strict=True))


def compare(unit: str, found: dict[str, tuple[float, ...]]) -> dict[str, float]:
    """Prints each contender's measurements, set against those of the first. Returns the medians."""
    header("", f"{unit}, median", "Range", "Times the first")
    medians: dict[str, float] = {}
    for name, values in found.items():
        medians[name] = median(values)
        form = ",.0f" if median(values) > 100 else ".1f"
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
    peak = peer("peak")
    print(f"The GNN's products make {speeds[OURS] * FLOP_IN_A_ROW / 1e9 / peak:.0%} of {peak:.0f} GFLOP/s.\n")
    if options.chart:
        options.chart.write_text(chart({name.split(" (`")[0]: speed for name, speed in speeds.items()}))


def accuracy(source: Path, data: Path, options: argparse.Namespace) -> None:
    """When a run finds each planted pair is a matter of chance, rounding included, so every round has its own seed."""
    header("A whole run", "Validation AUC by seed", "Seconds, median")
    medians = []
    for name, kernel in ((OURS, "auto"), ("With `--kernel torch`", "torch")):
        flags = "--device", "cpu", "--kernel", kernel, "--precision", 32
        runs = [train(data, *flags, "--seed", seed) for seed in range(options.rounds)]
        medians.append(median(aucs := [run["valid"]["auc"] for run in runs]))
        row(name, ", ".join(f"{auc:.4f}" for auc in aucs), f"{median(run['seconds'] for run in runs):.0f}")
    auc, taken = peer("lightgbm", data, medians[0], 120)
    row("LightGBM, up to that AUC or its own best", f"{auc:.4f}", f"{taken:.0f}")
    print()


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


def reading(source: Path, data: Path, options: argparse.Namespace) -> None:
    t2g("train", data, "--max-steps", 20, "--device", "cpu", "--out", run := data.with_name("run"))
    contenders = {
        "Polars only parsing": lambda: peer("parse", source),
        "`prepare`": lambda: seconds("prepare", source, "--format", "criteo"),
        "`predict`": lambda: seconds("predict", run, source, "--device", "cpu"),
    }
    compare("Seconds", take_turns(contenders, options.rounds))
    for arguments in (["--help"], ["status", run]):
        traced = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
        trace = subprocess.run(command(*arguments), env=traced, capture_output=True, text=True, check=True).stderr
        print(f"Of torch and Ray, t2g {arguments[0]} imports", [x for x in ("torch", "ray") if f" {x}\n" in trace])


def main() -> None:
    parts = {part.__name__: part for part in (peers, accuracy, workers, reading)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=list(parts), help="by default, all")
    parser.add_argument("--rows", type=int, default=3_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    parser.add_argument("--scale", type=int, nargs="*", default=[], help="rows on which to run benchmarks.scale too")
    options = parser.parse_args()
    with scratch() as folder:
        t2g("generate", "clicks", "--rows", options.rows, "--out", source := folder / "clicks.txt")
        data = prepared(source, "dataset")
        print(f"{cores()} cores, {sum(feature.codes for feature in Dataset(data).schema.features):,} embedding rows\n")
        for name in [options.part] if options.part else parts:
            parts[name](source, data, options)
    for rows in options.scale:
        whole_job(rows)


if __name__ == "__main__":
    main()
