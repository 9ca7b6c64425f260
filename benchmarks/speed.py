"""Speed on Criteo-shaped rows, beside each peer on the same cores and data. Linux only."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median
from time import perf_counter

from benchmarks.harness import command, header, row, scratch, t2g
from benchmarks.scale import whole_job
from cluster.devices import cores, count_gpus
from cluster.report.figures import BLUE, GREY, canvas, svg
from data_pipeline.dataset import Dataset

FLOP_IN_A_ROW = 2 * 3 * 2 * 39 * 16 * (16 + 39)
"""Two layers of X W and A X, each once forward and twice backward."""
DEEPFM, OURS, ONE_CORE, TWO_WORKERS = (
    "DeepFM (torch-rechub)",
    "Table2Graph",
    "Table2Graph, one core",
    "Table2Graph, 2 workers",
)


def peer(*arguments: object):
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.peers", *map(str, arguments)], capture_output=True, check=True
    )
    return json.loads(done.stdout.split()[-1])


def train(dataset: Path, *flags: object, one_core: bool = False) -> dict:
    allowed = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, [min(allowed)] if one_core else allowed)
        with scratch() as run:
            return t2g("train", dataset, *flags, "--out", run)
    finally:
        os.sched_setaffinity(0, allowed)


def seconds(*arguments: object) -> float:
    with scratch() as folder:
        start = perf_counter()
        t2g(*arguments, "--out", folder / "out.parquet")
        return perf_counter() - start


def compare(unit: str, contenders: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Contenders take turns. Each is set against the first."""
    found = zip(*([measure() for measure in contenders.values()] for _ in range(rounds)), strict=True)
    header("", f"{unit}, median", "Range", "Times the first")
    medians: dict[str, float] = {}
    for name, values in zip(contenders, found, strict=True):
        medians[name], form = median(values), ",.0f" if median(values) > 100 else ".1f"
        ratio = medians[name] / next(iter(medians.values()))
        row(name, format(medians[name], form), f"{min(values):{form}} to {max(values):{form}}", f"{ratio:.2f}")
    print()
    return medians


@svg
def chart(speeds: dict[str, float]):
    axes, names = canvas(7, 2), sorted((name for name in speeds if not name.startswith(f"{OURS},")), key=speeds.get)
    bars = axes.barh(names, [speeds[name] for name in names], color=[BLUE if name == OURS else GREY for name in names])
    axes.bar_label(bars, fmt="{:,.0f}", padding=3)
    axes.set(xlabel=f"training rows a second, on {cores()} CPU cores", xticks=[], xlim=(0, 1.15 * max(speeds.values())))
    return axes


