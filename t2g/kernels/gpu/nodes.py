"""From a row's codes and numbers to its nodes in Triton: the dropout of values, and the embedding of numbers.

A program of the embedding takes one node of a few tiles. It works out the ramps where it needs them, since they would
be the step's largest tensor.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from data_pipeline.dataset import schema
from t2g.kernels.gpu.trunk import TILE, block_sizes
from t2g.model import embedding as reference

RARE = tl.constexpr(schema.RARE)
RAMP_HEIGHT = tl.constexpr(reference.RAMP_HEIGHT)
SHORTEST_RAMP = tl.constexpr(reference.SHORTEST_RAMP)
RAMPS_AT_ONCE = tl.constexpr(16)
CODES_IN_A_BLOCK = 1024


@triton.jit(do_not_specialize=["first", "count"])
def drop_values(
    codes: tl.tensor,
    starts: tl.tensor,
    chances: tl.tensor,
    key: tl.tensor,
    kept: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    entries: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Do as `TorchBackend.dropped`, with the draws of `randomness.uniform` from `first` on."""
    cell = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    code = tl.load(codes + cell, mask=cell < count, other=0)
    chance = tl.load(chances + tl.load(starts + cell % entries) + code)
    bits = (first + cell.to(tl.int64)).to(tl.uint64) * 0x9E3779B97F4A7C15 + tl.load(key).to(tl.uint64)
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    draw = ((bits ^ (bits >> 31)) >> 11).to(tl.float64) * 2.0**-53
    tl.store(kept + cell, tl.where(draw < chance, RARE, code), mask=cell < count)


