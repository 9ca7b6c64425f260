"""What this machine has to train on, found without loading torch."""

import json
import os
import subprocess
import sys
from functools import cache

from cluster.core.outcomes import JobFailed
from data_pipeline.core.errors import InputError
from t2g.devices.choice import DeviceKind, Probe, choose_device, machine_gpus
from t2g.devices.wheels import torch_build

MAX_CPU_WORKERS = 16
"""Or one for each core, if that is more. Each holds the whole model."""
SECONDS_TO_PROBE = 600


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def threads() -> int:
    """How many a process computes on: one for each core, unless OMP_NUM_THREADS says otherwise."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(asked)) if asked.isdecimal() else cores()


def python_environment() -> dict[str, str]:
    """The variables for a new interpreter that imports what this one does."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}


def probe_in_subprocess(seconds: float = SECONDS_TO_PROBE) -> Probe:
    """Ask another process, so that the one that waits for the workers holds neither torch nor a GPU."""
    command = [sys.executable, "-P", "-m", "t2g.devices.opening"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, env=python_environment(), timeout=seconds)
    except subprocess.TimeoutExpired:
        raise JobFailed(f"torch opened no GPU in {seconds:.0f} s. Check nvidia-smi, or raise --wait-minutes.") from None
    if answer.returncode:
        raise JobFailed(f"torch does not load. Install it again. It printed:\n{answer.stderr.strip()}")
    return Probe(**json.loads(answer.stdout.splitlines()[-1]))


def count_gpus() -> int:
    """The number of GPUs that torch can use."""
    if not torch_build().has_gpu_support:
        return 0
    probe = probe_in_subprocess()
    return 0 if probe.fault else probe.count


def device_for_workers(asked: str, workers: int, seconds: float = SECONDS_TO_PROBE) -> DeviceKind:
    """Choose the device, and refuse more workers than this machine can hold."""
    probe_once = cache(lambda: probe_in_subprocess(seconds))
    device = choose_device(asked, lambda: machine_gpus(probe_once))
    if device == "cpu":
        limit = max(MAX_CPU_WORKERS, cores())
        if workers > limit:
            raise InputError(f"--workers {workers} is past this machine's limit of {limit} CPU processes.")
    elif workers > probe_once().count:
        raise InputError(
            f"there are more workers ({workers}) than GPUs ({probe_once().count}), and each needs its own. "
            "Lower --workers, or pass --device cpu."
        )
    return device
