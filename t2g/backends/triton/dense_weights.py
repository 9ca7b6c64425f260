"""All dense weights as one vector, so that one kernel updates them."""

from typing import Any

import torch
from torch import Tensor

from t2g.nn.network import Network
from t2g.optimization.table_learner import TableLearner

ALIGNMENT = 16
"""Each weight starts at a multiple of this, so that the kernels can load it in wide words."""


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


class DenseWeights:
    """Turns the weights, their averages and Adam's state into views of vectors. They are saved as they always are."""

    def __init__(self, learner: TableLearner) -> None:
        weights = named_weights(learner.network)
        self.places: dict[str, slice] = {}
        self.size = 0
        for name, values in weights.items():
            self.places[name] = slice(self.size, self.size + values.numel())
            self.size += -(-values.numel() // ALIGNMENT) * ALIGNMENT

        adam_states = [learner.dense_optimizer.state[values] for values in weights.values()]
        self.adam_steps = torch.full((len(weights),), float(learner.step), device=learner.device)
        for state, values, step in zip(adam_states, weights.values(), self.adam_steps, strict=True):
            state["step"] = step
            state.setdefault("exp_avg", torch.zeros_like(values))
            state.setdefault("exp_avg_sq", torch.zeros_like(values))

        self.vectors = {
            "weights": self._join(list(weights.values())),
            "averaged_weights": self._join(list(named_weights(learner.average).values())),
            "first_moments": self._join([state["exp_avg"] for state in adam_states]),
            "second_moments": self._join([state["exp_avg_sq"] for state in adam_states]),
        }
        self.kernel_weights = self.vectors["weights"].float()

    def _join(self, tensors: list[Tensor]) -> Tensor:
        vector = tensors[0].new_zeros(self.size)
        for tensor, place in zip(tensors, self.places.values(), strict=True):
            tensor.data = vector[place].view_as(tensor).copy_(tensor.detach())
        return vector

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
