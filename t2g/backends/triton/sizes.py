"""The constants that the kernels are compiled for: a model's sizes, and the blocks that suit a device."""

from typing import Any

import torch
from triton import next_power_of_2

from data_pipeline.dataset.order import TILE
from t2g.nn.network import Network

SMALLEST_PRODUCT = 16
"""No side of a matrix product is shorter."""
INTERPRETER = 0
"""In place of a compute capability."""


def capability_of(device: torch.device) -> int:
    """Such as 90 for an H100."""
    if device.type != "cuda":
        return INTERPRETER
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def training_products(precision: str) -> str:
    return "bf16" if precision == "bf16" else "ieee"


def prediction_products(capability: int) -> str:
    """Three TF32 products are as exact as one of float32, and run on the tensor cores that Triton uses from sm_80 on.

    Training has no registers for their parts.
    """
    return "tf32x3" if capability >= 80 else "ieee"


def model_constants(network: Network, products: str, capability: int) -> dict[str, Any]:
    """The kernels' constants, under their names there, and under `warps` each kernel's number of warps."""
    padded_nodes = max(SMALLEST_PRODUCT, next_power_of_2(network.nodes))
    padded_width = max(SMALLEST_PRODUCT, next_power_of_2(network.width))
    sizes = {
        "NODES": network.nodes,
        "PADDED_NODES": padded_nodes,
        "WIDTH": network.width,
        "PADDED_WIDTH": padded_width,
        "LAYERS": network.options.layers,
        "OUTPUTS": network.outputs,
        "PADDED_OUTPUTS": next_power_of_2(network.outputs),
        "NUMBERS": len(network.schema.numeric),
        "PRODUCTS": products,
    }
    return sizes | _blocks(padded_nodes, padded_width, products, capability)


def _blocks(padded_nodes: int, padded_width: int, products: str, capability: int) -> dict[str, Any]:
    if capability == INTERPRETER:  # which pays for each program and each operation, whatever their size
        return {
            "ROW_GROUP": TILE // 2,
            "NODE_GROUP": padded_nodes,
            "ENTRY_BLOCK": 4096,
            "WEIGHT_BLOCK": 1024,
            "warps": {},
        }
    # From sm_90 on, products read their operands from shared memory, which leaves registers for a second row.
    lanes = 32 if products == "bf16" and capability >= 90 else 16
    network_warps = 4 if products == "bf16" and padded_nodes <= 64 else 8
    return {
        "ROW_GROUP": max(1, lanes // padded_width),
        "NODE_GROUP": 4,
        "ENTRY_BLOCK": 2048 // padded_width,
        "WEIGHT_BLOCK": 256,
        "warps": {
            "train_tiles": network_warps,
            "predict_tiles": network_warps,
            "sample_graphs": 8,
            "graph_backward": 8,
            "reward_graphs": 1,
        },
    }
