"""Tiles of 32 rows through the embeddings, all layers, the head and the loss, forward and backward.

A tile goes in strips of a few rows, whose activations stay in the core's own cache. An integer such as `at` is a place
in a flat array, and `e` is a place within a node's vector.

A tile's arithmetic is float32. The sums over tiles are exact, in float64 on the grid of `numerics`, so that they
do not depend on which thread or worker had which tile.
"""

from typing import Any, NamedTuple

import numpy as np

from data_pipeline.dataset.order import TILE
from t2g.kernels.cpu.buffers import ZERO, Sizes, Weights, kernel, planes, subroutine, width
from t2g.kernels.cpu.layers import add_correction, add_graph_gradient, convolve, convolve_backward, correction_backward
from t2g.kernels.cpu.touched_rows import append_exactly, group, lay_out
from t2g.kernels.cpu.vectors import LANES, add_to, fma, load, prefetch, read, splat, store, total, where_positive
from t2g.model.embedding import SHORTEST_RAMP
from t2g.numerics import ONE
from t2g.tasks import SMALLEST_LABEL

BINARY, MULTICLASS, REGRESSION = range(3)
WHOLE = np.float32(1)
ROWS_AHEAD = 4
"""Memory is asked for so many rows before it is needed."""


class KernelLoss(NamedTuple):
    """A `TrainingLoss` in the form that the kernels take."""

    tasks: Any
    starts: Any
    """Each target's first output, and then their end."""
    powers: Any
    """Each target's Tweedie power, or 0."""
    shift: Any
    """The shift that is added to each of a target's outputs."""
    class_weights: Any


@subroutine
def _power_integral(exponent: float, log_start: float, log_end: float) -> float:
    """The integral of t^(exponent - 1), as in `tasks.tweedie_deviance`."""
    if exponent == 0:
        return log_end - log_start
    return (np.exp(exponent * log_end) - np.exp(exponent * log_start)) / exponent


@subroutine
def row_loss(loss: KernelLoss, target: int, out: Any, first: int, label: float, weight: float) -> float:
    """One target's loss, by equation 3. Its outputs are replaced by their gradients, times `weight`."""
    at = first + loss.starts[target]
    outputs = loss.starts[target + 1] - loss.starts[target]
    power = loss.powers[target]
    if np.isnan(label):
        out[at : at + outputs] = 0
        return 0.0
    if power:
        log_mean = out[at]
        log_label = np.log(max(label, SMALLEST_LABEL))
        out[at] = 2 * (np.exp((2 - power) * log_mean) - label * np.exp((1 - power) * log_mean)) * weight
        lower = _power_integral(1 - power, log_mean, log_label)
        return 2 * (label * lower - _power_integral(2 - power, log_mean, log_label))
    if loss.tasks[target] == REGRESSION:
        error = out[at] - label
        out[at] = 2 * error * weight
        return error * error

    class_weight = loss.class_weights[int(label)]
    if loss.tasks[target] == BINARY:
        logit = out[at] + loss.shift[0]
        small = np.exp(-abs(logit))
        probability = (1 if logit > 0 else small) / (1 + small)
        out[at] = (probability - label) * class_weight * weight
        return (max(logit, 0) - logit * label + np.log1p(small)) * class_weight

    largest = -np.inf
    for o in range(outputs):
        out[at + o] += loss.shift[o]
        largest = max(largest, out[at + o])
    normaliser = 0.0
    for o in range(outputs):
        normaliser += np.exp(out[at + o] - largest)
    value = largest + np.log(normaliser) - out[at + int(label)]
    for o in range(outputs):
        probability = np.exp(out[at + o] - largest) / normaliser
        out[at + o] = (probability - (o == label)) * class_weight * weight
    return value * class_weight


def activation_floats(s: Sizes) -> int:
    """The length of `work`: the planes, the hidden layers' four arrays, and then a strip's float64 outputs."""
    return planes.py_func(s).end + 4 * TILE * s.units + 2 * s.rows * s.outputs


