"""Table2Graph: equation 2 on one learned graph, and a head on the concatenated nodes."""

import torch
from torch import Tensor, nn

from data_pipeline.dataset.order import TILE
from t2g.graph import ColumnGraph, FactorizedGraph, FreeGraph, propagate
from t2g.model.layers import Linear, for_each_tile, head, joined
from t2g.model.network import Network

DROPOUT = 0.05
ROWS_WITHOUT_CORRECTION = 8
"""So many of each tile's rows train without the hidden layers. The graph then has to predict by itself too."""


class Correction(nn.Module):
    """Two hidden layers beside the linear head, for what involves more columns than a few edges can join."""

    def __init__(self, inputs: int, units: int, outputs: int) -> None:
        super().__init__()
        self.hidden = nn.ModuleList([Linear(inputs, units), Linear(units, units)])
        self.head = head(units, outputs)
        # Rows fall on random places of a tile, so a fixed mask for each place is dropout that needs no random state.
        masks = (torch.rand(2, TILE, units) > DROPOUT) / (1 - DROPOUT)
        masks[1, :ROWS_WITHOUT_CORRECTION] = 0
        self.masks = nn.Buffer(masks)

    def forward(self, row: Tensor) -> Tensor:
        for layer, mask in zip(self.hidden, self.masks, strict=True):
            row = layer(row).relu()
            if self.training:
                row = row * mask.to(row.dtype)
        return self.head(row)


class Table2GraphNetwork(Network):
    """The trunk is equation 2 on the learned graph. The head reads its nodes, with an optional `Correction` beside."""

    def build(self) -> None:
        size = self.nodes * self.width
        units = self.options.hidden
        self.links = self.build_graph()
        if self.links and self.options.settle_steps:
            self.links.allow_settling(self.nodes)
        self.layers = nn.Parameter(torch.randn(self.options.layers, self.width, self.width).double() / self.width**0.5)
        self.head = self.build_head(size)
        self.correction = Correction(size, units, self.outputs) if units else None

    def build_graph(self) -> ColumnGraph | None:
        if self.options.graph == "free":
            return FreeGraph(self.nodes, self.options.self_loops).double()
        return FactorizedGraph(self.nodes, self.width, self.options.self_loops).double()

    def build_head(self, inputs: int) -> nn.Module:
        """Build the head: any module from a row's concatenated nodes, (..., inputs), to (..., outputs)."""
        return head(inputs, self.outputs)

    @property
    def has_trunk(self) -> bool:
        is_plain_graph = self.links is not None and type(self.links).propagate is ColumnGraph.propagate
        return is_plain_graph and self._inherits("build", "read", "trunk")

    @property
    def has_usual_head(self) -> bool:
        return self._inherits("build_head", "read_out")

    def _inherits(self, *methods: str) -> bool:
        return all(getattr(type(self), name) is getattr(Table2GraphNetwork, name) for name in methods)

    def silence(self, nodes: Tensor) -> None:
        """Every node hears its neighbours, so it is the head and the edges that must pass over a new one."""
        for layer in (self.head, *(self.correction.hidden[:1] if self.correction else ())):
            if isinstance(layer, Linear):
                layer.weight.data.view(self.nodes, -1)[nodes] = 0
        if self.links:
            self.links.silence(nodes)

    def read(self, nodes: Tensor, graphs: Tensor | None) -> Tensor:
        assert graphs is not None
        return self.read_out(joined(self.trunk(nodes, graphs)))

    def trunk(self, nodes: Tensor, graphs: Tensor) -> Tensor:
        layers = for_each_tile(self.layers, nodes.shape[0], nodes.dtype)
        graph = self.edge_list or self.links
        return (graph.propagate if graph else propagate)(nodes, graphs, layers)

    def read_out(self, rows: Tensor) -> Tensor:
        """Map the concatenated nodes, (tiles, 32, m d), to outputs, (tiles, 32, outputs)."""
        outputs = self.head(rows)
        return outputs if self.correction is None else outputs + self.correction(rows)
