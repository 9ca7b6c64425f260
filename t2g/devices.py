"""Which device a job gets, and what to install if its GPUs cannot be used. This module imports no torch."""

import os
import runpy
import socket
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from data_pipeline.errors import InputError
from data_pipeline.progress import log

QUERY = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
SECONDS_TO_ANSWER = 20
DeviceKind = Literal["cpu", "gpu"]


@dataclass(frozen=True)
class Gpu:
    """One line of nvidia-smi's answer."""

    name: str
    capability: float
    driver: str


def gpus_are_hidden() -> bool:
    """Whether the user has told CUDA to show no device."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def installed_gpus() -> list[Gpu]:
    """The GPUs that the driver lists: none if there is no driver, or one too old to answer."""
    try:
        answer = subprocess.run(QUERY, capture_output=True, text=True, timeout=SECONDS_TO_ANSWER, check=True)
        rows = [line.rsplit(", ", 2) for line in answer.stdout.strip().splitlines()]
        return [Gpu(name, float(capability), driver) for name, capability, driver in rows]
    except (OSError, ValueError, subprocess.SubprocessError):
        return []


@dataclass(frozen=True)
class Wheel:
    """A CUDA variant of torch, with the compute capabilities and the driver that it needs."""

    variant: str
    least_capability: float
    most_capability: float
    least_driver: int


CURRENT = Wheel("cu130", least_capability=7.5, most_capability=float("inf"), least_driver=580)
LEGACY = Wheel("cu126", least_capability=5.0, most_capability=9.0, least_driver=525)


@dataclass(frozen=True)
class TorchBuild:
    """What torch records of how it was compiled."""

    version: str
    has_gpu_support: bool


def torch_build() -> TorchBuild:
    package = find_spec("torch")
    if package is None or package.origin is None:
        raise InputError(f"{socket.gethostname()} has no torch. Install table2graph there, with its dependencies.")
    facts = runpy.run_path(str(Path(package.origin).with_name("version.py")))
    return TorchBuild(facts["__version__"], has_gpu_support=bool(facts.get("cuda") or facts.get("hip")))


def _installation(wheel: Wheel) -> str:
    command = f"uv pip install --reinstall-package torch --torch-backend {wheel.variant} torch"
    return f"torch's {wheel.variant} wheel (see PyTorch's install instructions, or run '{command}')"


def advice_for(gpus: Sequence[Gpu]) -> str:
    """What to install so that torch can use these GPUs. A login node has none to go by."""
    if not gpus:
        exception = f"For a V100 or older, or a driver before {CURRENT.least_driver}, take {LEGACY.variant} instead."
        return f"Install {_installation(CURRENT)}. {exception}"
    capabilities = [gpu.capability for gpu in gpus]
    fitting = [
        wheel
        for wheel in (CURRENT, LEGACY)
        if wheel.least_capability <= min(capabilities) and max(capabilities) <= wheel.most_capability
    ]
    machine = f"{', '.join(sorted({gpu.name for gpu in gpus}))} with driver {gpus[0].driver}"
    if not fitting:
        return f"No wheel of torch supports {machine}. Choose other GPUs with CUDA_VISIBLE_DEVICES."
    driver_branch = int(gpus[0].driver.partition(".")[0])
    for wheel in fitting:
        if driver_branch >= wheel.least_driver:
            return f"For {machine}, install {_installation(wheel)}."
    wheel = fitting[-1]
    return f"For {machine}, update the driver to {wheel.least_driver} or later, and install {_installation(wheel)}."


def cpu_build_fault(node: str, version: str, gpus: Sequence[Gpu]) -> str:
    return f"torch {version} on {node} is a CPU build, which cannot use GPUs. {advice_for(gpus)}"


def unusable(fault: str) -> InputError:
    """The error for GPUs that were asked for and cannot be had."""
    return InputError(f"{fault} To do without GPUs, pass --device cpu.")


def require_gpu_build() -> None:
    build = torch_build()
    if not build.has_gpu_support:
        raise unusable(cpu_build_fault(socket.gethostname(), build.version, installed_gpus()))


@dataclass(frozen=True)
class GpuProbe:
    """The GPUs that torch sees, and why it cannot compute on the first, if it cannot."""

    count: int = 0
    fault: str | None = None


@dataclass(frozen=True, kw_only=True)
class GpuSupply:
    """What a machine or a cluster has to offer."""

    expected: bool
    """Whether the machine has GPUs, or a scheduler has allocated some."""
    fault: str | None = None
    """Why GPUs cannot be used, with the remedy."""
    warning: str | None = None
    """What to say if the work goes to CPUs instead."""


def choose_device(asked: str, find_gpus: Callable[[], GpuSupply]) -> DeviceKind:
    """Choose the device. GPUs that were asked for, of us or of a scheduler, are never replaced by CPUs."""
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


def machine_gpus(probe_gpus: Callable[[], GpuProbe]) -> GpuSupply:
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
    return machine_gpus(GpuProbe).warning
