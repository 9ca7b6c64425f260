"""Equation 2 on a settled graph in Triton, forward and backward. A dense graph is left to torch's matrix products.

A program takes a few nodes of one tile, as a block of lines: each line is one row's vector of one node. It walks those
nodes' edges, so its registers do not depend on the number of columns. PADDED is the width as a power of two.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from data_pipeline.dataset import order

TILE = tl.constexpr(order.TILE)
SMALLEST_PRODUCT = 16
"""No side of a matrix product is shorter than this."""
VALUES_IN_A_BLOCK = 1024


class EdgeList(NamedTuple):
    """The edges of a symmetric graph, node after node."""

    cells: Tensor
    """Where each edge lies in the flattened matrix."""
    neighbours: Tensor
    starts: Tensor
    """Where each node's edges start, and then their end."""
    mirrors: Tensor
    """The index of each edge's opposite."""

    @classmethod
    def of(cls, kept: Tensor) -> "EdgeList":
        nodes, neighbours = kept.nonzero().T.contiguous()
        starts = torch.searchsorted(nodes, torch.arange(len(kept) + 1, device=kept.device))
        return cls(nodes * len(kept) + neighbours, neighbours, starts, (neighbours * len(kept) + nodes).argsort())

    def propagate(self, first: Tensor, weights: Tensor, layers: Tensor) -> Tensor:
        """Do as `graph.propagate`, given the edges' weights, (tiles, 1, edges), in place of the matrix."""
        nodes = first
        for layer in layers.unbind(1):
            nodes = _Convolution.apply(first, nodes, weights, layer, self)
        return nodes


@triton.jit
def _own_nodes(LINES: tl.constexpr) -> tl.tensor:
    """The node of each of this program's lines."""
    return (tl.program_id(1) * LINES + tl.arange(0, LINES)) // TILE


