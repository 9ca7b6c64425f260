"""Deep Crossing (Shan et al. 2016): residual units on the concatenated embeddings."""

from torch import Tensor, nn

from t2g.nn.layers import HIDDEN, head, joined, perceptron
from t2g.nn.network import Network


class DeepCrossing(Network):
    """Deep Crossing (Shan et al. 2016): residual units on the concatenated embeddings."""

    def build(self) -> None:
        size = self.nodes * self.width
        self.units = nn.ModuleList(perceptron(size, size, HIDDEN) for _ in range(self.options.layers))
        self.head = head(size, self.outputs)

    def read(self, nodes: Tensor, graphs: Tensor | None) -> Tensor:
        row = joined(nodes)
        for unit in self.units:
            row = (row + unit(row)).relu()
        return self.head(row)
