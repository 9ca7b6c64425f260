"""Tiles of 32 rows through the embeddings, all layers and the head, forward and backward, within a core's own cache.

An activation is a plane of (nodes, 32 rows, width) floats, with nodes filled up to a multiple of 4. As in plain
PyTorch, a tile's arithmetic is float32 and the sums over tiles are float64.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import njit

from data_pipeline.core.kernel_cache import cached_kernel
from data_pipeline.dataset.order import TILE
from t2g.backends.fused.vectors import (
    LANES,
    WIDE,
    add_to,
    block_dots,
    block_product,
    fma,
    load,
    prefetch,
    splat,
    store,
    total,
    where_positive,
)

BINARY, MULTICLASS, REGRESSION = range(3)
NODES, ACROSS, ROWS, DOTS = (4, 4, 8, 4) if WIDE else (4, 1, 4, 2)
_mix_nodes, _mix_numbers, _dots = block_product(NODES, ACROSS), block_product(ROWS, 1), block_dots(DOTS)
kernel: Any = cached_kernel(nogil=True, error_model="numpy")
part: Any = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)  # type: ignore[call-overload]
"""For what only kernels call."""
ZERO = np.float32(0)


class Sizes(NamedTuple):
    columns: int
    nodes: int
    width: int
    layers: int
    outputs: int
    stride: int
    """Floats from one node to the next. It is no power of two, or all nodes would fall on the same cache lines."""


class Weights(NamedTuple):
    """Flat: float32 for the weights, and float64 for their gradients."""

    slope: Any
    offset: Any
    layers: Any
    head: Any
    """(outputs, columns, width)."""
    graphs: Any
    """(graphs, nodes, nodes): the whole one, and then those that were sampled."""
    bias: Any
    """Always float64."""


class Loss(NamedTuple):
    task: int
    shift: Any
    """Added to each output."""
    class_weights: Any


def planes(sizes: Sizes) -> int:
    """For each layer X, X W and A X W; the last X; and three for gradients."""
    return 3 * sizes.layers + 4


@part
def _through_graph(s: Sizes, work: Any, out: int, graphs: Any, at: int, row: int, step: int, source: int) -> None:
    for column in range(0, TILE * s.width, ACROSS * LANES):
        for i in range(0, s.nodes, NODES):
            place = out + i * s.stride + column
            _mix_nodes(
                work, place, s.stride, graphs, at + i * row, row, step, work, source + column, s.stride, s.columns
            )


@part
def _through_weights(s: Sizes, work: Any, out: int, source: int, weights: Any, at: int) -> None:
    d = s.width
    for node in range(0, s.columns * s.stride, s.stride):
        for row in range(node, node + TILE * d, ROWS * d):
            for e in range(0, d, LANES):
                _mix_numbers(work, out + row + e, d, work, source + row, d, 1, weights, at + e, d, d)


@part
def _forward(
    s: Sizes, w: Weights, table: Any, rows: Any, numbers: Any, tile: int, graph: int, work: Any, out: Any
) -> None:
    """rows, numbers: (tiles, columns, 32). out: (32, outputs)."""
    d, plane, first = s.width, s.nodes * s.stride, tile * s.columns * TILE
    for i in range(s.columns):
        for e in range(0, d, LANES):
            slope, offset = load(w.slope, i * d + e), load(w.offset, i * d + e)
            for r in range(TILE):
                entry = first + i * TILE + r
                prefetch(table, np.intp(rows[min(entry + 2 * TILE, len(rows) - 1)]) * d + e)
                node = fma(splat(numbers[entry]), slope, load(table, np.intp(rows[entry]) * d + e) + offset)
                store(work, i * s.stride + r * d + e, node)
    for layer in range(s.layers):
        x = 3 * layer * plane
        _through_weights(s, work, x + plane, x, w.layers, layer * d * d)
        _through_graph(s, work, x + 2 * plane, w.graphs, graph * s.nodes * s.nodes, s.nodes, 1, x + plane)
        for at in range(0, s.columns * s.stride, LANES):
            mixed = load(work, x + 2 * plane + at)
            store(work, x + 3 * plane + at, load(work, at) + where_positive(mixed, mixed))
    last = 3 * s.layers * plane
    for o in range(s.outputs):
        for r in range(0, TILE, 2):
            one = two = splat(ZERO)
            for e in range(0, d, LANES):
                for i in range(s.columns):
                    head, at = load(w.head, (o * s.columns + i) * d + e), last + i * s.stride + r * d + e
                    one, two = fma(load(work, at), head, one), fma(load(work, at + d), head, two)
            out[r * s.outputs + o], out[(r + 1) * s.outputs + o] = total(one) + w.bias[o], total(two) + w.bias[o]


@part
def _row_loss(loss: Loss, out: Any, at: int, label: float, weight: float) -> float:
    """The row's loss. Its outputs are replaced by their gradients, times `weight`."""
    if loss.task == REGRESSION:
        error = out[at] - label
        out[at] = 2 * error * weight
        return error * error
    own = loss.class_weights[int(label)]
    if loss.task == BINARY:
        logit = out[at] + loss.shift[0]
        small = np.exp(-abs(logit))
        out[at] = ((1 if logit > 0 else small) / (1 + small) - label) * own * weight
        return (max(logit, 0) - logit * label + np.log1p(small)) * own
    most, mass = -np.inf, 0.0
    for o in range(len(loss.shift)):
        out[at + o] += loss.shift[o]
        most = max(most, out[at + o])
    for o in range(len(loss.shift)):
        mass += np.exp(out[at + o] - most)
    value = most + np.log(mass) - out[at + int(label)]
    for o in range(len(loss.shift)):
        out[at + o] = (np.exp(out[at + o] - most) / mass - (o == label)) * own * weight
    return value * own