@triton.jit
def _lines(numbers: tl.tensor, rows: tl.tensor, LINES: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> Any:
    """This program's numbers, (LINES, 1), its cells in a tensor (tiles, m, 32, WIDTH), and their mask."""
    row = tl.program_id(0) * LINES + tl.arange(0, LINES)[:, None]
    line = ((row // TILE).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * TILE + row % TILE
    feature = tl.arange(0, PADDED)[None, :]
    number = tl.load(numbers + line, mask=row < rows, other=0.0)
    return number, line * WIDTH + feature, (row < rows) & (feature < WIDTH)


@triton.jit
def _ramps(number: tl.tensor, knots: tl.tensor, ramp: tl.tensor, intervals: tl.tensor) -> tl.tensor:
    """Some ramps of `PiecewiseLinearEmbedding`, (LINES, ramps). knots: the column's own."""
    start = tl.load(knots + ramp, mask=ramp < intervals, other=0.0)[None, :]
    length = tl.load(knots + ramp + 1, mask=ramp < intervals, other=0.0)[None, :] - start
    climbed = tl.clamp((number - start) / tl.maximum(length, SHORTEST_RAMP), 0.0, 1.0)
    return tl.where(length >= SHORTEST_RAMP, RAMP_HEIGHT * (climbed - 0.5), 0.0)


@triton.jit
def embed_forward(
    vectors: tl.tensor,
    slopes: tl.tensor,
    offsets: tl.tensor,
    heights: tl.tensor,
    nodes: tl.tensor,
    numbers: tl.tensor,
    curve_of: tl.tensor,
    knots: tl.tensor,
    rows: tl.tensor,
    intervals: tl.tensor,
    LINES: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """curve_of: each node's place among the curves, or -1. heights: the curves' weights."""
    number, cells, exists = _lines(numbers, rows, LINES, WIDTH, PADDED)
    feature = tl.arange(0, PADDED)[None, :]
    slope = tl.load(slopes + tl.program_id(1) * WIDTH + feature, mask=feature < WIDTH).to(tl.float32)
    offset = tl.load(offsets + tl.program_id(1) * WIDTH + feature, mask=feature < WIDTH).to(tl.float32)
    vector = tl.load(vectors + cells, mask=exists, other=0.0)
    total = vector.to(tl.float32) + offset + number * slope
    curve = tl.load(curve_of + tl.program_id(1))
    ramp = tl.arange(0, RAMPS_AT_ONCE)
    while (curve >= 0) & (tl.min(ramp) < intervals):
        ramps = _ramps(number, knots + curve * (intervals + 1), ramp, intervals)
        is_height = (ramp < intervals)[:, None] & (feature < WIDTH)
        height = tl.load(heights + (curve * intervals + ramp[:, None]) * WIDTH + feature, mask=is_height, other=0.0)
        total += tl.dot(ramps.to(vector.dtype), height.to(tl.float32).to(vector.dtype), input_precision="ieee")
        ramp += RAMPS_AT_ONCE
    tl.store(nodes + cells, total, mask=exists)


@triton.jit
def embed_backward(
    by_nodes: tl.tensor,
    by_lines: tl.tensor,
    by_heights: tl.tensor,
    numbers: tl.tensor,
    curve_of: tl.tensor,
    knots: tl.tensor,
    rows: tl.tensor,
    intervals: tl.tensor,
    LINES: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Write each program's own sums. by_lines: (m, programs, 2, WIDTH), by the slope and by the offset."""
    number, cells, exists = _lines(numbers, rows, LINES, WIDTH, PADDED)
    feature = tl.arange(0, PADDED)[None, :]
    gradient = tl.load(by_nodes + cells, mask=exists, other=0.0)
    own = by_lines + (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * 2 * WIDTH + feature
    tl.store(own, tl.sum(number * gradient.to(tl.float32), axis=0)[None, :], mask=feature < WIDTH)
    tl.store(own + WIDTH, tl.sum(gradient.to(tl.float32), axis=0)[None, :], mask=feature < WIDTH)
    curve = tl.load(curve_of + tl.program_id(1))
    own = by_heights + (curve * tl.num_programs(0) + tl.program_id(0)) * intervals * WIDTH + feature
    ramp = tl.arange(0, RAMPS_AT_ONCE)
    while (curve >= 0) & (tl.min(ramp) < intervals):
        ramps = _ramps(number, knots + curve * (intervals + 1), ramp, intervals)
        by_height = tl.dot(tl.trans(ramps.to(gradient.dtype)), gradient, input_precision="ieee")
        tl.store(own + ramp[:, None] * WIDTH, by_height, mask=(ramp < intervals)[:, None] & (feature < WIDTH))
        ramp += RAMPS_AT_ONCE


class NumberEmbedding:
    """`ColumnEmbedding.with_numbers` through the kernels, for piecewise-linear curves or none."""

    def __init__(self, embedding: reference.ColumnEmbedding) -> None:
        curves: Any = embedding.curves
        self.knots = curves.knots if curves else embedding.table.new_zeros(1, 2)
        heights = curves.weights if curves else embedding.slope[:1].detach()
        self.weights = (embedding.slope, embedding.offset, heights)
        self.curve_of = embedding.curved.new_full((len(embedding.slope),), -1)
        self.curve_of[embedding.curved] = torch.arange(len(embedding.curved), device=self.knots.device)

    def __call__(self, vectors: Tensor, numbers: Tensor) -> Tensor:
        return _Embedding.apply(vectors.contiguous(), *self.weights, numbers.contiguous(), self.curve_of, self.knots)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, vectors: Tensor, slope: Tensor, offset: Tensor, heights: Tensor, *fixed: Tensor) -> Any:
        tiles, count, tile, width = vectors.shape
        sizes = block_sizes(width, 0 if vectors.is_cuda else tiles)
        grid = (triton.cdiv(tiles * tile, sizes["LINES"]), count)
        shared = (*fixed, tiles * tile, heights.shape[1])
        nodes = torch.empty_like(vectors)
        embed_forward[grid](vectors, slope, offset, heights, nodes, *shared, **sizes)
        context.launch = (grid, shared, sizes, heights.shape)
        return nodes

    @staticmethod
    def backward(context: Any, by_nodes: Tensor) -> tuple[Tensor | None, ...]:
        grid, shared, sizes, (curves, intervals, width) = context.launch
        programs, count = grid
        by_lines = by_nodes.new_empty(count, programs, 2, width, dtype=torch.float32)
        by_heights = by_lines.new_empty(curves, programs, intervals, width)
        embed_backward[grid](by_nodes.contiguous(), by_lines, by_heights, *shared, **sizes)
        return by_nodes, *by_lines.sum(dim=1).split(1, dim=1), by_heights.sum(dim=1), None, None, None
