"""The dense weights as the Triton kernels take them."""

from typing import Any

from torch import Tensor

from t2g.backends.dense_vectors import DenseVectors
from t2g.nn.network import Network
from t2g.optimization.table_learner import TableLearner


def named_weights(network: Network) -> dict[str, Tensor]:
    """Under their names in the kernels. The graph's scores come last."""
    model: Any = network
    return {
        "slope": model.embedding.slope,
        "offset": model.embedding.offset,
        "layers": model.layers,
        "head": model.head.weight,
        "bias": model.bias,
        "scores": next(model.links.parameters()),
    }


class DenseWeights(DenseVectors):
    """The vectors, and a float32 copy of the weights."""

    def __init__(self, learner: TableLearner) -> None:
        super().__init__(learner, named_weights)
        self.kernel_weights = self.vectors["weights"].float()

    def refresh(self) -> None:
        """Take in any change that was made to the weights from outside."""
        self.kernel_weights.copy_(self.vectors["weights"])

    def arguments(self, own_sums: Tensor) -> dict[str, Any]:
        """own_sums: where this worker adds up the gradients, in the vector's layout."""
        arguments: dict[str, Any] = {"WEIGHTS": self.size, "FIRST_SCORE": self.places["scores"].start}
        for name, place in self.places.items():
            arguments[name] = self.kernel_weights[place]
            arguments[f"{name}_sums"] = own_sums[place]
        return arguments | self.vectors | {"kernel_weights": self.kernel_weights}