def on_cpus(source: Path, data: Path, options: argparse.Namespace) -> None:
    def ours(steps: int, *flags: object, **where: bool) -> Callable[[], float]:
        return lambda: train(data, "--max-steps", steps, "--device", "cpu", *flags, **where)["rows_per_second"]

    run = t2g("train", data, "--device", "cpu", "--out", data.with_name("run"))
    contenders = {
        DEEPFM: lambda: peer("rechub", data, "deepfm", 30),
        "DCNv2 (torch-rechub)": lambda: peer("rechub", data, "dcn", 8),
    }
    contenders |= {OURS: ours(300), TWO_WORKERS: ours(300, "--workers", 2), ONE_CORE: ours(200, one_core=True)}
    contenders["Fi-GNN (ours)"] = lambda: train(
        data.with_name("short"),
        "--model",
        "fi-gnn",
        "--max-steps",
        4,
        "--batch-size",
        4096,
        "--waves",
        0,
        "--device",
        "cpu",
    )["rows_per_second"]
    speeds, peak = compare("Rows/s", contenders, options.rounds), peer("peak")
    print(f"Two workers reach {speeds[TWO_WORKERS] / speeds[ONE_CORE]:.2f} times one core.")
    print(
        f"The GNN's products make {speeds[OURS] * FLOP_IN_A_ROW / 1e9 / peak:.0%} of the peak of {peak:.0f} GFLOP/s.\n"
    )
    if options.chart:
        options.chart.write_text(chart(speeds))
    header("A whole run", "Validation AUC", "Seconds")
    for name, each in (
        ("Table2Graph", run),
        ("With `--kernel torch`", train(data, "--device", "cpu", "--kernel", "torch", "--precision", 32)),
    ):
        row(name, f"{each['valid']['auc']:.4f}", f"{each['seconds']:.0f}")
    auc, taken = peer("lightgbm", data, run["valid"]["auc"], 120)
    row("LightGBM, up to that AUC or its own best", f"{auc:.4f}", f"{taken:.0f}")
    print()
    contenders = {"Polars only parsing": lambda: peer("parse", source)}
    contenders["`prepare`"] = lambda: seconds("prepare", source, "--format", "criteo")
    contenders["`predict`"] = lambda: seconds("predict", run["run"], source, "--device", "cpu")
    compare("Seconds", contenders, options.rounds)
    for arguments in (["--help"], ["status", run["run"]]):
        trace = subprocess.run(
            command(*arguments), env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}, capture_output=True, text=True
        )
        print(
            f"t2g {arguments[0]} imports of torch and Ray:", [x for x in ("torch", "ray") if f" {x}\n" in trace.stderr]
        )


def traffic(data: Path) -> None:
    header("Workers", "Collectives in a step", "Bytes that a worker receives", "With `--kernel torch --precision 32`")
    for workers in (2, 4, 8):
        flags = "--workers", workers, "--max-steps", 20, "--device", "cpu"
        fused, plain = (
            train(data, *flags, *more)["traffic"] for more in ((), ("--kernel", "torch", "--precision", 32))
        )
        row(workers, f"{fused['collectives']:.2f}", f"{fused['bytes'] / 1e6:.2f} MB", f"{plain['bytes'] / 1e6:.2f} MB")


def on_gpus(data: Path, gpus: int, rounds: int) -> None:
    def ours(workers: int, size: int, kernel: str) -> Callable[[], float]:
        flags = "--device", "gpu", "--workers", workers, "--batch-size", size * workers, "--kernel", kernel
        return lambda: train(data, *flags, "--max-steps", 2000, "--patience", 0)["rows_per_second"]

    settings = [
        (n, size, kernel) for n in sorted({1, gpus}) for size in (4096, 65_536) for kernel in ("auto", "compiled")
    ]
    compare("Rows/s", {"{} GPU(s), {:,} rows each, `--kernel {}`".format(*x): ours(*x) for x in settings}, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["cpu", "traffic", "gpu"], default="cpu")
    parser.add_argument("--rows", type=int, default=3_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    parser.add_argument("--scale", type=int, nargs="*", default=[], help="rows on which to run benchmarks.scale too")
    options = parser.parse_args()
    if options.part == "gpu" and not (gpus := count_gpus()):
        return print("There is no GPU, so nothing is measured.")
    with scratch() as folder:
        source, data = folder / "clicks.txt", folder / "dataset"
        t2g("generate", "clicks", "--rows", options.rows, "--out", source)
        t2g("prepare", source, "--format", "criteo", "--min-count", 2, "--out", data)
        print(f"{cores()} cores, {sum(feature.codes for feature in Dataset(data).schema.features):,} embedding rows\n")
        if options.part == "cpu":
            # Fi-GNN would take minutes over the other's validation and test rows.
            t2g(
                "prepare",
                source,
                "--format",
                "criteo",
                "--min-count",
                2,
                "--fractions",
                "1000,1,0",
                "--out",
                folder / "short",
            )
            on_cpus(source, data, options)
        else:
            traffic(data) if options.part == "traffic" else on_gpus(data, gpus, options.rounds)
    for rows in options.scale:
        whole_job(rows)


if __name__ == "__main__":
    main()