@subroutine
def _interval(s: Sizes, curve: int, number: float) -> tuple[int, Any]:
    """The knot at or before the number, among those of all curves, and how far the number is toward the next."""
    count = (s.intervals // LANES + 1) * LANES
    above = splat(ZERO)
    for at in range(curve * count, (curve + 1) * count, LANES):  # a binary search would mispredict its branches
        above = above + where_positive(load(s.knots, at) + splat(-number), splat(np.float32(1)))
    knot: Any = min(max(count - np.intp(total(above)) - 1, 0), s.intervals - 1)
    start = read(s.knots, curve * count + knot)
    length = max(read(s.knots, curve * count + knot + 1) - start, np.float32(SHORTEST_RAMP))
    return curve * (s.intervals + 1) + knot, min(max((number - start) / length, ZERO), np.float32(1))


@subroutine
def _add_curves(s: Sizes, w: Weights, numbers: Any, first_row: int, work: Any) -> None:
    """Add the piecewise-linear embeddings to X_0. numbers: (rows, entries)."""
    d = width(s)
    for curve in range(len(s.curved)):
        node = s.curved[curve]
        for r in range(s.rows):
            knot, share = _interval(s, curve, read(numbers, (first_row + r) * len(s.node_of) + node))
            for e in range(0, d, LANES):
                at = r * s.stride + node * d + e
                vector = fma(splat(np.float32(1) - share), load(w.curves, knot * d + e), load(work, at))
                store(work, at, fma(splat(share), load(w.curves, (knot + 1) * d + e), vector))


@subroutine
def _curves_backward(s: Sizes, numbers: Any, first_row: int, work: Any, sums: Weights) -> None:
    gradients = planes(s).node_gradient
    d = width(s)
    for curve in range(len(s.curved)):
        node = s.curved[curve]
        for r in range(s.rows):
            knot, share = _interval(s, curve, read(numbers, (first_row + r) * len(s.node_of) + node))
            for e in range(0, d, LANES):
                gradient = load(work, gradients + r * s.stride + node * d + e)
                add_to(sums.curves, knot * d + e, fma(splat(np.float32(1) - share), gradient, splat(ZERO)))
                add_to(sums.curves, (knot + 1) * d + e, fma(splat(share), gradient, splat(ZERO)))


@subroutine
def _embed(s: Sizes, w: Weights, table: Any, rows: Any, numbers: Any, first_row: int, work: Any) -> None:
    """Write X_0. rows, numbers: (rows, entries)."""
    d = width(s)
    entries = len(s.node_of)
    for r in range(s.rows):
        first = (first_row + r) * entries
        ahead = min(first + ROWS_AHEAD * entries, len(rows) - entries)
        for e in range(0, d, LANES):
            for i in range(s.columns):
                prefetch(table, np.intp(read(rows, ahead + i)) * d + e)
                vector = load(table, np.intp(read(rows, first + i)) * d + e) + load(w.offset, i * d + e)
                vector = fma(splat(read(numbers, first + i)), load(w.slope, i * d + e), vector)
                store(work, r * s.stride + i * d + e, vector)

            # The values of lists, whose numbers are their weights.
            for i in range(s.columns, entries):
                at = r * s.stride + s.node_of[i] * d + e
                vector = load(table, np.intp(rows[first + i]) * d + e)
                store(work, at, fma(splat(numbers[first + i]), vector, load(work, at)))
    _add_curves(s, w, numbers, first_row, work)


@subroutine
def _head(s: Sizes, w: Weights, work: Any, out: Any) -> None:
    """Apply the head, into `out`, (rows, outputs). Four rows at a time share each load of the head."""
    inputs = s.columns * width(s)
    for o in range(s.outputs):
        for r in range(0, s.rows, 4):
            last = (s.layers * s.rows + r) * s.stride
            first_sum = second_sum = third_sum = fourth_sum = splat(ZERO)
            for at in range(0, inputs, LANES):
                head = load(w.head, o * inputs + at)
                first_sum = fma(load(work, last + at), head, first_sum)
                second_sum = fma(load(work, last + s.stride + at), head, second_sum)
                third_sum = fma(load(work, last + 2 * s.stride + at), head, third_sum)
                fourth_sum = fma(load(work, last + 3 * s.stride + at), head, fourth_sum)
            out[r * s.outputs + o] = total(first_sum) + w.bias[o]
            out[(r + 1) * s.outputs + o] = total(second_sum) + w.bias[o]
            out[(r + 2) * s.outputs + o] = total(third_sum) + w.bias[o]
            out[(r + 3) * s.outputs + o] = total(fourth_sum) + w.bias[o]


@subroutine
def _forward(s: Sizes, w: Weights, masks: Any, table: Any, graph: int, space: Any, first_row: int, out: Any) -> None:
    """One strip's outputs. space: what `lay_out` has filled, and the activations. masks: none in prediction."""
    rows, numbers, work = space
    _embed(s, w, table, rows, numbers, first_row, work)
    convolve(s, w, graph, work)
    _head(s, w, work, out)
    if s.units:
        add_correction(s, w, masks, work, out)


@subroutine
def _on_grid(value: float) -> float:
    return np.trunc(value * ONE) / ONE


@subroutine
def _head_backward(s: Sizes, w: Weights, work: Any, out: Any, tile_sums: Weights) -> None:
    """Backpropagate the outputs' gradients in `out` to the last X and the last A X W.

    The hidden layers, if there are any, have already written their part of the first.
    """
    p = planes(s)
    inputs = s.columns * width(s)
    for r in range(s.rows):
        last = p.nodes + s.layers * p.size + r * s.stride
        mixed = p.mixed + (s.layers - 1) * p.size + r * s.stride
        result = p.node_gradient + r * s.stride
        for o in range(s.outputs):
            output_gradient = splat(np.float32(out[r * s.outputs + o]))
            for at in range(0, inputs, LANES):
                head = o * inputs + at
                store(tile_sums.head, head, fma(output_gradient, load(work, last + at), load(tile_sums.head, head)))
                so_far = load(work, result + at) if o or s.units else splat(ZERO)
                gradient = fma(output_gradient, load(w.head, head), so_far)
                store(work, result + at, gradient)
                if o == s.outputs - 1:
                    store(work, mixed + at, where_positive(load(work, mixed + at), gradient))


@subroutine
def _take_gradient(s: Sizes, given: Any, first_row: int, work: Any) -> None:
    """Start the backward pass from the gradient of the last X, in place of `_head_backward`."""
    p = planes(s)
    inputs = s.columns * width(s)
    for r in range(s.rows):
        mixed = p.mixed + (s.layers - 1) * p.size + r * s.stride
        for at in range(0, inputs, LANES):
            gradient = load(given, (first_row + r) * inputs + at)
            store(work, p.node_gradient + r * s.stride + at, gradient)
            store(work, mixed + at, where_positive(load(work, mixed + at), gradient))


@subroutine
def _hand_over(touched: Any, entry: int, d: int, e: int, gradient: Any) -> None:
    """An entry's gradient, to its row of the table."""
    slots, singles, repeated = touched
    slot = np.intp(read(slots, entry))
    if slot >= 0:
        add_to(repeated, slot * d + e, gradient)
    else:
        store(singles, ~slot * d + e, gradient)


@subroutine
def _embed_backward(s: Sizes, numbers: Any, first_row: int, work: Any, tile_sums: Weights, touched: Any) -> None:
    d = width(s)
    entries = len(s.node_of)
    gradients = planes(s).node_gradient
    for e in range(0, d, LANES):
        for i in range(s.columns):
            slope = load(tile_sums.slope, i * d + e)
            offset = load(tile_sums.offset, i * d + e)
            for r in range(s.rows):
                entry = (first_row + r) * entries + i
                gradient = load(work, gradients + r * s.stride + i * d + e)
                slope = fma(splat(read(numbers, entry)), gradient, slope)
                offset = offset + gradient
                _hand_over(touched, entry, d, e, gradient)
            store(tile_sums.slope, i * d + e, slope)
            store(tile_sums.offset, i * d + e, offset)

        for i in range(s.columns, entries):
            for r in range(s.rows):
                entry = (first_row + r) * entries + i
                by_node = load(work, gradients + r * s.stride + s.node_of[i] * d + e)
                _hand_over(touched, entry, d, e, fma(splat(numbers[entry]), by_node, splat(ZERO)))


@subroutine
def _move_into(sums: Any, tile_sums: Any, weight: Any) -> None:
    for at in range(0, len(sums), LANES):
        add_to(sums, at, fma(splat(weight), load(tile_sums, at), splat(ZERO)))
        store(tile_sums, at, splat(ZERO))


@kernel
def forward_tiles(s: Sizes, w: Weights, masks: Any, table: Any, graphs: Any, space: Any, results: Any) -> None:
    """The forward pass, for prediction or up to where torch takes over a training step. graphs: each tile's.

    results: gets the outputs, (tiles, 32, outputs), or with 0 outputs the last X, (tiles, 32, m d) in float32.
    """
    _, _, work = space
    inputs = s.columns * width(s)
    out = work[len(work) - 2 * s.rows * s.outputs :].view(np.float64)
    for first_row in range(0, len(graphs) * TILE, s.rows):
        _forward(s, w, masks, table, graphs[first_row // TILE], space, first_row, out)
        for at in range(len(out)):
            results[first_row * s.outputs + at] = out[at]
        for r in range(0 if s.outputs else s.rows):
            for at in range(0, inputs, LANES):
                store(results, (first_row + r) * inputs + at, load(work, (s.layers * s.rows + r) * s.stride + at))


@kernel
def train_tiles(model: Any, batch: Any, tiles: Any, space: Any, results: Any) -> int:
    """One thread's whole share of a step, which is some of its `Tiles`. Returns the number of the table's gradients.

    batch: the worker's `StepRows`, the dropout that `lay_out` takes, and any gradient of what `forward_tiles` wrote.
    space: what `lay_out` fills, the activations, and float32 zeros for a tile's sums, which are left so.
    results: zeros for each tile's loss and for the dense gradients; the groups, whose `singles` end as the rows of
    the table's gradients; and those gradients' values.
    """
    s, entries, w, constants, table, loss = model
    codes, given_numbers, labels, row_weights, dropout, handed_back = batch
    rows, numbers, work, tile_sums = space
    losses, sums, groups, values = results
    lay_out(codes, given_numbers, entries, tiles.source, dropout, rows, numbers)
    single_count, repeated_count = group(rows, groups, width(s))
    touched = (groups.slots, values, groups.sums)
    out = work[len(work) - 2 * s.rows * s.outputs :].view(np.float64)
    for tile in range(len(tiles.graph)):
        graph = tiles.graph[tile]
        for first_row in range(tile * TILE, (tile + 1) * TILE, s.rows):
            _forward(s, w, constants.masks, table, graph, (rows, numbers, work), first_row, out)

            for r in range(0 if len(handed_back) else s.rows):
                row = tiles.source[tile] * TILE + first_row % TILE + r
                weight = row_weights[row] if row < len(labels) else 0.0
                for target in range(labels.shape[1]):
                    label = labels[row, target] if row < len(labels) else 0.0
                    value = row_loss(loss, target, out, r * s.outputs, label, weight * tiles.weight[tile])
                    losses[tile] += _on_grid(weight * value)
            for at in range(len(out)):
                if len(handed_back):
                    out[at] = handed_back[first_row * s.outputs + at]
                sums.bias[at % s.outputs] += _on_grid(out[at])

            if s.units:
                correction_backward(s, w, constants, work, out, sums)
            if s.outputs:
                _head_backward(s, w, work, out, tile_sums)
            else:
                _take_gradient(s, handed_back, first_row, work)
            convolve_backward(s, constants, graph, work, tile_sums)
            if tiles.graph_weight[tile]:
                add_graph_gradient(s, work, tile_sums.graphs, sums.graphs, tiles.graph_weight[tile])
            _embed_backward(s, numbers, first_row, work, tile_sums, touched)
            _curves_backward(s, numbers, first_row, work, sums)

        _move_into(sums.slope, tile_sums.slope, WHOLE)
        _move_into(sums.offset, tile_sums.offset, WHOLE)
        _move_into(sums.layers, tile_sums.layers, WHOLE)
        _move_into(sums.head, tile_sums.head, WHOLE)
        if tiles.graph_weight[tile] and not len(s.neighbours):
            _move_into(sums.graphs, tile_sums.graphs, np.float32(tiles.graph_weight[tile]))
    return append_exactly(groups.repeated[:repeated_count], groups.sums, groups.singles, values, single_count)
