"""Which models, devices and precisions the kernels take. Numba and Triton load only for a model that fits."""

import os
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from t2g.model.embedding import PeriodicEmbedding
from t2g.model.network import Network
from t2g.options import LARGE_ROWS

MAX_FUSED_COLUMNS = 2048
"""Each thread has its own sums of the graph's gradient, which take 67 MB at this many columns."""
MAX_TRITON_WIDTH = 64
"""Past this a node's lines outgrow a multiprocessor's registers."""
LONGEST_CAUSE = 200


def has_fast_bf16(device: torch.device) -> bool:
    """Whether the device multiplies bfloat16 in hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def choose_precision(asked: str, rows: int, device: torch.device) -> str:
    """Choose '32' or 'bf16'. A small table's steps are too short for bfloat16 to gain anything."""
    if asked != "auto":
        return asked
    return "bf16" if rows >= LARGE_ROWS and has_fast_bf16(device) else "32"


def one_line(error: Exception) -> str:
    """A compiler's or a driver's error, short enough for a fallback reason."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[-1].strip()[:LONGEST_CAUSE]}" if lines else type(error).__name__


def is_interpreted() -> bool:
    """Whether Triton runs its kernels on the CPU, slowly, in NumPy."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def fused_fallback_reason(network: Network, device_type: str) -> str | None:
    """Why the fused CPU kernels cannot take this model, if they cannot."""
    limits = {
        "for CPUs": device_type == "cpu",
        "for Table2Graph's trunk": network.has_trunk,
        "for a table without a --sequence": not network.embedding.histories,
        "for --frequencies 0": not isinstance(network.embedding.curves, PeriodicEmbedding),
        f"for a width that is a multiple of 16, and {MAX_FUSED_COLUMNS:,} columns at most": (
            network.width % 16 == 0 and network.nodes <= MAX_FUSED_COLUMNS
        ),
        "for --precision 32": network.options.precision != "bf16",
    }
    return _first_reason("the fused kernel", limits, "Numba")


def triton_fallback_reason(network: Network, device: torch.device) -> str | None:
    """Why the Triton kernels cannot take this model, if they cannot."""
    multiplies_bf16 = device.type == "cuda" and has_fast_bf16(device)
    limits = {
        "for GPUs": device.type == "cuda" or is_interpreted(),
        "for Table2Graph's trunk": network.has_trunk,
        f"for a --width of {MAX_TRITON_WIDTH} at most": network.width <= MAX_TRITON_WIDTH,
        "for --precision 32 on this device": network.options.precision != "bf16" or multiplies_bf16,
    }
    return _first_reason("the Triton kernel", limits, "Triton")


def with_kernels(network: Network, is_final: bool = False) -> Network:
    """Make the network predict through the fused kernels where it can. is_final: its weights will never change."""
    network.kernel_outputs = partial(_kernel_outputs, cache(_fused) if is_final else _fused)
    return network


def _kernel_outputs(fused: Callable[..., Any], network: Network, codes: Tensor, numbers: Tensor) -> Tensor:
    return (fused(network, codes.device.type) or network.reference_outputs)(codes, numbers)


def _fused(network: Network, device_type: str) -> Callable[[Tensor, Tensor], Tensor] | None:
    if not network.has_usual_head or fused_fallback_reason(network, device_type):
        return None
    from t2g.kernels.cpu.forward import FusedNetwork

    return FusedNetwork(network).outputs


def _first_reason(kernel: str, limits: dict[str, bool], library: str) -> str | None:
    for limit, kept in limits.items():
        if not kept:
            return f"{kernel} is {limit}"
    try:
        import_module(library.lower())
    except ImportError as error:
        return f"{kernel} needs {library} ({error})"
    return None
