"""Training speed on Criteo-shaped rows, beside torch-rechub's DeepFM on the same cores and the same codes."""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from statistics import median

from benchmarks.harness import header, row, scratch, t2g
from cluster.devices import cores
from cluster.launch import worker_environment
from cluster.plan import Seat
from data_pipeline.dataset import Dataset

WIDTH, BATCH_SIZE = 16, 4096


def deepfm(dataset: Path, steps: int, environment: dict[str, str]) -> float:
    command = [sys.executable, "-m", "benchmarks.deepfm", *map(str, (dataset, WIDTH, BATCH_SIZE, steps))]
    return float(subprocess.run(command, env=environment, capture_output=True, check=True).stdout.split()[-1])


def ours(dataset: Path, steps: int, *flags: object) -> float:
    with scratch() as run:
        sizes = ["--width", WIDTH, "--batch-size", BATCH_SIZE, "--max-steps", steps, "--device", "cpu"]
        return t2g("train", dataset, *sizes, *flags, "--out", run)["rows_per_second"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=3_000_000)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with scratch() as folder:
        source, data, steps = folder / "clicks.txt", folder / "dataset", options.steps
        t2g("generate", "clicks", "--rows", options.rows, "--out", source)
        t2g("prepare", source, "--format", "criteo", "--min-count", 2, "--out", data)
        print(f"{cores()} cores, {sum(feature.codes for feature in Dataset(data).schema.features):,} embedding rows\n")
        contenders = {
            "DeepFM": lambda: deepfm(data, steps, dict(os.environ)),
            "DeepFM, with our workers' malloc settings": lambda: deepfm(data, steps, worker_environment(1, Seat())),
            "Table2Graph, 1 worker": lambda: ours(data, steps),
            "Table2Graph, 2 workers": lambda: ours(data, steps, "--workers", 2),
            "Table2Graph, 1 worker, 3 layers": lambda: ours(data, steps, "--layers", 3),
        }
        rounds = [[measure() for measure in contenders.values()] for _ in range(options.rounds)]
    header("", "Rows/s, median", "Range", "Against DeepFM")
    baseline = median(speeds[0] for speeds in rounds)
    for name, speeds in zip(contenders, zip(*rounds, strict=True), strict=True):
        row(
            name,
            f"{median(speeds):,.0f}",
            f"{min(speeds):,.0f} to {max(speeds):,.0f}",
            f"{median(speeds) / baseline:.2f}",
        )


if __name__ == "__main__":
    main()
