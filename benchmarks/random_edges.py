"""A control for the learned graph: `--model benchmarks.random_edges:RandomEdges` settles on random edges."""

import torch

from t2g.graph import FreeGraph
from t2g.model.table2graph import Table2GraphNetwork


class RandomGraph(FreeGraph):
    def __init__(self, nodes: int, self_loops: bool) -> None:
        super().__init__(nodes, self_loops)
        self.register_buffer("order", torch.rand(nodes, nodes).fill_diagonal_(1).argsort(dim=1))

    def heaviest_edges(self, edges: int) -> torch.Tensor:
        kept = torch.eye(len(self.order), dtype=torch.bool).scatter_(1, self.order[:, :edges], True)
        return kept | kept.T


class RandomEdges(Table2GraphNetwork):
    def build_graph(self) -> RandomGraph:
        return RandomGraph(self.nodes, self.options.self_loops).double()
