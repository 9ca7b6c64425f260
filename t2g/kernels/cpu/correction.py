"""A `Correction` in the kernels: two hidden layers on the concatenated nodes, forward and backward.

A strip is then a whole tile. Four arrays of (32, units) follow the planes in `work`: both layers' activations, and then
their gradients.
"""

from typing import Any

import numpy as np

from data_pipeline.dataset.order import TILE
from t2g.kernels.cpu.buffers import ZERO, Constants, Sizes, Weights, planes, subroutine, width
from t2g.kernels.cpu.vectors import (
    LANES,
    WIDE_BLOCK,
    Code,
    add_to,
    fma,
    load,
    product,
    splat,
    store,
    total,
    where_positive,
)

BLOCK_VECTORS = min(2, WIDE_BLOCK)
BLOCK_COLUMNS = BLOCK_VECTORS * LANES
"""The units are padded to a multiple of this."""
CACHED_INPUTS = 192
"""A wide table's inputs are taken so many at a time, whose weights stay in the cache for all rows."""
_set = product(Code.store, BLOCK_VECTORS)
_add = product(Code.add, BLOCK_VECTORS)
_add_exactly = product(Code.add_to, BLOCK_VECTORS)


def correction_floats(s: Sizes) -> int:
    return 4 * TILE * s.units


@subroutine
def _multiply(work: Any, out: Any, source: Any, weights: Any) -> None:
    """Multiply (32, inputs) by (inputs, outputs). out, source: each a start, a row step and a number of columns."""
    out_at, out_row, outputs = out
    at, row, inputs = source
    for first in range(0, inputs, CACHED_INPUTS):
        depth = min(CACHED_INPUTS, inputs - first)
        for column in range(0, outputs, BLOCK_COLUMNS):
            own = first * outputs + column
            result = out_at + column
            if first:
                _add(work, result, out_row, work, at + first, row, 1, weights, own, outputs, LANES, TILE, depth)
            else:
                _set(work, result, out_row, work, at, row, 1, weights, own, outputs, LANES, TILE, depth)


@subroutine
def _add_weight_gradient(s: Sizes, work: Any, source: Any, gradient: int, sums: Any) -> None:
    """Add up a layer's weight gradient. source: its inputs, as for `_multiply`. gradient: where its outputs' lies."""
    at, row, inputs = source
    for first in range(0, inputs, CACHED_INPUTS):
        height = min(CACHED_INPUTS, inputs - first)
        for column in range(0, s.units, BLOCK_COLUMNS):
            of_sums = first * s.units + column
            _add_exactly(
                sums, of_sums, s.units, work, at + first, 1, row, work, gradient + column, s.units, LANES, height, TILE
            )


@subroutine
def _activate(s: Sizes, w: Weights, masks: Any, layer: int, work: Any, values: int) -> None:
    """The bias, the ReLU and, if there are masks, dropout."""
    for r in range(TILE):
        for e in range(0, s.units, LANES):
            at = r * s.units + e
            vector = load(work, values + at) + load(w.unit_biases, layer * s.units + e)
            vector = where_positive(vector, vector)
            if len(masks):
                vector = fma(vector, load(masks, layer * TILE * s.units + at), splat(ZERO))
            store(work, values + at, vector)


@subroutine
def _activate_backward(s: Sizes, masks: Any, layer: int, work: Any, values: int, gradient: int, sums: Weights) -> None:
    for e in range(0, s.units, LANES):
        bias = splat(ZERO)
        for r in range(TILE):
            at = r * s.units + e
            kept = fma(load(work, gradient + at), load(masks, layer * TILE * s.units + at), splat(ZERO))
            vector = where_positive(load(work, values + at), kept)
            store(work, gradient + at, vector)
            bias = bias + vector
        add_to(sums.unit_biases, layer * s.units + e, bias)


@subroutine
def add_correction(s: Sizes, w: Weights, masks: Any, work: Any, out: Any) -> None:
    """Add the hidden layers' outputs to `out`, (32, outputs)."""
    p = planes(s)
    joined = (p.nodes + s.layers * p.size, s.stride, s.nodes * width(s))
    first = p.end
    second = first + TILE * s.units
    _multiply(work, (first, s.units, s.units), joined, w.first_units)
    _activate(s, w, masks, 0, work, first)
    _multiply(work, (second, s.units, s.units), (first, s.units, s.units), w.second_units)
    _activate(s, w, masks, 1, work, second)

    for r in range(TILE):
        for o in range(s.outputs):
            summed = splat(ZERO)
            for e in range(0, s.units, LANES):
                summed = fma(load(work, second + r * s.units + e), load(w.unit_head, o * s.units + e), summed)
            out[r * s.outputs + o] += total(summed)


@subroutine
def correction_backward(s: Sizes, w: Weights, constants: Constants, work: Any, out: Any, sums: Weights) -> None:
    """Backpropagate the outputs' gradients in `out` through the hidden layers, to their part in that of the last X."""
    p = planes(s)
    joined = (p.nodes + s.layers * p.size, s.stride, s.nodes * width(s))
    joined_gradient = (p.node_gradient, s.stride, s.nodes * width(s))
    first = p.end
    second = first + TILE * s.units
    first_gradient = second + TILE * s.units
    second_gradient = first_gradient + TILE * s.units

    for o in range(s.outputs):
        for e in range(0, s.units, LANES):
            head = load(w.unit_head, o * s.units + e)
            head_gradient = splat(ZERO)
            for r in range(TILE):
                at = r * s.units + e
                output_gradient = splat(np.float32(out[r * s.outputs + o]))
                head_gradient = fma(output_gradient, load(work, second + at), head_gradient)
                so_far = load(work, second_gradient + at) if o else splat(ZERO)
                store(work, second_gradient + at, fma(output_gradient, head, so_far))
            add_to(sums.unit_head, o * s.units + e, head_gradient)

    _activate_backward(s, constants.masks, 1, work, second, second_gradient, sums)
    _add_weight_gradient(s, work, (first, s.units, s.units), second_gradient, sums.second_units)
    _multiply(
        work, (first_gradient, s.units, s.units), (second_gradient, s.units, s.units), constants.transposed_second
    )
    _activate_backward(s, constants.masks, 0, work, first, first_gradient, sums)
    _add_weight_gradient(s, work, joined, first_gradient, sums.first_units)
    _multiply(work, joined_gradient, (first_gradient, s.units, s.units), constants.transposed_first)
