"""Which models and devices the kernels take, and so a run's back end. Numba and Triton load only if they are used."""

import os
from collections.abc import Callable
from functools import cache
from importlib import import_module

import torch
import torch.distributed as dist
from torch import Tensor

from data_pipeline.errors import InputError
from data_pipeline.progress import log
from t2g.kernels.reference import CompiledBackend, StepBackend, TorchBackend
from t2g.learner import TableLearner
from t2g.model.embedding import PeriodicEmbedding
from t2g.model.network import Network
from t2g.options import LARGE_ROWS

KERNELS = ("auto", "torch", "compiled", "triton")
MAX_FUSED_COLUMNS = 2048
"""Each thread has its own sums of the graph's gradient, which take 67 MB at this many columns."""
MAX_TRITON_WIDTH = 64
"""Past this a node's lines outgrow a multiprocessor's registers."""


def choose_backend(
    learner: TableLearner, kernel: str, rows: int, batch_size: int, forgone: str | None = None
) -> StepBackend:
    """Choose the back end that takes the steps. All workers call this together, and choose alike.

    kernel: as `--kernel`. rows: the table's training rows. forgone: the caller's reason for plain PyTorch.
    """
    if kernel not in KERNELS:
        raise InputError(f"kernel takes one of {', '.join(KERNELS)}, not {kernel!r}.")
    precision = choose_precision(learner.options.precision, rows, learner.device)
    takes_triton = kernel == "triton" or learner.device.type == "cuda"
    reason: str | None
    if forgone or kernel in ("torch", "compiled"):
        reason = forgone or f"--kernel is {kernel}"
    elif takes_triton:
        reason = _checked_triton_reason(learner, precision, batch_size, asked=kernel == "triton")
    else:
        reason = fused_fallback_reason(learner.network, learner.device)
    if not reason:
        return (triton_backend if takes_triton else fused_backend)(learner, precision)
    plain = (CompiledBackend if kernel == "compiled" else TorchBackend)(learner, precision)
    plain.fallback_reason = reason
    return plain


def fused_backend(learner: TableLearner, precision: str) -> StepBackend:
    from t2g.kernels.cpu.fused_step import FusedBackend

    return FusedBackend(learner, "32")


def triton_backend(learner: TableLearner, precision: str) -> StepBackend:
    from t2g.kernels.gpu.replayed_step import TritonBackend

    return TritonBackend(learner, precision if learner.device.type == "cuda" else "32")


def _checked_triton_reason(learner: TableLearner, precision: str, batch_size: int, asked: bool) -> str | None:
    """Why Triton cannot be had, if it cannot. On a GPU it has to pass its self-check on every worker."""
    reason = triton_fallback_reason(learner.network, learner.device)
    worth_a_warning = asked or not reason
    if learner.device.type == "cuda" and not reason:
        from t2g.kernels.self_check import check_triton

        reason = check_triton(learner, precision, batch_size).failure
    if learner.store.world_size > 1:  # back ends exchange different messages, so one worker's failure holds for all
        reasons: list[str | None] = [None] * learner.store.world_size
        dist.all_gather_object(reasons, reason)
        reason = next(filter(None, reasons), None)
    if reason and worth_a_warning:
        log.warning(f"plain PyTorch takes the steps: {reason}.")
    return reason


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


def is_interpreted() -> bool:
    """Whether Triton runs its kernels on the CPU, slowly, in NumPy."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def fused_fallback_reason(network: Network, device: torch.device) -> str | None:
    """Why the fused CPU kernels cannot take this model, if they cannot."""
    limits = {
        "for CPUs": device.type == "cpu",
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
    network.kernels = cache(_fused_outputs) if is_final else _fused_outputs
    return network


def _fused_outputs(network: Network, device: torch.device) -> Callable[[Tensor, Tensor], Tensor] | None:
    if not network.has_usual_head or fused_fallback_reason(network, device):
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
