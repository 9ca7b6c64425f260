"""Table2Graph: equation 2 on one learned graph, and a head on the concatenated nodes."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from data_pipeline.dataset.order import TILE
from t2g.graph import FactorizedEdgeScores, FreeEdgeScores, convolve, log_adjacency
from t2g.nn.layers import Linear, head, joined
from t2g.nn.network import Network
from t2g.nn.tiles import for_each_tile

DROPOUT = 0.05
ROWS_WITHOUT_CORRECTION = 8
"""Of each tile's rows, so many train without the hidden layers. The graph then has to predict by itself too."""


class Correction(nn.Module):
    """Two hidden layers beside the linear head, for what involves more columns than a few edges can join."""

    masks: Tensor

    def __init__(self, inputs: int, units: int, outputs: int) -> None:
        super().__init__()
        self.hidden = nn.ModuleList([Linear(inputs, units), Linear(units, units)])
        self.head = head(units, outputs)
        # Rows fall on random places of a tile, so a fixed mask for each place is dropout that needs no random state.
        masks = (torch.rand(2, TILE, units) > DROPOUT) / (1 - DROPOUT)
        masks[1, :ROWS_WITHOUT_CORRECTION] = 0
        self.register_buffer("masks", masks)

    def forward(self, row: Tensor) -> Tensor:
        for layer, mask in zip(self.hidden, self.masks, strict=True):
            row = layer(row).relu()
            if self.training:
                row = row * mask.to(row.dtype)
        return self.head(row)


class Model(Network):
    """Graph convolutions and a linear head, with an optional `Correction` beside it."""

    def build(self) -> None:
        size = self.nodes * self.width
        units = self.options.hidden
        self.links = self.build_edge_scores()
        """The edges' scores, under the name that saved models give them."""
        self.layers = nn.Parameter(torch.randn(self.options.layers, self.width, self.width).double() / self.width**0.5)
        self.head = head(size, self.outputs)
        self.correction = Correction(size, units, self.outputs) if units else None

    def build_edge_scores(self) -> FreeEdgeScores | FactorizedEdgeScores | None:
        if self.options.graph == "free":
            return FreeEdgeScores(self.nodes).double()
        return FactorizedEdgeScores(self.nodes, self.width).double()

    def favour_edges(self, pairs: Sequence[Sequence[int]]) -> None:
        if self.links:
            self.links.favour(pairs)

    def silence(self, nodes: Tensor) -> None:
        """Every node hears its neighbours, so it is the head and the edges that must pass over a new one."""
        for layer in (self.head, *(self.correction.hidden[:1] if self.correction else ())):
            layer.weight.data.view(self.nodes, -1)[nodes] = 0
        if self.links:
            self.links.silence(nodes)

    def log_adjacency(self) -> Tensor | None:
        return None if self.links is None else log_adjacency(self.links(), without_diagonal=self.options.self_loops)

    def read(self, nodes: Tensor, graphs: Tensor | None) -> Tensor:
        assert graphs is not None
        first = nodes
        for weights in for_each_tile(self.layers, nodes.shape[0], nodes.dtype).unbind(1):
            nodes = convolve(first, nodes, graphs, weights)
        row = joined(nodes)
        outputs = self.head(row)
        return outputs if self.correction is None else outputs + self.correction(row)
