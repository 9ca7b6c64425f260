"""What large batches and their learning rates do to the test score, on any device.

python -m benchmarks.batch_sizes DATASET [--batches 4096,65536] [--rates 0.01,0.04] [--seeds N] [--jobs N] [FLAG...]

Other flags go to `t2g train`. A run's result does not depend on the number of its workers, so one is enough.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import Any

from benchmarks.harness import header, row, scratch, spread, t2g


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--batches", default="4096,16384,65536")
    parser.add_argument("--rates", default="0.01,0.02,0.04")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    arguments, flags = parser.parse_known_args()
    settings = list(product(arguments.batches.split(","), arguments.rates.split(",")))

    def train(batch_size: str, rate: str, seed: int) -> dict[str, Any]:
        with scratch() as folder:
            chosen = ["--batch-size", batch_size, "--learning-rate", rate, "--seed", seed]
            return t2g("train", arguments.dataset, "--out", folder / "run", *chosen, *flags)

    header("Batch", "Learning rate", "Steps", "Validation AUC", "Test AUC")
    with ThreadPoolExecutor(arguments.jobs) as pool:
        runs = [[pool.submit(train, *setting, seed) for seed in range(arguments.seeds)] for setting in settings]
        for setting, seeds in zip(settings, runs, strict=True):
            results = [run.result() for run in seeds]
            scores = [spread([result[split]["auc"] for result in results]) for split in ("valid", "test")]
            row(*setting, f"{results[0]['steps']:,}", *scores)


if __name__ == "__main__":
    main()
