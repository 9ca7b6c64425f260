"""One worker of the doctor's job. Each check returns what it found, or raises with the fault and its remedy."""

import os
import platform
import re
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from math import ceil
from pathlib import Path
from threading import Thread
from typing import Any

import torch
import torch.distributed as dist

from cluster.doctor.examination import Check, WorkerChecks
from cluster.launch.machine import NETWORK_ADVICE, NOT_INSTALLED, cores, installed_version
from cluster.launch.plan import DoctorPlan, WorkerInfo
from cluster.outcomes import SIGNALLED, JobFailed, wait_until
from cluster.worker import rendezvous
from data_pipeline.errors import InputError
from data_pipeline.storage.locks import is_held
from t2g.devices import idle_gpus_fault, installed_gpus, unusable
from t2g.torch_devices import open_device

PACKAGES = ("table2graph", "torch", "lightning", "numpy", "pyarrow", "triton", "numba")
MIN_VERSIONS = {"torch": (2, 11), "numpy": (2, 2)}
"""The oldest usable releases. Older ones import, then go wrong. pip does not check a clone that is not installed."""
GATHERED_BYTES = {"cpu": 8 << 20, "gpu": 256 << 20}
"""What each worker holds after an all-gather."""
TIMED_GATHERS = 3
MIN_SECONDS = 5
"""A worker gets this much time even if its clock is ahead of the command's."""


def examine(plan: DoctorPlan, worker: WorkerInfo, scratch: Path, signals: list[int]) -> None:
    """Make the checks in the order in which a job would meet their faults."""
    # The alarm's default action ends the process, even one that hangs in a driver with the interpreter locked.
    seconds_left = min(plan.deadline - time.time(), plan.wait_seconds)
    signal.alarm(ceil(max(MIN_SECONDS, seconds_left)))
    Thread(target=_exit_on_signal, args=[signals], daemon=True).start()
    versions = {"Python": platform.python_version()} | {name: installed_version(name) for name in PACKAGES}
    findings = WorkerChecks(worker.rank, socket.gethostname(), versions=versions)

    def make(name: str, check: Callable[..., str | None], *arguments: Any) -> bool:
        """A fault that names its remedy fails the check. Any other error ends the worker, and leaves it unfinished."""
        findings.save(plan.folder, unfinished=name)
        try:
            message = check(*arguments)
        except (InputError, JobFailed) as error:
            findings.checks.append(Check(name, False, str(error)))
            return False
        if message:
            findings.checks.append(Check(name, True, message))
        return True

    make("folder", lambda: f"{plan.folder.parent} can be read and written")
    has_libraries = make("versions", check_versions, versions)
    make("lock", check_lock, plan.folder)
    has_device = make("devices", check_device, plan, worker)
    make("collective", check_collective, plan, worker, scratch, has_libraries and has_device)
    if has_libraries and has_device:
        make("kernel", check_kernel, plan, worker)
    findings.save(plan.folder, unfinished=None)


def _exit_on_signal(signals: list[int]) -> None:
    """End at once on a stop signal, since there is nothing to save."""
    wait_until(lambda: signals)
    os._exit(SIGNALLED + signals[0])


def check_versions(versions: dict[str, str]) -> str:
    for name, least in MIN_VERSIONS.items():
        release = tuple(map(int, re.findall(r"\d+", versions[name])[:2]))
        if release and release < least:
            wanted = ".".join(map(str, least))
            raise JobFailed(f"{name} {versions[name]} is too old. Run: pip install '{name}>={wanted}'")
    try:
        import_module("cluster.families.networks.training")
    except ImportError as error:
        raise JobFailed(f"training cannot load: {error}. Install table2graph with its dependencies.") from None
    return ", ".join(f"{name} {version}" for name, version in versions.items() if version != NOT_INSTALLED)


def check_device(plan: DoctorPlan, worker: WorkerInfo) -> str:
    device = open_device(plan.device, worker.local_rank)  # which computes on it
    if device.type == "cpu":
        fault = idle_gpus_fault() if plan.asked_device == "auto" else None
        if fault:
            raise unusable(fault)
        return f"CPU, with {torch.get_num_threads()} thread(s) for each worker on {cores()} core(s)"
    gpu = torch.cuda.get_device_properties(device)
    facts = [gpu.name, f"{gpu.total_memory / 2**30:.0f} GiB", f"compute capability {gpu.major}.{gpu.minor}"]
    installed = installed_gpus()
    if installed:
        facts.append(f"driver {installed[0].driver}")
    facts.append(f"CUDA {torch.version.cuda}" if torch.version.cuda else f"ROCm {torch.version.hip}")
    return ", ".join(facts)


def check_lock(folder: Path) -> str:
    """Check that the lock which the command holds on the folder shows on this node."""
    with suppress(OSError):
        if is_held(folder):
            return "the command's lock shows on every worker"
    raise JobFailed(
        f"the command's lock in {folder.parent} does not show here, so two jobs could write one run. Mount the "
        "filesystem with flock across nodes (NFS: no nolock or local_lock; Lustre: flock), or use an s3:// URL."
    )


def check_collective(plan: DoctorPlan, worker: WorkerInfo, scratch: Path, is_fit: bool) -> str | None:
    """Form the process group, and try it. The check is skipped unless every worker `is_fit` to join."""
    store = rendezvous.open_store(plan, worker, scratch)
    readiness = "ready" if is_fit else "unfit"
    if "unfit" in rendezvous.all_gather_text(store, "doctor", readiness, worker.rank, plan.world_size):
        return None
    device = open_device(plan.device, worker.local_rank)
    rendezvous.form_process_group(plan, worker, device, store)

    size = GATHERED_BYTES[plan.device] // 4 // plan.world_size
    own = torch.full((size,), dist.get_rank(), dtype=torch.int32, device=device)
    gathered = own.new_full((plan.world_size, size), -1)
    ranks = torch.arange(plan.world_size, dtype=torch.int32, device=device)
    advice = NETWORK_ADVICE[plan.device]
    try:
        _time_gathers(own, gathered, 1)  # the first one makes the connections
        seconds = _time_gathers(own, gathered, TIMED_GATHERS)
        intact = bool((gathered == ranks[:, None]).all())
    except RuntimeError as error:
        raise JobFailed(f"an all-gather failed: {rendezvous.first_line(error)}. {advice}") from None
    if not intact:
        raise JobFailed(f"an all-gather delivered wrong values. {advice}")
    backend = dist.get_backend()
    dist.destroy_process_group()
    if plan.world_size == 1:
        return f"{backend} works with one worker; pass --workers or --nodes to measure its bandwidth"
    interface = os.environ.get(f"{backend.upper()}_SOCKET_IFNAME", "its default interface")
    rate = (plan.world_size - 1) * own.nbytes / seconds / 1e9
    group = f"{plan.world_size} workers under {backend}, with sockets on {interface}"
    return f"{group}: each receives {rate:.3g} GB/s in an all-gather"


def _time_gathers(own: torch.Tensor, gathered: torch.Tensor, count: int) -> float:
    """The seconds that an all-gather takes on the slowest worker."""
    dist.barrier()
    started = time.perf_counter()
    for _ in range(count):
        dist.all_gather(list(gathered), own)
    if own.is_cuda:
        torch.cuda.synchronize(own.device)
    seconds = torch.tensor((time.perf_counter() - started) / count, device=own.device)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)


def check_kernel(plan: DoctorPlan, worker: WorkerInfo) -> str:
    from t2g.kernels.self_check import diagnose

    ok, message = diagnose(open_device(plan.device, worker.local_rank))
    if not ok:
        raise JobFailed(message)
    return message
