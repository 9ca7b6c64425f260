"""Table2Graph: equation 2 on one learned graph, and a head on the concatenated nodes."""

import torch
from torch import Tensor, nn

from data_pipeline.dataset.order import TILE
from t2g.graph import FactorizedLinks, FreeLinks, log_adjacency
from t2g.nn.layers import Linear, head, joined
from t2g.nn.network import Network
from t2g.nn.tiles import for_each_tile

DROPOUT = 0.15
ROWS_WITHOUT = 8
"""Of each tile's rows, so many train without the hidden layers. The graph then has to predict by itself too."""


def convolve(first: Tensor, last: Tensor, adjacency: Tensor, weights: Tensor) -> Tensor:
    """Equation 2: X_0 + relu(A X W), for every row of every tile.

    first (X_0), last (X): (tiles, m, rows, d). adjacency: (tiles, m, m). weights: (tiles, d, d).
    """
    messages = torch.bmm(last.flatten(1, 2), weights).view_as(last)
    return first + torch.bmm(adjacency, messages.flatten(2)).relu_().view_as(first)


class Correction(nn.Module):
    """Two hidden layers beside the linear head, for what involves more columns than a few links can join."""

    masks: Tensor

    def __init__(self, inputs: int, units: int, outputs: int) -> None:
        super().__init__()
        self.hidden, self.head = nn.ModuleList([Linear(inputs, units), Linear(units, units)]), head(units, outputs)
        # Rows fall on random places of a tile, so a fixed mask for each place is dropout that needs no random state.
        masks = (torch.rand(2, TILE, units) > DROPOUT) / (1 - DROPOUT)
        masks[1, :ROWS_WITHOUT] = 0
        self.register_buffer("masks", masks)

    def forward(self, row: Tensor) -> Tensor:
        for layer, mask in zip(self.hidden, self.masks, strict=True):
            row = layer(row).relu()
            row = row * mask.to(row.dtype) if self.training else row
        return self.head(row)


class Model(Network):
    def build(self) -> None:
        size, units = self.nodes * self.width, self.options.hidden
        self.links = self.build_links()
        self.layers = nn.Parameter(torch.randn(self.options.layers, self.width, self.width).double() / self.width**0.5)
        self.head = head(size, self.outputs)
        self.correction = Correction(size, units, self.outputs) if units else None

    def build_links(self) -> nn.Module | None:
        free = self.options.graph == "free"
        return (FreeLinks(self.nodes) if free else FactorizedLinks(self.nodes, self.width)).double()

    def log_adjacency(self) -> Tensor | None:
        return None if self.links is None else log_adjacency(self.links(), without_diagonal=self.options.self_loops)

    def read(self, nodes: Tensor, graphs: Tensor | None) -> Tensor:
        assert graphs is not None
        first = nodes
        for weights in for_each_tile(self.layers, nodes.shape[0], nodes.dtype).unbind(1):
            nodes = convolve(first, nodes, graphs, weights)
        row = joined(nodes)
        return self.head(row) if self.correction is None else self.head(row) + self.correction(row)
