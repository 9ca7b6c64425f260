"""What checkpoints cost with a million embedding rows: their size, the time to save, and the time to resume."""

import argparse
import json
import subprocess
import time
from pathlib import Path
from statistics import median

from benchmarks.harness import command, header, row, scratch, t2g
from cluster.checkpoints import checkpoint_path, checkpoint_steps
from data_pipeline.dataset.folder import Dataset


def record(run: Path) -> dict:
    return json.loads((run / "run.json").read_text())


def until(job: subprocess.Popen, condition) -> None:
    while not condition():
        assert job.poll() is None, "the job ended early"
        time.sleep(0.02)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=3_000_000)
    parser.add_argument("--saves", type=int, default=3, help="at the default interval")
    options = parser.parse_args()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with scratch() as folder:
        source = folder / "clicks.parquet"
        dataset = folder / "data"
        run = folder / "run"
        t2g("generate", "clicks", "--rows", options.rows, "--out", source)
        t2g("prepare", source, "--target", "label", "--min-count", 2, "--out", dataset)
        flags = ["--workers", 2, "--epochs", 1000, "--patience", 0, "--validate-every", 300]
        seen: set[int | None] = {None}
        with subprocess.Popen(command("train", dataset, *flags, "--out", run), **quiet) as job:
            until(job, (run / "run.json").exists)
            until(job, lambda: seen.add(record(run)["checkpoint_step"]) or len(seen) > options.saves)
            timed = record(run)
            size = checkpoint_path(run, checkpoint_steps(run)[0]).stat().st_size
            job.terminate()
        waits = []
        for _ in range(3):
            step = record(run)["step"]
            start = time.perf_counter()
            with subprocess.Popen(command("resume", run), **quiet) as job:
                until(job, lambda step=step: record(run)["step"] > step)
                waits.append(time.perf_counter() - start)
                job.terminate()
        rows = sum(feature.codes for feature in Dataset(dataset).schema.features)
    saving = timed["checkpoint_seconds"]
    seconds = timed["seconds"]
    header("Embedding rows", "Size", "One save", "Share of training time", "From `resume` to the first step")
    share = f"{saving / seconds:.2%} of {seconds:.0f} s"
    row(f"{rows:,}", f"{size / 1e6:.0f} MB", f"{saving / options.saves:.2f} s", share, f"{median(waits):.1f} s")


if __name__ == "__main__":
    main()
