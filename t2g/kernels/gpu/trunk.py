"""Equation 2 for all layers in Triton, forward and backward. A program takes one tile, and keeps it on the chip.

It works on ROW_GROUP rows at a time, side by side in one matrix (PADDED_NODES, lanes), where a lane is one feature of
one row. A X is then a single product, and so is X W, with W repeated along a diagonal. A PADDED size is the power of
two that a block needs.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from data_pipeline.dataset import order

TILE = tl.constexpr(order.TILE)
SMALLEST_PRODUCT = 16
"""No side of a matrix product is shorter than this."""


@triton.jit
def _product(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + left @ right, summed in float32. total may be None."""
    return tl.dot(left, right, total, input_precision="ieee")


@triton.jit
def _graph_cells(NODES: tl.constexpr, PADDED_NODES: tl.constexpr) -> tl.tuple:
    """Where each cell of a graph lies within its tile, and whether it exists."""
    node = tl.arange(0, PADDED_NODES)
    return node[:, None] * NODES + node[None, :], (node < NODES)[:, None] & (node < NODES)[None, :]


@triton.jit
def _node_cells(
    NODES: tl.constexpr,
    PADDED_NODES: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tuple:
    """Where each cell of the first group of rows lies within its tile, and whether it exists."""
    node = tl.arange(0, PADDED_NODES)[:, None]
    lane = tl.arange(0, LANES)[None, :]
    if WIDTH == PADDED_WIDTH:  # a simpler form takes fewer registers
        return node * TILE * WIDTH + lane, node < NODES
    else:
        feature = lane % PADDED_WIDTH
        return (node * TILE + lane // PADDED_WIDTH) * WIDTH + feature, (node < NODES) & (feature < WIDTH)


@triton.jit
def _layer_cells(WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    """Each cell's place in W, and whether it lies in a block of the diagonal, for a matrix (lanes, lanes)."""
    lane = tl.arange(0, LANES)
    feature = lane % PADDED_WIDTH
    same_row = (lane // PADDED_WIDTH)[:, None] == (lane // PADDED_WIDTH)[None, :]
    in_width = (feature < WIDTH)[:, None] & (feature < WIDTH)[None, :]
    return feature[:, None] * WIDTH + feature[None, :], same_row & in_width


@triton.jit
def _load_layers(
    layers: tl.tensor, LAYERS: tl.constexpr, WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr, LANES: tl.constexpr
) -> tl.tuple:
    cell, on_diagonal = _layer_cells(WIDTH, PADDED_WIDTH, LANES)
    loaded = ()
    for layer in tl.static_range(LAYERS):
        loaded += (tl.load(layers + layer * WIDTH * WIDTH + cell, mask=on_diagonal, other=0.0),)
    return loaded


@triton.jit
def _convolve(first: tl.tensor, graph: tl.tensor, weights: tl.tuple) -> tl.tuple:
    """X_k = X_0 + relu(A X_(k-1) W_k). Returns the last X, and for each layer X, X W and where the ReLU is open."""
    nodes = first
    inputs = ()
    messages = ()
    open_gates = ()
    for layer in tl.static_range(len(weights)):
        inputs += (nodes.to(graph.dtype),)
        messages += (_product(inputs[layer], weights[layer], None).to(graph.dtype),)
        mixed = _product(graph, messages[layer], None)
        open_gates += (mixed > 0,)
        nodes = first + tl.maximum(mixed, 0.0)
    return nodes, inputs, messages, open_gates


@triton.jit
def convolve_forward(
    first_nodes: tl.tensor,
    graphs: tl.tensor,
    layers: tl.tensor,
    last_nodes: tl.tensor,
    NODES: tl.constexpr,
    PADDED_NODES: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    LAYERS: tl.constexpr,
    ROW_GROUP: tl.constexpr,
) -> None:
    LANES: tl.constexpr = ROW_GROUP * PADDED_WIDTH
    tile = tl.program_id(0).to(tl.int64)
    graph_cell, is_edge = _graph_cells(NODES, PADDED_NODES)
    graph = tl.load(graphs + tile * NODES * NODES + graph_cell, mask=is_edge, other=0.0)
    weights = _load_layers(layers + tile * LAYERS * WIDTH * WIDTH, LAYERS, WIDTH, PADDED_WIDTH, LANES)
    cell, exists = _node_cells(NODES, PADDED_NODES, WIDTH, PADDED_WIDTH, LANES)
    for first_row in range(0, TILE, ROW_GROUP):
        start = (tile * NODES * TILE + first_row) * WIDTH
        first = tl.load(first_nodes + start + cell, mask=exists, other=0.0).to(tl.float32)
        last, _inputs, _messages, _open_gates = _convolve(first, graph, weights)
        tl.store(last_nodes + start + cell, last, mask=exists)


@triton.jit
def convolve_backward(
    first_nodes: tl.tensor,
    graphs: tl.tensor,
    layers: tl.tensor,
    last_gradients: tl.tensor,
    first_gradients: tl.tensor,
    graph_gradients: tl.tensor,
    layer_gradients: tl.tensor,
    NODES: tl.constexpr,
    PADDED_NODES: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    LAYERS: tl.constexpr,
    ROW_GROUP: tl.constexpr,
) -> None:
    """Backpropagate, recomputing the layers: that costs less than reading. layer_gradients: (tiles, ROW_GROUP, ...)."""
    LANES: tl.constexpr = ROW_GROUP * PADDED_WIDTH
    tile = tl.program_id(0).to(tl.int64)
    graph_cell, is_edge = _graph_cells(NODES, PADDED_NODES)
    graph = tl.load(graphs + tile * NODES * NODES + graph_cell, mask=is_edge, other=0.0)
    by_graph = tl.zeros((PADDED_NODES, PADDED_NODES), tl.float32)
    by_layers = ()
    for _layer in tl.static_range(LAYERS):
        by_layers += (tl.zeros((LANES, LANES), tl.float32),)

    # Whatever is hoisted out of this loop holds registers throughout, and there are none to spare.
    for first_row in tl.range(0, TILE, ROW_GROUP, disable_licm=True):
        weights = _load_layers(layers + tile * LAYERS * WIDTH * WIDTH, LAYERS, WIDTH, PADDED_WIDTH, LANES)
        cell, exists = _node_cells(NODES, PADDED_NODES, WIDTH, PADDED_WIDTH, LANES)
        start = (tile * NODES * TILE + first_row) * WIDTH
        first = tl.load(first_nodes + start + cell, mask=exists, other=0.0).to(tl.float32)
        _last, inputs, messages, open_gates = _convolve(first, graph, weights)

        by_nodes = tl.load(last_gradients + start + cell, mask=exists, other=0.0).to(tl.float32)
        by_first = by_nodes
        updated = ()
        for layer in tl.static_range(LAYERS - 1, -1, -1):
            by_mixed = tl.where(open_gates[layer], by_nodes, 0.0).to(graph.dtype)
            by_graph = _product(by_mixed, tl.trans(messages[layer]), by_graph)
            by_messages = _product(tl.trans(graph), by_mixed, None).to(graph.dtype)
            updated = (_product(tl.trans(inputs[layer]), by_messages, by_layers[layer]),) + updated
            by_nodes = _product(by_messages, tl.trans(weights[layer]), None)
            by_first += by_nodes
        by_layers = updated
        tl.store(first_gradients + start + cell, by_first, mask=exists)

    graph_cell, is_edge = _graph_cells(NODES, PADDED_NODES)
    tl.store(graph_gradients + tile * NODES * NODES + graph_cell, by_graph, mask=is_edge)
    layer_cell, on_diagonal = _layer_cells(WIDTH, PADDED_WIDTH, LANES)
    block = tile * ROW_GROUP + (tl.arange(0, LANES) // PADDED_WIDTH)[:, None]
    for layer in tl.static_range(LAYERS):
        cells = layer_gradients + (block * LAYERS + layer) * WIDTH * WIDTH + layer_cell
        tl.store(cells, by_layers[layer], mask=on_diagonal)


def constants(nodes: Tensor, layers: Tensor, capability: int | None) -> dict[str, int]:
    """What the kernels are compiled for. capability: such as 90 for an H100, or None under the interpreter."""
    _, count, _, width = nodes.shape
    padded_nodes, padded_width = (max(SMALLEST_PRODUCT, triton.next_power_of_2(size)) for size in (count, width))
    is_bf16 = nodes.dtype == torch.bfloat16
    # From sm_90 on, products read their operands from shared memory, which leaves registers for a second row.
    lanes = 32 if is_bf16 and (capability or 0) >= 90 else 16
    return {
        "NODES": count,
        "PADDED_NODES": padded_nodes,
        "WIDTH": width,
        "PADDED_WIDTH": padded_width,
        "LAYERS": layers.shape[1],
        # The interpreter pays for each operation, whatever its size.
        "ROW_GROUP": max(1, lanes // padded_width) if capability else order.TILE // 2,
        "num_warps": 4 if is_bf16 and padded_nodes <= 64 else 8,
        "num_stages": 1,
    }


def _capability(device: torch.device) -> int | None:
    if device.type != "cuda":
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


class TritonTrunk(torch.autograd.Function):
    """`graph.propagate` through the kernels."""

    @staticmethod
    def forward(context: Any, first: Tensor, graphs: Tensor, layers: Tensor) -> Tensor:
        inputs = [each.contiguous() for each in (first, graphs, layers)]
        context.save_for_backward(*inputs)
        context.constants = constants(first, layers, _capability(first.device))
        last = torch.empty_like(inputs[0])
        convolve_forward[(len(first),)](*inputs, last, **context.constants)
        return last

    @staticmethod
    def backward(context: Any, by_last: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        first, graphs, layers = inputs = context.saved_tensors
        by_first = torch.empty_like(first)
        by_graphs = torch.empty_like(graphs)
        by_layers = layers.new_empty(
            len(layers), context.constants["ROW_GROUP"], *layers.shape[1:], dtype=torch.float32
        )
        gradients = (by_last.contiguous(), by_first, by_graphs, by_layers)
        convolve_backward[(len(first),)](*inputs, *gradients, **context.constants)
        return by_first, by_graphs, by_layers.sum(dim=1).to(layers.dtype)
