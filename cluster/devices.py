"""What this machine has to train on."""

import os
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

from cluster.endings import JobFailed
from data_pipeline.errors import InputError

MOST_CPU_WORKERS = 16
"""Or one for each core, if that is more. Each holds the whole model."""


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def python_environment() -> dict[str, str]:
    """For a new interpreter that imports what this one does."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}


def count_gpus() -> int:
    """Asked of another process, so that the one that waits for the workers never loads torch."""
    with suppress(PackageNotFoundError):
        if version("torch").endswith("+cpu"):
            return 0
    probe = [sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())"]
    answer = subprocess.run(probe, capture_output=True, text=True, env=python_environment(), check=False)
    if answer.returncode:
        raise JobFailed(f"torch does not load:\n{answer.stderr.strip()}")
    return int(answer.stdout.split()[-1])


def choose_device(asked: str, workers: int) -> str:
    """'cpu' or 'gpu'."""
    gpus = 0 if asked == "cpu" else count_gpus()
    if not gpus and asked != "gpu":
        if workers > (most := max(MOST_CPU_WORKERS, cores())):
            raise InputError(f"--workers {workers} is past this machine's limit of {most} CPU processes.")
        return "cpu"
    if workers > gpus:
        raise InputError(
            f"there are more workers ({workers}) than GPUs ({gpus}), and each needs its own. "
            "Lower --workers, or pass --device cpu."
        )
    return "gpu"
