"""Equation 2, the head and the loss. A program takes one tile, and its activations stay on the chip.

It works on ROW_GROUP rows at a time, side by side in one matrix (PADDED_NODES, lanes), where a lane is one feature of
one row. A X is then a single product, and so is X W, with W repeated along a diagonal.
"""

import triton
import triton.language as tl

from t2g import tasks
from t2g.backends.triton.kernels.arithmetic import TILE, add_fixed, operand, product
from t2g.backends.triton.kernels.plan import BATCH_START, FIRST_ROW, describe_tile

SMALLEST_LABEL = tl.constexpr(tasks.SMALLEST_LABEL)


@triton.jit
def _layer_cells(WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    """For a matrix (lanes, lanes): each cell's place in W, and whether it lies in a block of the diagonal."""
    lane = tl.arange(0, LANES)
    feature = lane % PADDED_WIDTH
    same_row = (lane // PADDED_WIDTH)[:, None] == (lane // PADDED_WIDTH)[None, :]
    in_width = (feature < WIDTH)[:, None] & (feature < WIDTH)[None, :]
    return feature[:, None] * WIDTH + feature[None, :], same_row & in_width


@triton.jit
def _load_layers(
    layers: tl.tensor,
    LAYERS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    PRODUCTS: tl.constexpr,
) -> tl.tuple:
    cell, on_diagonal = _layer_cells(WIDTH, PADDED_WIDTH, LANES)
    loaded = ()
    for layer in tl.static_range(LAYERS):
        weights = tl.load(layers + layer * WIDTH * WIDTH + cell, mask=on_diagonal, other=0.0)
        loaded += (operand(weights, PRODUCTS),)
    return loaded


@triton.jit
def _convolve(first: tl.tensor, graph: tl.tensor, weights: tl.tuple, PRODUCTS: tl.constexpr) -> tl.tuple:
    """X_k = X_0 + relu(A X_(k-1) W_k). Returns the last X, and for each layer X, X W and where the ReLU is open."""
    nodes = first
    inputs = ()
    messages = ()
    open_gates = ()
    for layer in tl.static_range(len(weights)):
        inputs += (operand(nodes, PRODUCTS),)
        messages += (operand(product(inputs[layer], weights[layer], None, PRODUCTS), PRODUCTS),)
        mixed = product(graph, messages[layer], None, PRODUCTS)
        open_gates += (mixed > 0,)
        nodes = first + tl.maximum(mixed, 0.0)
    return nodes, inputs, messages, open_gates


@triton.jit
def _load_head(
    head: tl.tensor,
    output: tl.tensor,
    NODES: tl.constexpr,
    PADDED_NODES: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> tl.tensor:
    node = tl.arange(0, PADDED_NODES)[:, None]
    feature = (tl.arange(0, LANES) % PADDED_WIDTH)[None, :]
    exists = (node < NODES) & (feature < WIDTH)
    return tl.load(head + (node * WIDTH + feature) * OUTPUTS + output, mask=exists, other=0.0)


@triton.jit
def _read_out(
    nodes: tl.tensor,
    head: tl.tensor,
    head_scale: tl.tensor,
    bias: tl.tensor,
    NODES: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PADDED_OUTPUTS: tl.constexpr,
) -> tl.tensor:
    """The head's outputs, (PADDED_OUTPUTS, rows)."""
    PADDED_NODES: tl.constexpr = nodes.shape[0]
    LANES: tl.constexpr = nodes.shape[1]
    ROW_GROUP: tl.constexpr = LANES // PADDED_WIDTH
    outputs = tl.zeros((PADDED_OUTPUTS, ROW_GROUP), tl.float32)
    for output in range(OUTPUTS):
        weights = _load_head(head, output, NODES, PADDED_NODES, WIDTH, PADDED_WIDTH, LANES, OUTPUTS)
        by_lane = tl.sum(nodes * weights, axis=0)
        by_row = head_scale * tl.sum(tl.reshape(by_lane, (ROW_GROUP, PADDED_WIDTH)), axis=1) + tl.load(bias + output)
        outputs = tl.where(tl.arange(0, PADDED_OUTPUTS)[:, None] == output, by_row[None, :], outputs)
    return outputs


@triton.jit
def _power_integral(log_start: tl.tensor, log_end: tl.tensor, EXPONENT: tl.constexpr) -> tl.tensor:
    """As in `tasks.tweedie_deviance`."""
    if EXPONENT == 0:
        integral = log_end - log_start
    else:
        integral = (tl.exp(EXPONENT * log_end) - tl.exp(EXPONENT * log_start)) / EXPONENT
    return integral


@triton.jit
def _loss(
    outputs: tl.tensor,
    label: tl.tensor,
    class_shifts: tl.tensor,
    class_weights: tl.tensor,
    TASK: tl.constexpr,
    POWER: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> tl.tuple:
    """As `weighting.TrainingLoss`: each row's loss, and its gradient by the outputs (PADDED_OUTPUTS, rows)."""
    if POWER != 0:
        labels = label[None, :]
        log_labels = tl.log(tl.maximum(labels, SMALLEST_LABEL))
        first = _power_integral(outputs, log_labels, 1 - POWER)
        loss = 2 * tl.sum(labels * first - _power_integral(outputs, log_labels, 2 - POWER), axis=0)
        gradient = 2 * (tl.exp((2 - POWER) * outputs) - labels * tl.exp((1 - POWER) * outputs))
    elif TASK == "regression":
        error = outputs - label[None, :]
        loss = tl.sum(error * error, axis=0)
        gradient = 2 * error
    else:
        output = tl.arange(0, outputs.shape[0])[:, None]
        logits = outputs + tl.load(class_shifts + output, mask=output < OUTPUTS, other=float("-inf"))
        if TASK == "binary":
            small = tl.exp(-tl.abs(logits))
            loss = tl.sum(tl.maximum(logits, 0.0) - logits * label[None, :] + tl.log(1 + small), axis=0)
            gradient = tl.where(logits > 0, 1.0, small) / (1 + small) - label[None, :]
        else:
            is_label = output == label.to(tl.int32)[None, :]
            logits -= tl.max(logits, axis=0)[None, :]
            mass = tl.sum(tl.exp(logits), axis=0)
            loss = tl.log(mass) - tl.sum(tl.where(is_label, logits, 0.0), axis=0)
            gradient = tl.exp(logits) / mass[None, :] - tl.where(is_label, 1.0, 0.0)
        class_weight = tl.load(class_weights + label.to(tl.int32))
        loss *= class_weight
        gradient *= class_weight[None, :]
    return loss, gradient


@triton.jit
def predict_tiles(
    first_nodes: tl.tensor,
    graphs: tl.tensor,
    layers: tl.tensor,
    head: tl.tensor,
    head_scale: tl.tensor,
    bias: tl.tensor,
    predictions: tl.tensor,
    NODES: tl.constexpr,
    PADDED_NODES: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    LAYERS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PADDED_OUTPUTS: tl.constexpr,
    ROW_GROUP: tl.constexpr,
    PRODUCTS: tl.constexpr,
) -> None:
    """Writes `predictions`, (tiles, 32, OUTPUTS)."""
    LANES: tl.constexpr = ROW_GROUP * PADDED_WIDTH
    tile = tl.program_id(0).to(tl.int64)
    node = tl.arange(0, PADDED_NODES)
    output = tl.arange(0, PADDED_OUTPUTS)[:, None]
    graph = operand(tl.load(graphs + node[:, None] * PADDED_NODES + node[None, :]), PRODUCTS)
    weights = _load_layers(layers, LAYERS, WIDTH, PADDED_WIDTH, LANES, PRODUCTS)
    first_nodes += tile * NODES * TILE * PADDED_WIDTH
    for first_row in range(0, TILE, ROW_GROUP):
        cell = (node[:, None] * TILE + first_row) * PADDED_WIDTH + tl.arange(0, LANES)[None, :]
        first = tl.load(first_nodes + cell, mask=(node < NODES)[:, None], other=0.0).to(tl.float32)
        last, _inputs, _messages, _open_gates = _convolve(first, graph, weights, PRODUCTS)
        outputs = _read_out(last, head, head_scale, bias, NODES, WIDTH, PADDED_WIDTH, OUTPUTS, PADDED_OUTPUTS)
        row = tile * TILE + first_row + tl.arange(0, ROW_GROUP)[None, :]
        tl.store(predictions + row * OUTPUTS + output, outputs, mask=output < OUTPUTS)


@triton.jit(do_not_specialize=["own_tiles"])
def train_tiles(
    plan: tl.tensor,
    own_tiles: tl.tensor,
    first_nodes: tl.tensor,
    labels: tl.tensor,
    row_weights: tl.tensor,
    graphs: tl.tensor,
    layers: tl.tensor,
    head: tl.tensor,
    head_scale: tl.tensor,
    bias: tl.tensor,
    class_shifts: tl.tensor,
    class_weights: tl.tensor,
    last_nodes: tl.tensor,
    node_gradients: tl.tensor,
    output_gradients: tl.tensor,
    row_losses: tl.tensor,
    layers_sums: tl.tensor,
    scores_sums: tl.tensor,
    NODES: tl.constexpr,
    PADDED_NODES: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    LAYERS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PADDED_OUTPUTS: tl.constexpr,
    ROW_GROUP: tl.constexpr,
    TASK: tl.constexpr,
    POWER: tl.constexpr,
    GRAPH_INTERVAL: tl.constexpr,
    PRODUCTS: tl.constexpr,
) -> None:
    """Forward and backward. Adds the gradients of each W and of the whole graph, and leaves the rest to the nodes."""
    LANES: tl.constexpr = ROW_GROUP * PADDED_WIDTH
    tile = tl.program_id(0).to(tl.int64)
    source, rows, graph_number, tile_weight = describe_tile(plan, tile, own_tiles)
    if rows == 0:
        return
    node = tl.arange(0, PADDED_NODES)
    is_node = (node < NODES)[:, None]
    output = tl.arange(0, PADDED_OUTPUTS)[:, None]
    graphs += graph_number * PADDED_NODES * PADDED_NODES
    graph = operand(tl.load(graphs + node[:, None] * PADDED_NODES + node[None, :]), PRODUCTS)
    # From here on each buffer begins at this tile.
    first_input = tl.load(plan + FIRST_ROW) + source * TILE
    labels += first_input
    row_weights += first_input
    first_cell = tile * NODES * TILE * PADDED_WIDTH
    first_nodes += first_cell
    last_nodes += first_cell
    node_gradients += first_cell
    row_losses += tile * TILE
    output_gradients += tile * TILE * OUTPUTS

    by_graph = tl.zeros((PADDED_NODES, PADDED_NODES), tl.float32)
    by_layers = ()
    for _layer in tl.static_range(LAYERS):
        by_layers += (tl.zeros((LANES, LANES), tl.float32),)

    # Whatever is hoisted out of this loop holds registers throughout, and there are none to spare.
    for first_row in tl.range(0, TILE, ROW_GROUP, disable_licm=True):
        weights = _load_layers(layers, LAYERS, WIDTH, PADDED_WIDTH, LANES, PRODUCTS)
        cell = (node[:, None] * TILE + first_row) * PADDED_WIDTH + tl.arange(0, LANES)[None, :]
        first = tl.load(first_nodes + cell, mask=is_node, other=0.0).to(tl.float32)
        last, inputs, messages, open_gates = _convolve(first, graph, weights, PRODUCTS)
        tl.store(last_nodes + cell, last, mask=is_node)
        outputs = _read_out(last, head, head_scale, bias, NODES, WIDTH, PADDED_WIDTH, OUTPUTS, PADDED_OUTPUTS)

        row = first_row + tl.arange(0, ROW_GROUP)
        label = tl.load(labels + row, mask=row < rows, other=0.0)
        row_weight = tl.load(row_weights + row, mask=row < rows, other=0.0)
        loss, by_outputs = _loss(outputs, label, class_shifts, class_weights, TASK, POWER, OUTPUTS)
        by_outputs *= (tile_weight * row_weight)[None, :]
        tl.store(row_losses + row, loss * row_weight)
        tl.store(output_gradients + row[None, :] * OUTPUTS + output, by_outputs, mask=output < OUTPUTS)

        by_nodes = tl.zeros((PADDED_NODES, LANES), tl.float32)
        for each in range(OUTPUTS):
            by_row = head_scale * tl.sum(tl.where(output == each, by_outputs, 0.0), axis=0)
            by_lane = tl.reshape(tl.broadcast_to(by_row[:, None], (ROW_GROUP, PADDED_WIDTH)), (LANES,))
            by_nodes += by_lane[None, :] * _load_head(
                head, each, NODES, PADDED_NODES, WIDTH, PADDED_WIDTH, LANES, OUTPUTS
            )

        by_first = by_nodes
        updated = ()
        for layer in tl.static_range(LAYERS - 1, -1, -1):
            by_mixed = operand(tl.where(open_gates[layer], by_nodes, 0.0), PRODUCTS)
            by_graph = product(by_mixed, tl.trans(messages[layer]), by_graph, PRODUCTS)
            by_messages = operand(product(tl.trans(graph), by_mixed, None, PRODUCTS), PRODUCTS)
            updated = (product(tl.trans(inputs[layer]), by_messages, by_layers[layer], PRODUCTS),) + updated
            by_nodes = product(by_messages, tl.trans(weights[layer]), None, PRODUCTS)
            by_first += by_nodes
        by_layers = updated
        tl.store(node_gradients + cell, by_first, mask=is_node)

    layer_cell, on_diagonal = _layer_cells(WIDTH, PADDED_WIDTH, LANES)
    for layer in tl.static_range(LAYERS):
        add_fixed(layers_sums + layer * WIDTH * WIDTH + layer_cell, by_layers[layer], on_diagonal)
    is_edge = is_node & (node < NODES)[None, :]
    counts = (graph_number == 0) & ((tl.load(plan + BATCH_START) // TILE + source) % GRAPH_INTERVAL == 0)
    add_fixed(scores_sums + node[:, None] * NODES + node[None, :], GRAPH_INTERVAL * by_graph, is_edge & counts)
