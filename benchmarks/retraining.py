"""Retraining on the real flights: a warm start against a run from scratch, and calibration with fewer negative rows."""

import argparse
from pathlib import Path
from time import perf_counter

import pandas as pd

from benchmarks.harness import cpu_seconds, header, row, scratch, t2g

LATE_MINUTES = 15
MONTHS = {"january-april": (1, 4), "may": (5, 5), "january-may": (1, 5), "june": (6, 6)}


def timed_training(*arguments: object) -> list[str]:
    """The steps, and the seconds: of training, of the command, and of its processors."""
    started = perf_counter()
    cpu_before = cpu_seconds()
    result = t2g("train", *arguments)
    seconds = (result["seconds"], perf_counter() - started, cpu_seconds() - cpu_before)
    return [f"{result['step']:,}", *(f"{each:.1f}" for each in seconds)]


def warm_start(folder: Path, seed: int) -> None:
    """No run sees a row of June before it is scored on all of them."""
    old_run = folder / f"january-april-{seed}"
    runs = {
        "January to April": ("january-april", "--target", "late"),
        "That run, warm-started on May": ("may", "--init", old_run),
        "January to May, from scratch": ("january-may", "--target", "late"),
    }
    for title, (months, *flags) in runs.items():
        run = folder / f"{months}-{seed}"
        costs = timed_training(folder / f"{months}.parquet", *flags, "--seed", seed, "--out", run)
        june = t2g("evaluate", run, folder / "june.parquet")
        row(title, seed, f"{june['auc']:.4f}", f"{june['logloss']:.4f}", *costs)


def negative_rate(folder: Path, seed: int) -> None:
    for rate in (1, 0.1):
        run = folder / f"rate-{rate}-{seed}"
        flags = ("--target", "late", "--negative-rate", rate, "--seed", seed)
        result = t2g("train", folder / "may.parquet", *flags, "--out", run)
        test = result["test"]
        row(rate, seed, f"{test['calibration']:.3f}", f"{test['auc']:.4f}", f"{result['seconds']:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("warm-start", "negative-rate"))
    parser.add_argument("data", type=Path, help="the folder of the tables")
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()
    flights = pd.read_parquet(arguments.data / "flights/flights-3m.parquet")
    flights["late"] = (flights.pop("delay") > LATE_MINUTES).astype(int)
    if arguments.part == "warm-start":
        header("Run", "Seed", "June's AUC", "Its log loss", "Steps", "Seconds of training", "Of the command", "Of CPU")
        measure = warm_start
    else:
        header("`--negative-rate`", "Seed", "Test `calibration`", "Test AUC", "Seconds of training")
        measure = negative_rate
    with scratch() as folder:
        for name, (first, last) in MONTHS.items():
            flights[flights["date"].dt.month.between(first, last)].to_parquet(folder / f"{name}.parquet", index=False)
        for seed in range(arguments.seeds):
            measure(folder, seed)


if __name__ == "__main__":
    main()
