"""A neural factorization machine (He and Chua 2017): a perceptron on the summed products of all pairs."""

from torch import Tensor

from t2g.models.lr import LinearModel
from t2g.nn.layers import HIDDEN, pair_products, perceptron


class NeuralFM(LinearModel):
    """A neural factorization machine (He and Chua 2017): a perceptron on the summed products of all pairs."""

    def build(self) -> None:
        super().build()
        self.deep = perceptron(self.width, self.outputs, HIDDEN)

    def read(self, nodes: Tensor, graphs: Tensor | None) -> Tensor:
        return super().read(nodes, graphs) + self.deep(pair_products(nodes))