@triton.jit
def _cells(node: tl.tensor, wanted: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> tl.tuple:
    """Where some nodes' lines lie in a tensor (tiles, count, 32, WIDTH), and their mask."""
    row = tl.arange(0, node.shape[0]) % TILE
    line = (tl.program_id(0).to(tl.int64) * count + node) * TILE + row
    feature = tl.arange(0, PADDED)[None, :]
    return line[:, None] * WIDTH + feature, wanted[:, None] & (feature < WIDTH)


@triton.jit
def _layer_cells(index: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> tl.tuple:
    """Where one matrix lies in a tensor (any, WIDTH, WIDTH), and its mask."""
    feature = tl.arange(0, PADDED)
    cells = (index.to(tl.int64) * WIDTH + feature[:, None]) * WIDTH + feature[None, :]
    return cells, (feature < WIDTH)[:, None] & (feature < WIDTH)[None, :]


@triton.jit
def _edge_range(starts: tl.tensor, node: tl.tensor, count: tl.tensor) -> tl.tuple:
    return tl.load(starts + node, mask=node < count, other=0), tl.load(starts + node + 1, mask=node < count, other=0)


@triton.jit
def convolve_forward(
    first: tl.tensor,
    nodes: tl.tensor,
    weights: tl.tensor,
    layers: tl.tensor,
    gathered: tl.tensor,
    outputs: tl.tensor,
    starts: tl.tensor,
    neighbours: tl.tensor,
    count: tl.tensor,
    edges: tl.tensor,
    LINES: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Write A X to `gathered`, and X_0 + relu(A X W) to `outputs`."""
    tile = tl.program_id(0)
    node = _own_nodes(LINES)
    edge, end = _edge_range(starts, node, count)
    total = tl.zeros((LINES, PADDED), tl.float32)
    while tl.max(end - edge) > 0:
        neighbour = tl.load(neighbours + edge, mask=edge < end, other=0)
        weight = tl.load(weights + tile * edges + edge, mask=edge < end, other=0.0).to(tl.float32)
        theirs, is_edge = _cells(neighbour, edge < end, count, WIDTH, PADDED)
        total += weight[:, None] * tl.load(nodes + theirs, mask=is_edge, other=0.0).to(tl.float32)
        edge += 1

    layer_cells, in_layer = _layer_cells(tile, WIDTH, PADDED)
    layer = tl.load(layers + layer_cells, mask=in_layer, other=0.0)
    mixed = tl.dot(total.to(layer.dtype), layer, input_precision="ieee")
    own, exists = _cells(node, node < count, count, WIDTH, PADDED)
    tl.store(gathered + own, total, mask=exists)
    tl.store(outputs + own, tl.load(first + own, mask=exists, other=0.0) + tl.maximum(mixed, 0.0), mask=exists)


@triton.jit
def layer_backward(
    gathered: tl.tensor,
    layers: tl.tensor,
    by_outputs: tl.tensor,
    by_gathered: tl.tensor,
    by_layers: tl.tensor,
    count: tl.tensor,
    LINES: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Backpropagate through the ReLU and W. by_layers: gets each program's own part."""
    node = _own_nodes(LINES)
    own, exists = _cells(node, node < count, count, WIDTH, PADDED)
    layer_cells, in_layer = _layer_cells(tl.program_id(0), WIDTH, PADDED)
    layer = tl.load(layers + layer_cells, mask=in_layer, other=0.0)
    inputs = tl.load(gathered + own, mask=exists, other=0.0)
    is_open = tl.dot(inputs, layer, input_precision="ieee") > 0
    by_mixed = tl.load(by_outputs + own, mask=exists & is_open, other=0.0)
    tl.store(by_gathered + own, tl.dot(by_mixed, tl.trans(layer), input_precision="ieee"), mask=exists)
    part_cells, _ = _layer_cells(tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), WIDTH, PADDED)
    tl.store(by_layers + part_cells, tl.dot(tl.trans(inputs), by_mixed, input_precision="ieee"), mask=in_layer)


@triton.jit
def edges_backward(
    nodes: tl.tensor,
    weights: tl.tensor,
    by_gathered: tl.tensor,
    by_nodes: tl.tensor,
    by_weights: tl.tensor,
    starts: tl.tensor,
    neighbours: tl.tensor,
    mirrors: tl.tensor,
    count: tl.tensor,
    edges: tl.tensor,
    LINES: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Backpropagate through A, along the edges that arrive at each node. by_weights: (tiles, edges, 32)."""
    node = _own_nodes(LINES)
    own, exists = _cells(node, node < count, count, WIDTH, PADDED)
    inputs = tl.load(nodes + own, mask=exists, other=0.0).to(tl.float32)
    edge, end = _edge_range(starts, node, count)
    total = tl.zeros((LINES, PADDED), tl.float32)
    while tl.max(end - edge) > 0:
        neighbour = tl.load(neighbours + edge, mask=edge < end, other=0)
        arriving = tl.program_id(0) * edges + tl.load(mirrors + edge, mask=edge < end, other=0)
        weight = tl.load(weights + arriving, mask=edge < end, other=0.0).to(tl.float32)
        theirs, is_edge = _cells(neighbour, edge < end, count, WIDTH, PADDED)
        gradient = tl.load(by_gathered + theirs, mask=is_edge, other=0.0).to(tl.float32)
        total += weight[:, None] * gradient
        row = tl.arange(0, LINES) % TILE
        tl.store(by_weights + arriving * TILE + row, tl.sum(gradient * inputs, axis=1), mask=edge < end)
        edge += 1
    tl.store(by_nodes + own, total, mask=exists)


def block_sizes(width: int, nodes_at_once: int = 0) -> dict[str, int]:
    """What the kernels are compiled for."""
    padded = max(SMALLEST_PRODUCT, triton.next_power_of_2(width))
    lines = order.TILE * triton.next_power_of_2(nodes_at_once) if nodes_at_once else VALUES_IN_A_BLOCK // padded
    return {"LINES": max(order.TILE, lines), "WIDTH": width, "PADDED": padded, "num_warps": 4 if padded < 64 else 8}


class _Convolution(torch.autograd.Function):
    """One layer of `graph.propagate` through the kernels."""

    @staticmethod
    def forward(context: Any, first: Tensor, nodes: Tensor, weights: Tensor, layer: Tensor, edges: EdgeList) -> Tensor:
        first, nodes, weights, layer = (each.contiguous() for each in (first, nodes, weights, layer))
        tiles, count, _, width = nodes.shape
        sizes = block_sizes(width, 0 if nodes.is_cuda else count)  # the interpreter pays for each program
        grid = (tiles, triton.cdiv(count * order.TILE, sizes["LINES"]))
        gathered = torch.empty_like(nodes)
        outputs = torch.empty_like(nodes)
        graph = (edges.starts, edges.neighbours, count, len(edges.cells))
        convolve_forward[grid](first, nodes, weights, layer, gathered, outputs, *graph, **sizes)
        context.save_for_backward(nodes, weights, layer, gathered)
        context.launch = (grid, sizes, edges)
        return outputs

    @staticmethod
    def backward(context: Any, by_outputs: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, None]:
        nodes, weights, layer, gathered = context.saved_tensors
        grid, sizes, edges = context.launch
        tiles, count, _, width = nodes.shape
        by_gathered = torch.empty_like(nodes)
        by_layer = nodes.new_empty(*grid, width, width, dtype=torch.float32)
        layer_backward[grid](gathered, layer, by_outputs.contiguous(), by_gathered, by_layer, count, **sizes)
        by_nodes = torch.empty_like(nodes)
        by_weights = nodes.new_empty(tiles, 1, len(edges.cells), order.TILE, dtype=torch.float32)
        graph = (edges.starts, edges.neighbours, edges.mirrors, count, len(edges.cells))
        edges_backward[grid](nodes, weights, by_gathered, by_nodes, by_weights, *graph, **sizes)
        return by_outputs, by_nodes, by_weights.sum(dim=3).to(nodes.dtype), by_layer.sum(dim=1).to(nodes.dtype), None
