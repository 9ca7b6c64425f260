"""A neural factorization machine (He and Chua 2017): a perceptron on the summed products of all pairs."""

from torch import Tensor

from t2g.models import lr
from t2g.nn.layers import HIDDEN, pair_products, perceptron


class Model(lr.Model):
    """A linear part, and a perceptron on the pairs' products."""

    def build(self) -> None:
        super().build()
        self.deep = perceptron(self.width, self.outputs, HIDDEN)

    def read(self, nodes: Tensor, graphs: Tensor | None) -> Tensor:
        return super().read(nodes, graphs) + self.deep(pair_products(nodes))
