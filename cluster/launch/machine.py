"""What this machine has: its cores, GPUs, network interfaces and packages. Nothing here loads torch."""

import ipaddress
import json
import os
import socket
import subprocess
import sys
from functools import cache
from importlib.metadata import PackageNotFoundError, version

from cluster.outcomes import JobFailed
from data_pipeline.errors import InputError
from t2g.devices import DeviceKind, GpuProbe, choose_device, machine_gpus

MAX_CPU_WORKERS = 16
"""The most CPU workers on a machine, or one for each core if that is more. Each holds the whole model."""
SECONDS_TO_PROBE = 600
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE, "NCCL_SOCKET_IFNAME": LOOPBACK_INTERFACE}
NETWORK_ADVICE = {
    "cpu": "Set GLOO_SOCKET_IFNAME to an interface that joins all nodes, and open the firewall between them.",
    "gpu": "NCCL_DEBUG=INFO shows the cause. Set NCCL_SOCKET_IFNAME to an interface that joins all nodes. "
    "Give a container 1 GB of /dev/shm or more. "
    "Under srun, ask for --gpus-per-node, so that a node's tasks see each other's GPUs.",
}
NOT_INSTALLED = "not installed"


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def threads(workers: int = 1) -> int:
    """The threads of each of this machine's workers: their share of the cores, unless OMP_NUM_THREADS is set."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(asked) if asked.isdecimal() else cores() // workers)


def python_environment() -> dict[str, str]:
    """The variables for a new interpreter that imports what this one does."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}


def probe_in_subprocess(seconds: float = SECONDS_TO_PROBE) -> GpuProbe:
    """Ask another process, so that the one that waits for the workers holds neither torch nor a GPU."""
    command = [sys.executable, "-P", "-m", "t2g.torch_devices"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, env=python_environment(), timeout=seconds)
    except subprocess.TimeoutExpired:
        raise JobFailed(f"torch opened no GPU in {seconds:.0f} s. Check nvidia-smi, or raise --wait-minutes.") from None
    if answer.returncode:
        raise JobFailed(f"torch does not load. Install it again. It printed:\n{answer.stderr.strip()}")
    return GpuProbe(**json.loads(answer.stdout.splitlines()[-1]))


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


def is_loopback(host: str) -> bool:
    """Whether this machine resolves the host to loopback. Debian and Ubuntu resolve its own name to 127.0.1.1."""
    try:
        *_, socket_address = socket.getaddrinfo(host, None)[0]
    except OSError:
        return False
    return ipaddress.ip_address(socket_address[0]).is_loopback


def installed_version(package: str = "table2graph") -> str:
    """A package's version, or NOT_INSTALLED, as for table2graph itself when `python -m cluster` runs from a clone."""
    try:
        return version(package)
    except PackageNotFoundError:
        return NOT_INSTALLED
