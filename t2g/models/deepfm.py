"""DeepFM (Guo et al. 2017): a factorization machine and a perceptron on the same embeddings."""

from torch import Tensor

from t2g.models.fm import FactorizationMachine
from t2g.nn.layers import HIDDEN, joined, perceptron


class DeepFM(FactorizationMachine):
    """DeepFM (Guo et al. 2017): a factorization machine and a perceptron on the same embeddings."""

    def build(self) -> None:
        super().build()
        self.deep = perceptron(self.nodes * self.width, self.outputs, HIDDEN, HIDDEN)

    def read(self, nodes: Tensor, graphs: Tensor | None) -> Tensor:
        return super().read(nodes, graphs) + self.deep(joined(nodes))
