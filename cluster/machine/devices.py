"""What this machine has to train on."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import dataclass

from cluster.core.endings import JobFailed
from cluster.machine.nvidia import gpus_are_hidden, installed_gpus
from cluster.machine.wheels import cpu_build_fault, require_gpu_build, torch_build
from data_pipeline.core.errors import InputError
from data_pipeline.core.progress import log

MOST_CPU_WORKERS = 16
"""Or one for each core, if that is more. Each holds the whole model."""
SECONDS_TO_PROBE = 600


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def python_environment() -> dict[str, str]:
    """For a new interpreter that imports what this one does."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}


@dataclass(frozen=True)
class Probe:
    """The GPUs that torch sees, and why it cannot compute on the first, if it cannot."""

    count: int = 0
    fault: str | None = None


def probe_gpus(seconds: float = SECONDS_TO_PROBE) -> Probe:
    """Asked of another process, so that the one that waits for the workers holds neither torch nor a GPU."""
    if not torch_build().has_gpu_support:
        return Probe()
    command = [sys.executable, "-P", "-m", "cluster.machine.probe"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, env=python_environment(), timeout=seconds)
    except subprocess.TimeoutExpired:
        raise JobFailed(f"torch opened no GPU in {seconds:.0f} s. Check nvidia-smi, or raise --wait-minutes.") from None
    if answer.returncode:
        raise JobFailed(f"torch does not load. Install it again. Its last words were:\n{answer.stderr.strip()}")
    return Probe(**json.loads(answer.stdout.splitlines()[-1]))


def count_gpus() -> int:
    """Those that torch can use."""
    probe = probe_gpus()
    return 0 if probe.fault else probe.count


def allocated_gpus() -> bool:
    """Whether SLURM has set GPUs aside for this process, and the user has not hidden them."""
    count = os.environ.get("SLURM_GPUS_ON_NODE") or "0"
    indices = os.environ.get("SLURM_STEP_GPUS")
    return (count != "0" or bool(indices)) and not gpus_are_hidden()


def idle_gpus_fault() -> str | None:
    """What to say where the machine has GPUs and torch is a CPU build."""
    build = torch_build()
    if build.has_gpu_support or gpus_are_hidden():
        return None
    gpus = installed_gpus()
    return cpu_build_fault(socket.gethostname(), build.version, gpus) if gpus else None


def choose_device(asked: str, workers: int, seconds: float = SECONDS_TO_PROBE) -> str:
    """'cpu' or 'gpu'. GPUs that were asked for, of us or of SLURM, are never replaced by CPUs."""
    if asked == "cpu":
        return _on_cpus(workers)
    required = asked == "gpu" or allocated_gpus()
    if required:
        require_gpu_build()
    probe = probe_gpus(seconds)
    if not probe.count and not required:
        if fault := idle_gpus_fault():
            log.warning(fault)
        return _on_cpus(workers)
    if probe.fault:
        raise InputError(probe.fault)
    if workers > probe.count:
        raise InputError(
            f"there are more workers ({workers}) than GPUs ({probe.count}), and each needs its own. "
            "Lower --workers, or pass --device cpu."
        )
    return "gpu"


def _on_cpus(workers: int) -> str:
    most = max(MOST_CPU_WORKERS, cores())
    if workers > most:
        raise InputError(f"--workers {workers} is past this machine's limit of {most} CPU processes.")
    return "cpu"
