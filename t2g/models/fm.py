"""A factorization machine (Rendle 2010), with a weight for each dimension of the products and each output."""

from torch import Tensor

from t2g.models.lr import LinearModel
from t2g.nn.layers import Linear, pair_products


class FactorizationMachine(LinearModel):
    """A factorization machine (Rendle 2010), with a weight for each dimension of the products and each output."""

    def build(self) -> None:
        super().build()
        self.pairs = Linear(self.width, self.outputs, bias=False)

    def read(self, nodes: Tensor, graphs: Tensor | None) -> Tensor:
        return super().read(nodes, graphs) + self.pairs(pair_products(nodes))
