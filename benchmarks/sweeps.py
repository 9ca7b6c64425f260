"""Sweeps: a killed grid against an unbroken one, ASHA against the whole grid, and Tune against a plain loop."""

import argparse
import subprocess
import time
from pathlib import Path

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks.harness import command, header, row, scratch, t2g
from benchmarks.simulations import simulate
from cluster.launch.plan import LaunchOptions, Layout
from cluster.runs.sweep_record import SweepRecord
from cluster.sweeps.definition import Definition
from cluster.sweeps.planner import Planner
from data_pipeline.progress import no_bars


def timed(*arguments: object) -> tuple[dict, float]:
    start = time.perf_counter()
    return t2g(*arguments), time.perf_counter() - start


def frappe(options: argparse.Namespace) -> None:
    header("Sweep", "Steps", "Best validation AUC", "Lowest", "Same metrics as the whole grid", "Time")
    with scratch() as folder:
        t2g("prepare", *sorted(options.data.glob("frappe/*.csv.gz")), "--target", "label", "--out", folder / "data")
        sweep = ["sweep", folder / "data", "--epochs", options.epochs, "--out"]
        results = {"Whole grid": timed(*sweep, folder / "whole"), "ASHA": timed(*sweep, folder / "asha", "--asha")}
        with subprocess.Popen(
            command(*sweep, folder / "killed", "--checkpoint-every", 100), stderr=subprocess.DEVNULL
        ) as job:
            while not any(folder.glob("killed/trials/0006/checkpoints/step-*")) and job.poll() is None:
                time.sleep(0.1)
            job.kill()
        results["Killed in its seventh trial, and run again"] = timed(*sweep, folder / "killed")
    whole = [trial["metric"] for trial in results["Whole grid"][0]["trials"]]
    for name, (result, seconds) in results.items():
        trials = result["trials"]
        scores = [x["metric"] for x in trials if x["state"] == "finished"]
        same = [x["metric"] for x in trials] == whole
        row(
            name,
            f"{sum(x['steps'] for x in trials):,}",
            f"{max(scores):.4f}",
            f"{min(scores):.4f}",
            same,
            f"{seconds:.0f} s",
        )


def plain_loop(dataset: Path, values: dict, folder: Path) -> float:
    """The same runs with the same warm starts, one after another on one thread, with the libraries loaded."""
    import cluster.families.group_fhim.training  # noqa: F401
    from cluster.runs import job
    from cluster.sweeps.trainable import TrialJob, TrialLauncher

    planner = Planner(folder, Definition([dataset], values), SweepRecord(fixed={}, grid={}), bool)
    layout = Layout(workers=1, world_size=1, device="cpu")
    start = time.perf_counter()
    with threadpool_limits(1), no_bars():
        for assignment in planner.queue:
            launcher = TrialLauncher(TrialJob(str(folder), assignment, layout, {}, LaunchOptions()), {})
            for run, config in assignment.runs:
                job.train(Path(run), config, launcher)
    return time.perf_counter() - start


def speed(options: argparse.Namespace) -> None:
    header("Fits", "Plain loop, one core", "Sweep, two cores", "Times as fast", "Overhead of a trial, in core-seconds")
    X, y, groups, _ = simulate(options.rows, 200, seed=100)
    grid = {"lambda_linear": np.geomspace(0.001, 0.03, 10), "lambda_factors": np.geomspace(0.003, 0.1, 10)}
    grid = [f"{name}={','.join(f'{x:.3g}' for x in values)}" for name, values in grid.items()] + ["loss=logistic,hinge"]
    with scratch() as folder:
        pd.DataFrame(X).add_prefix("x").assign(y=y).to_parquet(folder / "table.parquet")
        lines = ("\t".join([f"g{i}", "", *(f"x{j}" for j in own)]) for i, own in enumerate(groups))
        (gmt := folder / "groups.gmt").write_text("\n".join(lines))
        t2g("prepare", folder / "table.parquet", "--target", "y", "--out", data := folder / "data")
        flags = ["--model", "group-fhim", "--groups", gmt, *(f"--grid={text}" for text in grid)]
        result, seconds = timed("sweep", data, *flags, "--out", folder / "sweep")
        loop = plain_loop(data, {"model": "group-fhim", "groups": str(gmt), "grid": grid}, folder / "loop")
    fits = sum(trial["state"] == "finished" for trial in result["trials"])
    row(fits, f"{loop:.0f} s", f"{seconds:.0f} s", f"{loop / seconds:.2f}", f"{(2 * seconds - loop) / fits:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["frappe", "speed"])
    parser.add_argument("data", type=Path, nargs="?", help="the folder of the real tables")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--rows", type=int, default=50_000)
    options = parser.parse_args()
    (frappe if options.part == "frappe" else speed)(options)


if __name__ == "__main__":
    main()
