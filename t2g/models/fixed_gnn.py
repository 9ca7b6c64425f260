"""The paper's Fixed-GNN: Table2Graph's network on a graph that joins each column to all others alike."""

from torch import Tensor

from t2g.graph import log_adjacency
from t2g.models.table2graph import Table2GraphNetwork


class FixedGnn(Table2GraphNetwork):
    """The paper's Fixed-GNN: Table2Graph's network on a graph that joins each column to all others alike."""

    def build_graph(self) -> None:
        return None

    def read(self, nodes: Tensor, graphs: Tensor | None) -> Tensor:
        uniform = log_adjacency(nodes.new_zeros(self.nodes, self.nodes), self.options.self_loops).exp()
        return super().read(nodes, self.with_loops(uniform).expand(nodes.shape[0], -1, -1))
