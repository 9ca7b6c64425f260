"""Kill a job again and again at random moments, resume it each time, and compare its end with an unbroken run's."""

import argparse
import csv
import random
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.harness import command, header, row, scratch, t2g
from cluster.core.checkpoints import checkpoint_steps
from data_pipeline.dataset.schema import Schema
from data_pipeline.storage.locations import names_in
from t2g.weights import load_network
from tests.resumption import last_state

STEPS_BETWEEN_SAVES = 7
STEPS_FOR_EACH_KILL = 30
STORES = ("replicated", "sharded")
"""The jobs take turns between them."""
MOMENTS = ["in a save", "in training", "in a save", "in training", "at start-up"]


def partials(run: Path) -> set[str]:
    return {name for name in names_in(run / "checkpoints") if "partial" in name}


def wait(job: psutil.Popen, condition: Callable[[], object]) -> None:
    while not condition():
        if job.poll() is not None:
            sys.exit(f"the job ended by itself, with status {job.returncode}, before it could be killed")
        time.sleep(0.0005)


def kill_once(arguments: list[object], run: Path, moment: str, chance: random.Random) -> tuple[str, bool]:
    """Returns who was killed, and whether that left a checkpoint half written."""
    saved = checkpoint_steps(run)[:1]
    stale = partials(run)
    job = psutil.Popen(command(*arguments), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    wait(job, lambda: len(job.children(recursive=True)) == 3)
    (server,) = job.children()
    workers = sorted(server.children(), key=lambda worker: (worker.create_time(), worker.pid))
    victims = {"all": [*workers, server, job], "worker 0": workers[:1], "worker 1": workers[1:], "the command": [job]}
    who = chance.choice(list(victims)[: 2 if moment == "in a save" else None])
    if moment == "at start-up":
        time.sleep(chance.uniform(0, 0.5))
    else:
        target = max(saved, default=0) + chance.randint(1, 3) * STEPS_BETWEEN_SAVES - STEPS_BETWEEN_SAVES // 2
        wait(job, lambda: max(checkpoint_steps(run), default=0) >= target)
        if moment == "in a save":
            wait(job, lambda: partials(run) - stale)
        else:
            time.sleep(chance.uniform(0, 0.1))
    for process in victims[who]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    job.wait()
    for worker in workers:
        with suppress(psutil.NoSuchProcess):
            while worker.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.01)
    return who, bool(partials(run) - stale)


def differences(run: Path, unbroken: Path) -> list[str]:
    def contents(folder: Path) -> dict[str, object]:
        best = load_network(folder / "model.npz", Schema.load(folder), whole=True).state_dict()
        arrays = last_state(folder) | {name: weights.numpy() for name, weights in best.items()}
        found: dict[str, object] = {name: array.tobytes() for name, array in arrays.items()}
        with (folder / "metrics.csv").open(newline="") as file:
            found["metrics"] = [line | {"seconds": "", "rows_per_second": ""} for line in csv.DictReader(file)]
        return found | {name: (folder / name).read_bytes() for name in ("test_predictions.csv", "graph.csv")}

    ours = contents(run)
    theirs = contents(unbroken)
    return [name for name in theirs if ours.get(name) != theirs[name]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance = random.Random(options.seed)
    kills = Counter[tuple[str, str]]()
    torn = 0
    with scratch() as folder:
        source, dataset, run, unbroken = (folder / name for name in ("clicks.parquet", "data", "run", "unbroken"))
        t2g("generate", "clicks", "--rows", options.rows, "--out", source)
        t2g("prepare", source, "--target", "label", "--out", dataset)
        train = ["train", dataset, "--workers", 2, "--device", "cpu", "--batch-size", 256, "--patience", 0]
        train += ["--max-steps", (options.kills + 2) * STEPS_FOR_EACH_KILL, "--validate-every", 30]
        t2g(*train, "--out", unbroken)
        arguments = [*train, "--checkpoint-every", STEPS_BETWEEN_SAVES, "--out", run]
        for i in range(options.kills):
            who, half_written = kill_once(arguments, run, moment := MOMENTS[i % len(MOMENTS)], chance)
            kills[moment, who] += 1
            torn += half_written
            arguments = ["resume", run, "--embeddings", STORES[(i + 1) % 2]]
        steps = t2g("resume", run)["step"]
        different = differences(run, unbroken)
    header("Moment", "Killed", "Times")
    for (moment, who), count in sorted(kills.items()):
        row(moment, who, count)
    print(f"\n{options.kills} kills in {steps:,} steps; {torn} left a checkpoint half written.")
    if different:
        sys.exit(f"The run differs from the unbroken one in {', '.join(different)}.")
    print("Weights, optimiser state, metrics, graph and predictions are identical to the unbroken run's.")


if __name__ == "__main__":
    main()
