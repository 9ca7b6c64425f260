"""Whether the fused kernels can run a model."""

from importlib import import_module

import torch

from t2g.network import Network

MOST_COLUMNS = 256
"""Past this a tile outgrows a core's cache, and PyTorch's large products do as well."""


def obstacle(network: Network, device: torch.device) -> str | None:
    """Why plain PyTorch has to do the work, if it has to."""
    options = network.options
    reasons = {
        "for CPUs": device.type != "cpu",
        "for --model table2graph": options.model != "table2graph",
        "for --hidden 0 --waves 0, the defaults of a large table": bool(options.hidden or network.embedding.curves),
        f"for a width that is a multiple of 16, and {MOST_COLUMNS} columns at most": bool(network.width % 16)
        or network.nodes > MOST_COLUMNS,
        "for --precision 32": options.precision == "bf16",
    }
    if reason := next((text for text, holds in reasons.items() if holds), None):
        return f"the fused kernel is {reason}"
    try:
        import_module("numba")
    except ImportError as error:
        return f"the fused kernel needs Numba ({error})"
    return None


def with_fused_outputs(network: Network) -> Network:
    """The same network, which from now on predicts through the kernels if it can."""
    network.fused = not obstacle(network, network.bias.device)
    return network
