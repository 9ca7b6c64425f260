"""Layers that give the same result on any number of workers, and the tiles of 32 rows that they work on.

Every product is taken tile by tile in one fixed shape, and sums over tiles are taken in float64. A step's result then
does not depend on which worker had which tile.
"""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from data_pipeline.dataset.order import TILE
from data_pipeline.dataset.schema import LIMIT, Feature, Schema
from data_pipeline.storage.archives import Misfit

FEW_VALUES = 10
"""A number with no more values than this has a code for each, and needs no curve."""
TABLE = "embedding.table"
"""The embedding table's name among a network's weights."""
CHUNK_VALUES = {"cpu": 1 << 19, "cuda": 1 << 27}
"""Values in one activation of the tiles that are computed together: on a CPU, few enough to stay in its cache."""


def constant(values: Any, dtype: torch.dtype | None = None) -> Tensor:
    """A module's tensor that follows its device, and is not saved with its weights."""
    return nn.Buffer(torch.as_tensor(values, dtype=dtype).contiguous(), persistent=False)


def has_many_values(feature: Feature) -> bool:
    return not feature.is_trend and (bool(feature.buckets) or feature.values > FEW_VALUES)


def layer_scale(inputs: int) -> float:
    """A linear layer's factor. Adam moves every weight alike, so its steps would otherwise grow with the inputs."""
    return min(1.0, 320 / inputs)


def number_ranges(schema: Schema) -> np.ndarray:
    """The training rows' standardised ranges, (2, numeric features), widened to hold 0, which stands for missing."""
    ranges = np.full((2, len(schema.numeric)), [[-LIMIT], [LIMIT]], np.float32)
    for place, feature in enumerate(schema.features[i] for i in schema.numeric):
        if feature.scale and feature.low is not None and feature.high is not None:  # schema version 1 has no ranges
            low, high = feature.scale.apply(np.array([feature.low, feature.high]))
            ranges[:, place] = min(low, 0.0), max(high, 0.0)
    return ranges


def tiled_rows(values: Tensor) -> Tensor:
    """Reshape (rows, ...) to (tiles, 32, ...). The last tile is padded with zeros."""
    padding = -len(values) % TILE
    padded = pad(values, (0, 0) * (values.dim() - 1) + (0, padding)) if padding else values
    return padded.reshape(len(padded) // TILE, TILE, *values.shape[1:])


def tiled(values: Tensor) -> Tensor:
    """Do as `tiled_rows`, but reshape (rows, m) to (tiles, m, 32)."""
    return tiled_rows(values).transpose(1, -1).contiguous()


def for_each_tile(weights: Tensor, tiles: int, dtype: torch.dtype) -> Tensor:
    """Float64 weights, repeated along a new first axis. The cast comes last, so their gradients add up in float64."""
    return weights.expand(tiles, *weights.shape).to(dtype)


def chunks(tiles: int, values_in_tile: int, device: torch.device) -> list[slice]:
    step = max(1, CHUNK_VALUES.get(device.type, CHUNK_VALUES["cpu"]) // values_in_tile)
    return [slice(start, min(tiles, start + step)) for start in range(0, tiles, step)]


def joined(nodes: Tensor) -> Tensor:
    """Nodes (tiles, m, rows, d) as one vector for each row, (tiles, rows, m d)."""
    return nodes.transpose(1, 2).flatten(2)


def pair_products(nodes: Tensor) -> Tensor:
    """sum_(i<j) x_i * x_j / m, in time linear in m. nodes: (tiles, m, rows, d). Returns (tiles, rows, d)."""
    return (nodes.sum(dim=1).square() - nodes.square().sum(dim=1)) / (2 * nodes.shape[1])


class Linear(nn.Module):
    """Maps the last axis of (..., inputs). gain: the outputs' initial deviation, for inputs of deviation 1."""

    def __init__(self, inputs: int, outputs: int, gain: float = 1.0, bias: bool = True) -> None:
        super().__init__()
        self.scale = layer_scale(inputs)
        self.weight = nn.Parameter(torch.randn(inputs, outputs).double() * gain / inputs**0.5 / self.scale)
        self.bias = nn.Parameter(torch.zeros(outputs, dtype=torch.float64)) if bias else None

    def forward(self, values: Tensor) -> Tensor:
        # A CPU trains in float64, so that the gradients do not depend on how the rows are shared out. Most GPUs would
        # take 32 to 64 times as long for that.
        exact = self.training and values.dtype == torch.float32 and values.is_cpu
        dtype = torch.float64 if exact else values.dtype
        outputs = values.to(dtype) @ self.weight.to(dtype)
        if self.scale != 1:
            outputs = outputs * self.scale
        if self.bias is not None:
            outputs = outputs + self.bias.to(dtype)
        return outputs.to(values.dtype)


def head(inputs: int, outputs: int) -> Linear:
    """A last layer. It starts small, so that the first predictions are near the prior."""
    return Linear(inputs, outputs, gain=0.3, bias=False)


def perceptron(inputs: int, outputs: int, *hidden: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for size, next_size in pairwise([inputs, *hidden]):
        layers += [Linear(size, next_size), nn.ReLU()]
    return nn.Sequential(*layers, head(hidden[-1], outputs))


def assign_weights(network: nn.Module, stored: dict[str, Tensor]) -> None:
    try:
        network.load_state_dict(stored, assign=True)
    except RuntimeError as error:
        raise Misfit(" ".join(str(error).split())) from None
