"""Tiles of 32 rows through the embeddings, all layers and the head, forward and backward, within a core's own cache.

All activations lie in one flat array, `work`, as planes of (nodes, 32 rows, width) floats. Each layer has three planes:
X, X W and A X W. After them come the last X and three planes for gradients. An integer such as `source` or `at` is a
place in a flat array, and `e` is a place within a node's vector.

A tile's arithmetic is float32. The sums over tiles are exact, in float64 on the grid of `fixed_point`, so that they
do not depend on which thread or worker had which tile.
"""

from typing import Any, NamedTuple

import numpy as np

from data_pipeline.dataset.order import TILE
from t2g.backends.fused.correction import add_correction, correction_backward, correction_floats
from t2g.backends.fused.curves import add_curves, curves_backward
from t2g.backends.fused.layout import NODE_BLOCK, VECTOR_BLOCK, ZERO, Constants, Sizes, Weights, kernel, subroutine
from t2g.backends.fused.vectors import (
    HAS_AVX512,
    LANES,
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
from t2g.numerics.fixed_point import ONE
from t2g.tasks import SMALLEST_LABEL

BINARY, MULTICLASS, REGRESSION = range(3)

# The blocks of the products are as large as the registers allow.
ROW_BLOCK = 8 if HAS_AVX512 else 4
DOT_BLOCK = 4 if HAS_AVX512 else 2
_mix_nodes = block_product(NODE_BLOCK, VECTOR_BLOCK)
_mix_numbers = block_product(ROW_BLOCK, 1)
_dots = block_dots(DOT_BLOCK)


class Loss(NamedTuple):
    """A `TrainingLoss`."""

    task: int
    shift: Any
    """Added to each output."""
    class_weights: Any
    power: float
    """Tweedie's, or 0."""


def activation_floats(s: Sizes) -> int:
    """The length of `work`: the planes, the hidden layers' arrays, and then a tile's float64 outputs."""
    return (3 * s.layers + 4) * s.nodes * s.stride + correction_floats(s) + 2 * TILE * s.outputs


@subroutine
def _through_graph(s: Sizes, work: Any, out: int, graphs: Any, at: int, row: int, step: int, source: int) -> None:
    """A X. row, step: the distances between A's rows and between its columns, which are swapped to transpose it."""
    for column in range(0, TILE * s.width, VECTOR_BLOCK * LANES):
        for i in range(0, s.nodes, NODE_BLOCK):
            place = out + i * s.stride + column
            first = at + i * row
            _mix_nodes(work, place, s.stride, graphs, first, row, step, work, source + column, s.stride, s.columns)


@subroutine
def _through_weights(s: Sizes, work: Any, out: int, source: int, weights: Any, at: int) -> None:
    """X W."""
    d = s.width
    for node in range(0, s.columns * s.stride, s.stride):
        for row in range(node, node + TILE * d, ROW_BLOCK * d):
            for e in range(0, d, LANES):
                _mix_numbers(work, out + row + e, d, work, source + row, d, 1, weights, at + e, d, d)


@subroutine
def _embed(s: Sizes, w: Weights, table: Any, rows: Any, numbers: Any, tile: int, work: Any) -> None:
    """X_0, into the first plane. rows, numbers: (tiles, entries, 32)."""
    d = s.width
    first_entry = tile * len(s.node_of) * TILE
    for i in range(s.columns):
        for e in range(0, d, LANES):
            slope = load(w.slope, i * d + e)
            offset = load(w.offset, i * d + e)
            for r in range(TILE):
                entry = first_entry + i * TILE + r
                ahead = min(entry + 2 * TILE, len(rows) - 1)
                prefetch(table, np.intp(rows[ahead]) * d + e)
                vector = load(table, np.intp(rows[entry]) * d + e)
                store(work, i * s.stride + r * d + e, fma(splat(numbers[entry]), slope, vector + offset))

    # The values of lists, whose numbers are their weights.
    for i in range(s.columns, len(s.node_of)):
        for r in range(TILE):
            entry = first_entry + i * TILE + r
            for e in range(0, d, LANES):
                at = s.node_of[i] * s.stride + r * d + e
                vector = load(table, np.intp(rows[entry]) * d + e)
                store(work, at, fma(splat(numbers[entry]), vector, load(work, at)))
    add_curves(s, w, numbers, tile, work)


@subroutine
def _convolve(s: Sizes, w: Weights, graph: int, work: Any) -> None:
    """Equation 2, for every layer."""
    plane = s.nodes * s.stride
    for layer in range(s.layers):
        inputs = 3 * layer * plane
        messages = inputs + plane
        mixed = inputs + 2 * plane
        outputs = inputs + 3 * plane
        _through_weights(s, work, messages, inputs, w.layers, layer * s.width * s.width)
        _through_graph(s, work, mixed, w.graphs, graph * s.nodes * s.nodes, s.nodes, 1, messages)
        for at in range(0, s.columns * s.stride, LANES):
            vector = load(work, mixed + at)
            store(work, outputs + at, load(work, at) + where_positive(vector, vector))


@subroutine
def _head(s: Sizes, w: Weights, work: Any, out: Any) -> None:
    """out: (32, outputs). Two rows at a time share each load of the head."""
    d = s.width
    last = 3 * s.layers * s.nodes * s.stride
    for o in range(s.outputs):
        for r in range(0, TILE, 2):
            first_sum = splat(ZERO)
            second_sum = splat(ZERO)
            for e in range(0, d, LANES):
                for i in range(s.columns):
                    head = load(w.head, (o * s.columns + i) * d + e)
                    at = last + i * s.stride + r * d + e
                    first_sum = fma(load(work, at), head, first_sum)
                    second_sum = fma(load(work, at + d), head, second_sum)
            out[r * s.outputs + o] = total(first_sum) + w.bias[o]
            out[(r + 1) * s.outputs + o] = total(second_sum) + w.bias[o]


@subroutine
def _on_grid(value: float) -> float:
    return np.trunc(value * ONE) / ONE


@subroutine
def _power_integral(exponent: float, log_start: float, log_end: float) -> float:
    """As in `tasks.tweedie_deviance`."""
    if exponent == 0:
        return log_end - log_start
    return (np.exp(exponent * log_end) - np.exp(exponent * log_start)) / exponent


@subroutine
def _row_loss(loss: Loss, out: Any, at: int, label: float, weight: float) -> float:
    """The row's loss, by equation 3. Its outputs are replaced by their gradients, times `weight`."""
    if loss.power:
        log_mean = out[at]
        log_label = np.log(max(label, SMALLEST_LABEL))
        out[at] = 2 * (np.exp((2 - loss.power) * log_mean) - label * np.exp((1 - loss.power) * log_mean)) * weight
        first = _power_integral(1 - loss.power, log_mean, log_label)
        return 2 * (label * first - _power_integral(2 - loss.power, log_mean, log_label))
    if loss.task == REGRESSION:
        error = out[at] - label
        out[at] = 2 * error * weight
        return error * error

    class_weight = loss.class_weights[int(label)]
    if loss.task == BINARY:
        logit = out[at] + loss.shift[0]
        small = np.exp(-abs(logit))
        probability = (1 if logit > 0 else small) / (1 + small)
        out[at] = (probability - label) * class_weight * weight
        return (max(logit, 0) - logit * label + np.log1p(small)) * class_weight

    largest = -np.inf
    for o in range(len(loss.shift)):
        out[at + o] += loss.shift[o]
        largest = max(largest, out[at + o])
    normaliser = 0.0
    for o in range(len(loss.shift)):
        normaliser += np.exp(out[at + o] - largest)
    value = largest + np.log(normaliser) - out[at + int(label)]
    for o in range(len(loss.shift)):
        probability = np.exp(out[at + o] - largest) / normaliser
        out[at + o] = (probability - (o == label)) * class_weight * weight
    return value * class_weight


@subroutine
def _head_backward(s: Sizes, w: Weights, work: Any, out: Any, sums: Weights) -> None:
    """From the outputs' gradients in `out` to the last X's, which go into the last plane."""
    d = s.width
    plane = s.nodes * s.stride
    last = 3 * s.layers * plane
    result = last + 3 * plane
    for o in range(s.outputs):
        for i in range(s.columns):
            for e in range(0, d, LANES):
                head = load(w.head, (o * s.columns + i) * d + e)
                head_gradient = splat(ZERO)
                for r in range(TILE):
                    at = i * s.stride + r * d + e
                    output_gradient = splat(np.float32(out[r * s.outputs + o]))
                    head_gradient = fma(output_gradient, load(work, last + at), head_gradient)
                    so_far = load(work, result + at) if o else splat(ZERO)
                    store(work, result + at, fma(output_gradient, head, so_far))
                add_to(sums.head, (o * s.columns + i) * d + e, head_gradient)


@subroutine
def _add_graph_gradient(s: Sizes, work: Any, mixed: int, messages: int, sums: Weights) -> None:
    """mixed: holds the gradient of A X W. messages: holds X W."""
    vectors = TILE * s.width // LANES
    for i in range(0, s.nodes, DOT_BLOCK):
        for j in range(0, s.nodes, DOT_BLOCK):
            left = mixed + i * s.stride
            right = messages + j * s.stride
            _dots(sums.graphs, i * s.nodes + j, s.nodes, work, left, work, right, s.stride, vectors)


@subroutine
def _add_layer_gradient(s: Sizes, work: Any, layer: int, inputs: int, gradient: int, spare: int, sums: Weights) -> None:
    """inputs: holds X. gradient: holds that of X W. spare: a plane that is no longer needed."""
    d = s.width
    # The gap after each node is a row of zeros, so the rows of all nodes are one run.
    all_rows = s.columns * s.stride // d
    for c in range(0, d, ROW_BLOCK):
        for e in range(0, d, LANES):
            _mix_numbers(work, spare, LANES, work, inputs + c, 1, d, work, gradient + e, d, all_rows)
            for k in range(ROW_BLOCK):
                add_to(sums.layers, (layer * d + c + k) * d + e, load(work, spare + k * LANES))


@subroutine
def _convolve_backward(s: Sizes, w: Weights, transposed_layers: Any, graph: int, work: Any, sums: Weights) -> None:
    """Every layer adds X_0 to its output, so the last plane gathers all their gradients, and ends with that of X_0."""
    plane = s.nodes * s.stride
    used = s.columns * s.stride
    message_gradient = (3 * s.layers + 1) * plane
    input_gradient = message_gradient + plane
    result = input_gradient + plane
    output_gradient = result
    for layer in range(s.layers - 1, -1, -1):
        inputs = 3 * layer * plane
        messages = inputs + plane
        mixed = inputs + 2 * plane
        for at in range(0, used, LANES):
            store(work, mixed + at, where_positive(load(work, mixed + at), load(work, output_gradient + at)))
        if graph == 0:
            _add_graph_gradient(s, work, mixed, messages, sums)
        _through_graph(s, work, message_gradient, w.graphs, graph * s.nodes * s.nodes, 1, s.nodes, mixed)
        _add_layer_gradient(s, work, layer, inputs, message_gradient, messages, sums)
        _through_weights(s, work, input_gradient, message_gradient, transposed_layers, layer * s.width * s.width)
        for at in range(0, used, LANES):
            store(work, result + at, load(work, result + at) + load(work, input_gradient + at))
        output_gradient = input_gradient


@subroutine
def _embed_backward(s: Sizes, numbers: Any, tile: int, work: Any, sums: Weights, touched: Any) -> None:
    slots, singles, repeated = touched
    d = s.width
    first_entry = tile * len(s.node_of) * TILE
    last_plane = (3 * s.layers + 3) * s.nodes * s.stride
    for i in range(s.columns):
        for e in range(0, d, LANES):
            slope = splat(ZERO)
            offset = splat(ZERO)
            for r in range(TILE):
                entry = first_entry + i * TILE + r
                gradient = load(work, last_plane + i * s.stride + r * d + e)
                slope = fma(splat(numbers[entry]), gradient, slope)
                offset = offset + gradient
                if slots[entry] >= 0:
                    add_to(repeated, np.intp(slots[entry]) * d + e, gradient)
                else:
                    store(singles, np.intp(~slots[entry]) * d + e, gradient)
            add_to(sums.slope, i * d + e, slope)
            add_to(sums.offset, i * d + e, offset)

    for i in range(s.columns, len(s.node_of)):
        for r in range(TILE):
            entry = first_entry + i * TILE + r
            for e in range(0, d, LANES):
                by_node = load(work, last_plane + s.node_of[i] * s.stride + r * d + e)
                gradient = fma(splat(numbers[entry]), by_node, splat(ZERO))
                if slots[entry] >= 0:
                    add_to(repeated, np.intp(slots[entry]) * d + e, gradient)
                else:
                    store(singles, np.intp(~slots[entry]) * d + e, gradient)
    curves_backward(s, numbers, tile, work, last_plane, sums)


@kernel
def predict_tiles(s: Sizes, w: Weights, table: Any, rows: Any, numbers: Any, work: Any, out: Any) -> None:
    """rows, numbers: (tiles, entries, 32). out: (tiles, 32, outputs)."""
    no_masks = w.slope[:0]
    for tile in range(len(rows) // (len(s.node_of) * TILE)):
        _embed(s, w, table, rows, numbers, tile, work)
        _convolve(s, w, 0, work)
        _head(s, w, work, out[tile * TILE * s.outputs :])
        if s.units:
            add_correction(s, w, no_masks, work, out[tile * TILE * s.outputs :])


@kernel
def train_tiles(
    s: Sizes,
    w: Weights,
    constants: Constants,
    table: Any,
    loss: Loss,
    batch: Any,
    work: Any,
    sums: Weights,
    touched: Any,
) -> None:
    """Adds to `sums`, and fills in each tile's loss and the table's gradients.

    batch: rows and numbers (tiles, entries, 32); labels and weights (tiles, 32); each tile's graph, weight and loss.
    touched: the slots of `rows.group`; the gradients of the rows that come once; the sums of the repeated ones.
    """
    rows, numbers, labels, row_weights, graphs, tile_weights, losses = batch
    out = work[len(work) - 2 * TILE * s.outputs :].view(np.float64)
    for tile in range(len(graphs)):
        _embed(s, w, table, rows, numbers, tile, work)
        _convolve(s, w, graphs[tile], work)
        _head(s, w, work, out)
        if s.units:
            add_correction(s, w, constants.masks, work, out)

        losses[tile] = 0
        for r in range(TILE):
            label = labels[tile * TILE + r]
            weight = row_weights[tile * TILE + r]
            losses[tile] += _on_grid(weight * _row_loss(loss, out, r * s.outputs, label, weight * tile_weights[tile]))
            for o in range(s.outputs):
                sums.bias[o] += _on_grid(out[r * s.outputs + o])

        _head_backward(s, w, work, out, sums)
        if s.units:
            correction_backward(s, w, constants, work, out, sums)
        _convolve_backward(s, w, constants.transposed_layers, graphs[tile], work, sums)
        _embed_backward(s, numbers, tile, work, sums, touched)
