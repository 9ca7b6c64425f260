"""The rule that turns `auto`, `cpu` or `gpu` into a kind of device. Only a probe of GPUs imports torch."""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from data_pipeline.core.errors import InputError
from data_pipeline.core.progress import log
from t2g.devices.nvidia import gpus_are_hidden, installed_gpus
from t2g.devices.wheels import cpu_build_fault, torch_build, unusable

DeviceKind = Literal["cpu", "gpu"]


@dataclass(frozen=True)
class Probe:
    """The GPUs that torch sees, and why it cannot compute on the first, if it cannot."""

    count: int = 0
    fault: str | None = None


@dataclass(frozen=True, kw_only=True)
class GpuSupply:
    """What a machine or a cluster has to offer."""

    expected: bool
    """It has GPUs, or a scheduler has allocated some."""
    fault: str | None = None
    """Why GPUs cannot be used, with the remedy."""
    warning: str | None = None
    """What to say if the work goes to CPUs instead."""


def choose_device(asked: str, find_gpus: Callable[[], GpuSupply]) -> DeviceKind:
    """GPUs that were asked for, of us or of a scheduler, are never replaced by CPUs."""
    if asked not in ("auto", "cpu", "gpu"):
        raise InputError(f"the device is 'auto', 'cpu' or 'gpu', not {asked!r}.")
    if asked == "cpu":
        return "cpu"
    supply = find_gpus()
    if asked == "auto" and not supply.expected:
        if supply.warning:
            log.warning(supply.warning)
        return "cpu"
    if supply.fault:
        raise InputError(supply.fault)
    return "gpu"


def machine_gpus(probe_gpus: Callable[[], Probe]) -> GpuSupply:
    """This machine's supply. `probe_gpus` is called only for a GPU build of torch."""
    build = torch_build()
    if build.has_gpu_support:
        probe = probe_gpus()
        return GpuSupply(expected=probe.count > 0 or allocated_gpus(), fault=probe.fault)
    installed = installed_gpus()
    fault = cpu_build_fault(socket.gethostname(), build.version, installed)
    stay_idle = bool(installed) and not gpus_are_hidden()
    return GpuSupply(expected=allocated_gpus(), fault=str(unusable(fault)), warning=fault if stay_idle else None)


def allocated_gpus() -> bool:
    """Whether SLURM has set GPUs aside for this process, and the user has not hidden them."""
    count = os.environ.get("SLURM_GPUS_ON_NODE") or "0"
    indices = os.environ.get("SLURM_STEP_GPUS")
    return (count != "0" or bool(indices)) and not gpus_are_hidden()


def idle_gpus_fault() -> str | None:
    """What to say where the machine has GPUs and torch is a CPU build."""
    return machine_gpus(Probe).warning
