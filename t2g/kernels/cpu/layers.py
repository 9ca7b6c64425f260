"""The layers in the kernels, forward and backward, for the rows of one strip: equation 2, and a `Correction`.

Under a `Correction` a strip is a whole tile. Four arrays of (32, units) then follow the planes in `work`: both hidden
layers' activations, and then their gradients.
"""

from typing import Any

import numpy as np

from data_pipeline.dataset.order import TILE
from t2g.kernels.cpu.buffers import ZERO, Constants, Sizes, Weights, planes, subroutine, width
from t2g.kernels.cpu.vectors import (
    DOT_COLUMNS,
    DOT_ROWS,
    LANES,
    WIDE_BLOCK,
    Code,
    add_dots,
    add_to,
    fma,
    load,
    product,
    read,
    splat,
    store,
    total,
    where_positive,
)
from t2g.numerics import ONE

CACHED_NODES = 48
"""The graph's gradient is taken for so many of its columns at a time, whose messages stay in the cache."""
BLOCK_VECTORS = min(2, WIDE_BLOCK)
BLOCK_COLUMNS = BLOCK_VECTORS * LANES
"""The hidden units are padded to a multiple of this."""
CACHED_INPUTS = 192
"""A wide table's inputs are taken so many at a time, whose weights stay in the cache for all rows."""


def _finish_layer(code: Code, mixed: Any, vector: Any, to_first: Any, to_outputs: Any) -> None:
    """Keep A X W, and write X_0 + relu(A X W). The last arguments are distances from its plane to the others."""
    code.store(mixed, vector)
    first = code.load(code.place(mixed, to_first))
    code.store(code.place(mixed, to_outputs), code.builder.fadd(first, code.where_positive(vector, vector)))


def _finish_gradient(code: Code, total: Any, vector: Any, to_mixed: Any) -> None:
    """The gradient of a layer's output goes to X_0, and through the ReLU to its A X W."""
    code.add(total, vector)
    mixed = code.place(total, to_mixed)
    code.store(mixed, code.where_positive(code.load(mixed), vector))


_set = product(Code.store)
_add = product(Code.add)
_pass_back = product(_finish_gradient)
_mix = product(_finish_layer, WIDE_BLOCK)
_mix_back = product(Code.store, WIDE_BLOCK)
_set_units = product(Code.store, BLOCK_VECTORS)
_add_units = product(Code.add, BLOCK_VECTORS)
_add_exactly = product(Code.add_to, BLOCK_VECTORS)


@subroutine
def _keep(work: Any, at: int, vector: Any, to_first: int, to_outputs: int) -> None:
    """Store a vector. Unless the distances are 0, finish the layer with it, as `_finish_layer` does."""
    store(work, at, vector)
    if to_outputs:
        store(work, at + to_outputs, load(work, at + to_first) + where_positive(vector, vector))


@subroutine
def _mix_sparse(s: Sizes, graph: Any, work: Any, out: int, source: int, to_first: int, to_outputs: int) -> None:
    """Multiply a plane by a settled graph, or by its transpose, which has the same edges. Four rows share each edge."""
    d = width(s)
    for row in range(0, s.rows * s.stride, 4 * s.stride):
        for e in range(row, row + d, LANES):
            for i in range(s.columns):
                first = second = third = fourth = splat(ZERO)
                for edge in range(read(s.edge_starts, i), read(s.edge_starts, i + 1)):
                    j = read(s.neighbours, edge)
                    weight = splat(read(graph, i * s.nodes + j))
                    at = source + j * d + e
                    first = fma(weight, load(work, at), first)
                    second = fma(weight, load(work, at + s.stride), second)
                    third = fma(weight, load(work, at + 2 * s.stride), third)
                    fourth = fma(weight, load(work, at + 3 * s.stride), fourth)
                at = out + i * d + e
                _keep(work, at, first, to_first, to_outputs)
                _keep(work, at + s.stride, second, to_first, to_outputs)
                _keep(work, at + 2 * s.stride, third, to_first, to_outputs)
                _keep(work, at + 3 * s.stride, fourth, to_first, to_outputs)


