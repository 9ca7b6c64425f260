"""A perceptron with two hidden layers, on the concatenated embeddings."""

from torch import Tensor

from t2g.nn.layers import HIDDEN, joined, perceptron
from t2g.nn.network import Network


class Perceptron(Network):
    """A perceptron with two hidden layers, on the concatenated embeddings."""

    def build(self) -> None:
        self.deep = perceptron(self.nodes * self.width, self.outputs, HIDDEN, HIDDEN)

    def read(self, nodes: Tensor, graphs: Tensor | None) -> Tensor:
        return self.deep(joined(nodes))
