"""Which build of torch is installed, and which one a machine's GPUs need. Nothing here imports torch."""

import runpy
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from data_pipeline.core.errors import InputError
from t2g.devices.nvidia import Gpu, installed_gpus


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
    for wheel in fitting:
        if gpus[0].driver_branch >= wheel.least_driver:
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