@part
def _backward(s: Sizes, w: Weights, back: Any, graph: int, work: Any, out: Any, sums: Weights) -> None:
    """Leaves the gradient of X_0 in the last plane. back: each layer's W, transposed."""
    d, plane, used = s.width, s.nodes * s.stride, s.columns * s.stride
    last = 3 * s.layers * plane
    spare, gradient, whole = last + plane, last + 2 * plane, last + 3 * plane
    for o in range(s.outputs):
        for i in range(s.columns):
            for e in range(0, d, LANES):
                head, summed = load(w.head, (o * s.columns + i) * d + e), splat(ZERO)
                for r in range(TILE):
                    at, own = i * s.stride + r * d + e, splat(np.float32(out[r * s.outputs + o]))
                    summed = fma(own, load(work, last + at), summed)
                    store(work, whole + at, fma(own, head, load(work, whole + at) if o else splat(ZERO)))
                add_to(sums.head, (o * s.columns + i) * d + e, summed)
    source = whole
    for layer in range(s.layers - 1, -1, -1):
        x = 3 * layer * plane
        messages, mixed = x + plane, x + 2 * plane
        for at in range(0, used, LANES):
            store(work, mixed + at, where_positive(load(work, mixed + at), load(work, source + at)))
        for i in range(0, 0 if graph else s.nodes, DOTS):
            for j in range(0, s.nodes, DOTS):
                left, right = mixed + i * s.stride, messages + j * s.stride
                _dots(sums.graphs, i * s.nodes + j, s.nodes, work, left, work, right, s.stride, TILE * d // LANES)
        _through_graph(s, work, spare, w.graphs, graph * s.nodes * s.nodes, 1, s.nodes, mixed)
        for c in range(0, d, ROWS):
            for e in range(0, d, LANES):
                # The gap after each node is a row of zeros, so all nodes' rows are one run. Sums go to a used plane.
                _mix_numbers(work, messages, LANES, work, x + c, 1, d, work, spare + e, d, used // d)
                for k in range(ROWS):
                    add_to(sums.layers, (layer * d + c + k) * d + e, load(work, messages + k * LANES))
        _through_weights(s, work, gradient, spare, back, layer * d * d)
        for at in range(0, used, LANES):
            store(work, whole + at, load(work, whole + at) + load(work, gradient + at))
        source = gradient


@kernel
def predict_tiles(s: Sizes, w: Weights, table: Any, rows: Any, numbers: Any, work: Any, out: Any) -> None:
    for tile in range(len(rows) // (s.columns * TILE)):
        _forward(s, w, table, rows, numbers, tile, 0, work, out[tile * TILE * s.outputs :])


@kernel
def train_tiles(
    s: Sizes, w: Weights, back: Any, table: Any, loss: Loss, batch: Any, work: Any, sums: Weights, touched: Any
) -> None:
    """Adds to `sums`, and fills in each tile's loss and the table's gradients. See `rows.group` for `touched`.

    batch: rows and numbers (tiles, columns, 32); labels and weights (tiles, 32); each tile's graph, share and loss.
    """
    rows, numbers, labels, weights, graphs, shares, losses = batch
    slots, singles, repeated = touched
    d, out, whole = (
        s.width,
        work[len(work) - 2 * TILE * s.outputs :].view(np.float64),
        (3 * s.layers + 3) * s.nodes * s.stride,
    )
    for tile in range(len(graphs)):
        _forward(s, w, table, rows, numbers, tile, graphs[tile], work, out)
        losses[tile] = 0
        for r in range(TILE):
            weight = weights[tile * TILE + r]
            losses[tile] += weight * _row_loss(loss, out, r * s.outputs, labels[tile * TILE + r], weight * shares[tile])
            for o in range(s.outputs):
                sums.bias[o] += out[r * s.outputs + o]
        _backward(s, w, back, graphs[tile], work, out, sums)
        for i in range(s.columns):
            for e in range(0, d, LANES):
                slope = offset = splat(ZERO)
                for r in range(TILE):
                    entry, gradient = (tile * s.columns + i) * TILE + r, load(work, whole + i * s.stride + r * d + e)
                    slope, offset = fma(splat(numbers[entry]), gradient, slope), offset + gradient
                    if slots[entry] >= 0:
                        add_to(repeated, np.intp(slots[entry]) * d + e, gradient)
                    else:
                        store(singles, np.intp(~slots[entry]) * d + e, gradient)
                add_to(sums.slope, i * d + e, slope)
                add_to(sums.offset, i * d + e, offset)