@subroutine
def convolve(s: Sizes, w: Weights, graph: int, work: Any) -> None:
    """Run all layers, from X_0 to the last X."""
    p = planes(s)
    m = s.columns
    d = width(s)
    adjacency = graph * s.nodes * s.nodes
    for layer in range(s.layers):
        inputs = p.nodes + layer * p.size
        messages = p.messages + layer * p.size
        mixed = p.mixed + layer * p.size
        to_first = p.nodes - mixed
        to_outputs = inputs + p.size - mixed
        for row in range(0, p.size, s.stride):
            for e in range(0, d, LANES):
                _set(work, messages + row + e, d, work, inputs + row, d, 1, w.layers, layer * d * d + e, d, 0, m, d)
        if len(s.neighbours):
            _mix_sparse(s, w.graphs[adjacency:], work, mixed, messages, to_first, to_outputs)
            continue
        for row in range(0, p.size, WIDE_BLOCK * s.stride):
            for at in range(row, row + d, LANES):
                out = mixed + at
                source = messages + at
                _mix(
                    work, out, d, w.graphs, adjacency, s.nodes, 1, work, source, d, s.stride, m, m, to_first, to_outputs
                )


@subroutine
def convolve_backward(s: Sizes, constants: Constants, graph: int, work: Any, tile_sums: Weights) -> None:
    """Backpropagate from the last X and the last A X W to X_0, which every layer adds to its output."""
    p = planes(s)
    m = s.columns
    d = width(s)
    adjacency = graph * s.nodes * s.nodes
    graphs = constants.transposed_graphs
    layers = constants.transposed_layers
    for layer in range(s.layers - 1, -1, -1):
        inputs = p.nodes + layer * p.size
        mixed = p.mixed + layer * p.size
        to_mixed = mixed - p.size - p.node_gradient
        if len(s.neighbours):
            _mix_sparse(s, graphs[adjacency:], work, p.message_gradient, mixed, np.intp(0), np.intp(0))
        for row in range(0, 0 if len(s.neighbours) else p.size, WIDE_BLOCK * s.stride):
            for at in range(row, row + d, LANES):
                _mix_back(
                    work, p.message_gradient + at, d, graphs, adjacency, s.nodes, 1, work, mixed + at, d, s.stride, m, m
                )
        for row in range(0, p.size, s.stride):
            gradient = p.message_gradient + row
            for e in range(0, d, LANES):
                weights = layer * d * d + e
                out = p.node_gradient + row + e
                _add(tile_sums.layers, weights, d, work, inputs + row, 1, d, work, gradient + e, d, 0, d, m)
                if layer:
                    _pass_back(work, out, d, work, gradient, d, 1, layers, weights, d, 0, m, d, to_mixed)
                else:
                    _add(work, out, d, work, gradient, d, 1, layers, weights, d, 0, m, d)


@subroutine
def _add_edge_gradients(s: Sizes, work: Any, sums: Any, weight: float) -> None:
    p = planes(s)
    d = width(s)
    for i in range(s.columns):
        for j in s.neighbours[s.edge_starts[i] : s.edge_starts[i + 1]]:
            products = splat(ZERO)
            for row in range(0, s.layers * p.size, s.stride):
                for e in range(row, row + d, LANES):
                    products = fma(load(work, p.mixed + i * d + e), load(work, p.messages + j * d + e), products)
            sums[i * s.nodes + j] += np.trunc(weight * total(products) * ONE) / ONE


@subroutine
def add_graph_gradient(s: Sizes, work: Any, of_tile: Any, sums: Any, weight: float) -> None:
    """Add to A's gradient, after `convolve_backward`. A settled graph's goes straight into the float64 sums.

    of_tile: takes a dense graph's, (nodes, nodes) with room for a block of rows more.
    """
    if len(s.neighbours):
        _add_edge_gradients(s, work, sums, weight)
        return
    p = planes(s)
    d = width(s)
    for first in range(0, s.columns, CACHED_NODES):
        for i in range(0, s.columns, DOT_ROWS):
            for j in range(first, min(s.columns, first + CACHED_NODES), DOT_COLUMNS):
                left = p.mixed + i * d
                right = p.messages + j * d
                add_dots(of_tile, i * s.nodes + j, s.nodes, work, left, right, d, s.stride, s.layers * s.rows)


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
                _add_units(work, result, out_row, work, at + first, row, 1, weights, own, outputs, LANES, TILE, depth)
            else:
                _set_units(work, result, out_row, work, at, row, 1, weights, own, outputs, LANES, TILE, depth)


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
