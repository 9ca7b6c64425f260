"""Logistic or linear regression on each column's codes and number. No two columns interact in it."""

from torch import Tensor

from t2g.nn.layers import head, joined
from t2g.nn.network import Network


class LinearModel(Network):
    """Logistic or linear regression on each column's codes and number. No two columns interact in it."""

    def build(self) -> None:
        self.linear = head(self.nodes * self.width, self.outputs)

    def read(self, nodes: Tensor, graphs: Tensor | None) -> Tensor:
        return self.linear(joined(nodes))
