"""Kill a job again and again at random moments, resume it each time, and compare its end with an unbroken run's."""

import argparse
import csv
import json
import random
import select
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.harness import header, row, scratch, t2g
from cluster.checkpoints import checkpoint_steps
from data_pipeline.dataset.schema import Schema
from data_pipeline.storage.locations import names_in
from t2g.model_file import load_network
from tests.resumption import last_state

STEPS_BETWEEN_SAVES = 4
STEPS_FOR_EACH_KILL = 12
VICTIMS = ("worker 0", "worker 1", "both workers", "the command", "all")
LAUNCHER = """
import json, sys
from cluster.cli.entry import main
for line in sys.stdin:
    print(main(json.loads(line)), flush=True)
"""
STORES = ("replicated", "sharded")
"""The jobs take turns between them."""
MOMENTS = ["in a save", "in training", "in a save", "in training", "at start-up"]


def partials(run: Path) -> set[str]:
    return {name for name in names_in(run / "checkpoints") if "partial" in name}


class Launcher:
    """A process that runs one command after another, as a notebook does."""

    def __init__(self) -> None:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.process = psutil.Popen([sys.executable, "-c", LAUNCHER], text=True, bufsize=1, **pipes)

    def start(self, arguments: list[object]) -> None:
        print(json.dumps(list(map(str, arguments))), file=self.process.stdin)

    def has_ended(self, seconds: float) -> bool:
        return bool(select.select([self.process.stdout], [], [], seconds)[0])

    def wait_for(self, condition: Callable[[], object]) -> None:
        while not condition():
            if self.has_ended(0.002):
                sys.exit("the job ended by itself before it could be killed")


def kill_once(launcher: Launcher, run: Path, moment: str, who: str, chance: random.Random) -> bool:
    """Returns whether that left a checkpoint half written."""
    saved = checkpoint_steps(run)[:1]
    stale = partials(run)
    job = launcher.process
    while not any(len(agent.children()) == 2 for agent in job.children()):
        if launcher.has_ended(0.05):
            sys.exit("the job did not start")
    (agent,) = job.children()
    workers = sorted(agent.children(), key=lambda worker: (worker.create_time(), worker.pid))
    if moment == "at start-up":
        time.sleep(chance.uniform(0, 0.5))
    else:
        target = max(saved, default=0) + chance.randint(1, 3) * STEPS_BETWEEN_SAVES - STEPS_BETWEEN_SAVES // 2
        launcher.wait_for(lambda: max(checkpoint_steps(run), default=0) >= target)
        if moment == "in a save":
            launcher.wait_for(lambda: partials(run) - stale)
        else:
            time.sleep(chance.uniform(0, 0.1))

    victims = {"all": [*workers, agent, job], "worker 0": workers[:1], "worker 1": workers[1:], "the command": [job]}
    victims["both workers"] = workers
    for process in victims[who]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    for worker in workers:
        with suppress(psutil.NoSuchProcess):
            while worker.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.01)
    if job in victims[who]:
        job.wait()
    else:
        job.stdout.readline()
    return bool(partials(run) - stale)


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
    parser.add_argument("--rows", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance = random.Random(options.seed)
    kills = Counter[tuple[str, str]]()
    torn = 0
    with scratch() as folder:
        source, dataset, run, unbroken = (folder / name for name in ("clicks.parquet", "data", "run", "unbroken"))
        t2g("generate", "clicks", "--rows", options.rows, "--out", source)
        t2g("prepare", source, "--target", "label", "--out", dataset)
        train = ["train", dataset, "--workers", 2, "--device", "cpu", "--batch-size", 64, "--patience", 0]
        train += ["--max-steps", (options.kills + 2) * STEPS_FOR_EACH_KILL, "--validate-every", 30, "--hidden", 0]
        t2g(*train, "--out", unbroken)
        arguments = [*train, "--checkpoint-every", STEPS_BETWEEN_SAVES, "--out", run]
        launcher = Launcher()
        for i in range(options.kills):
            moment = MOMENTS[i % len(MOMENTS)]
            who = chance.choice(VICTIMS)
            if launcher.process.poll() is not None:
                launcher = Launcher()
            launcher.start(arguments)
            torn += kill_once(launcher, run, moment, who, chance)
            kills[moment, who] += 1
            arguments = ["resume", run, "--embeddings", STORES[(i + 1) % 2]]
        launcher.process.communicate()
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
