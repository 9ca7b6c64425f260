"""A `Correction` in the kernels: two hidden layers on the concatenated nodes, forward and backward.

Its arrays follow the planes in `work`. Each has 32 rows: the concatenated nodes and their gradient, then both layers'
activations, and then their gradients. A spare block comes last.
"""

from typing import Any

import numpy as np

from data_pipeline.dataset.order import TILE
from t2g.backends.fused.layout import NODE_BLOCK, VECTOR_BLOCK, ZERO, Constants, Sizes, Weights, subroutine
from t2g.backends.fused.vectors import LANES, add_to, block_product, fma, load, splat, store, total, where_positive

BLOCK_COLUMNS = VECTOR_BLOCK * LANES
UNIT_BLOCK = 64
"""The units are padded to a multiple of this."""
_block = block_product(NODE_BLOCK, VECTOR_BLOCK)


def correction_floats(s: Sizes) -> int:
    return 2 * TILE * s.nodes * s.width + 4 * TILE * s.units + NODE_BLOCK * BLOCK_COLUMNS if s.units else 0


@subroutine
def _places(s: Sizes) -> tuple[int, int, int]:
    """Where the concatenated nodes, the first layer's activations, and the spare block start."""
    joined = (3 * s.layers + 4) * s.nodes * s.stride
    activations = joined + 2 * TILE * s.nodes * s.width
    return joined, activations, activations + 4 * TILE * s.units


@subroutine
def _multiply(work: Any, out: int, source: int, inputs: int, weights: Any, outputs: int) -> None:
    """(32, inputs) times (inputs, outputs)."""
    for column in range(0, outputs, BLOCK_COLUMNS):
        for r in range(0, TILE, NODE_BLOCK):
            place = out + r * outputs + column
            _block(work, place, outputs, work, source + r * inputs, inputs, 1, weights, column, outputs, inputs)


@subroutine
def _add_weight_gradient(s: Sizes, work: Any, source: int, inputs: int, gradient: int, sums: Any) -> None:
    """source: holds a layer's inputs, (32, inputs). gradient: holds that of its outputs."""
    spare = _places(s)[2]
    for i in range(0, inputs, NODE_BLOCK):
        for column in range(0, s.units, BLOCK_COLUMNS):
            _block(work, spare, BLOCK_COLUMNS, work, source + i, 1, inputs, work, gradient + column, s.units, TILE)
            for k in range(NODE_BLOCK):
                for e in range(0, BLOCK_COLUMNS, LANES):
                    add_to(sums, (i + k) * s.units + column + e, load(work, spare + k * BLOCK_COLUMNS + e))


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
    """To out, (32, outputs)."""
    d = s.width
    inputs = s.nodes * d
    last = 3 * s.layers * s.nodes * s.stride
    joined, first, _ = _places(s)
    second = first + TILE * s.units
    for i in range(s.columns):
        for r in range(TILE):
            for e in range(0, d, LANES):
                store(work, joined + r * inputs + i * d + e, load(work, last + i * s.stride + r * d + e))

    _multiply(work, first, joined, inputs, w.first_units, s.units)
    _activate(s, w, masks, 0, work, first)
    _multiply(work, second, first, s.units, w.second_units, s.units)
    _activate(s, w, masks, 1, work, second)

    for r in range(TILE):
        for o in range(s.outputs):
            summed = splat(ZERO)
            for e in range(0, s.units, LANES):
                summed = fma(load(work, second + r * s.units + e), load(w.unit_head, o * s.units + e), summed)
            out[r * s.outputs + o] += total(summed)


@subroutine
def correction_backward(s: Sizes, w: Weights, constants: Constants, work: Any, out: Any, sums: Weights) -> None:
    """From the outputs' gradients in `out` to the last X's, which are added to the last plane."""
    d = s.width
    inputs = s.nodes * d
    joined, first, _ = _places(s)
    joined_gradient = joined + TILE * inputs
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
    _add_weight_gradient(s, work, first, s.units, second_gradient, sums.second_units)
    _multiply(work, first_gradient, second_gradient, s.units, constants.transposed_second, s.units)
    _activate_backward(s, constants.masks, 0, work, first, first_gradient, sums)
    _add_weight_gradient(s, work, joined, inputs, first_gradient, sums.first_units)
    _multiply(work, joined_gradient, first_gradient, s.units, constants.transposed_first, inputs)

    result = (3 * s.layers + 3) * s.nodes * s.stride
    for i in range(s.columns):
        for r in range(TILE):
            for e in range(0, d, LANES):
                at = result + i * s.stride + r * d + e
                store(work, at, load(work, at) + load(work, joined_gradient + r * inputs + i * d + e))
