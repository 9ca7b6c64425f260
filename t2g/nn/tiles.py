"""Rows in tiles of 32, the unit of all arithmetic.

Every product is taken tile by tile in one fixed shape, and sums over tiles are taken in float64. A step's result then
does not depend on which worker had which tile.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from data_pipeline.dataset.order import TILE

CHUNK_VALUES = {"cpu": 1 << 19, "cuda": 1 << 27}
"""Values in one activation of the tiles that are computed together: on a CPU, few enough to stay in its cache."""


def tiled(values: Tensor) -> Tensor:
    """(rows,) as (tiles, 32), or (rows, m) as (tiles, m, 32). The last tile is padded with zeros."""
    padding = -len(values) % TILE
    padded = pad(values, (0, 0) * (values.dim() - 1) + (0, padding)) if padding else values
    return padded.reshape(len(padded) // TILE, TILE, *values.shape[1:]).transpose(1, -1).contiguous()


def for_each_tile(weights: Tensor, tiles: int, dtype: torch.dtype) -> Tensor:
    """Float64 weights, repeated along a new first axis. The cast comes last, so their gradients add up in float64."""
    return weights.expand(tiles, *weights.shape).to(dtype)


def chunks(tiles: int, values_in_tile: int, device: torch.device) -> list[slice]:
    step = max(1, CHUNK_VALUES.get(device.type, CHUNK_VALUES["cpu"]) // values_in_tile)
    return [slice(start, min(tiles, start + step)) for start in range(0, tiles, step)]
