"""Which models and devices the kernels can take. Asking loads neither Numba nor Triton unless the model fits."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from data_pipeline.dataset.schema import Schema
from t2g.nn.rules import curved_features
from t2g.options import ModelOptions

if TYPE_CHECKING:
    import torch

    from t2g.nn.network import Network

MOST_FUSED_COLUMNS = 2048
"""Each thread has its own sums of the graph's gradient, which then take 67 MB."""
MOST_TRITON_COLUMNS = 128
MOST_TRITON_WIDTH = 64
MOST_TRITON_LAYERS = 4
MOST_TRITON_CLASSES = 64
"""Past these a group of rows outgrows a multiprocessor's registers and shared memory."""
LONGEST_CAUSE = 200


def one_line(error: Exception) -> str:
    """A compiler's or a driver's error, short enough for a fallback reason."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[-1].strip()[:LONGEST_CAUSE]}" if lines else type(error).__name__


def is_interpreted() -> bool:
    """Whether Triton runs its kernels on the CPU, slowly, in NumPy."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def fused_fallback_reason(options: ModelOptions, node_schema: Schema, device_type: str) -> str | None:
    """Why the fused CPU kernels cannot take this model, if they cannot."""
    limits = {
        "for CPUs": device_type == "cpu",
        "for --model table2graph": options.model == "table2graph",
        "for --frequencies 0": not curved_features(node_schema, bool(options.waves)),
        f"for a width that is a multiple of 16, and {MOST_FUSED_COLUMNS:,} columns at most": (
            (options.width or 0) % 16 == 0 and len(node_schema.features) <= MOST_FUSED_COLUMNS
        ),
        "for --precision 32": options.precision != "bf16",
    }
    return _first_reason("the fused kernel", limits, "Numba")


def triton_fallback_reason(network: "Network", device: "torch.device", training: bool) -> str | None:
    """The same for the Triton kernels."""
    options = network.options
    limits = {
        "for GPUs": device.type == "cuda" or is_interpreted(),
        "for --model table2graph": options.model == "table2graph",
        "for --hidden 0 --frequencies 0, the defaults of a large table": not (
            options.hidden or network.embedding.curves
        ),
        f"for {MOST_TRITON_COLUMNS} columns at most": network.nodes <= MOST_TRITON_COLUMNS,
        f"for a --width of {MOST_TRITON_WIDTH} at most": network.width <= MOST_TRITON_WIDTH,
        f"for {MOST_TRITON_LAYERS} --layers at most": options.layers <= MOST_TRITON_LAYERS,
        f"for {MOST_TRITON_CLASSES} classes at most": network.outputs <= MOST_TRITON_CLASSES,
    }
    if training:
        from t2g.optimization.precision import has_fast_bf16

        multiplies_bf16 = device.type == "cuda" and has_fast_bf16(device)
        limits["for --graph free --reward sampled"] = options.graph == "free" and options.reward == "sampled"
        limits["for --precision 32 on this device"] = options.precision != "bf16" or multiplies_bf16
    return _first_reason("the Triton kernel", limits, "Triton")


def _first_reason(kernel: str, limits: dict[str, bool], library: str) -> str | None:
    for limit, kept in limits.items():
        if not kept:
            return f"{kernel} is {limit}"
    try:
        import_module(library.lower())
    except ImportError as error:
        return f"{kernel} needs {library} ({error})"
    return None
