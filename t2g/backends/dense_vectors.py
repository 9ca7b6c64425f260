"""All dense weights as one vector, so that one kernel updates them."""

from collections.abc import Callable

import torch
from torch import Tensor

from t2g.nn.network import Network
from t2g.optimization.table_learner import TableLearner

ALIGNMENT = 16
"""Each weight starts at a multiple of this, so that the kernels can load it in wide words."""


class DenseVectors:
    """Turns the weights, their averages and Adam's state into views of vectors. They are saved as they always are."""

    def __init__(self, learner: TableLearner, named_weights: Callable[[Network], dict[str, Tensor]]) -> None:
        """named_weights: gives those that are trained, in the vectors' order."""
        self.learner = learner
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

    def _join(self, tensors: list[Tensor]) -> Tensor:
        vector = tensors[0].new_zeros(self.size)
        for tensor, place in zip(tensors, self.places.values(), strict=True):
            tensor.data = vector[place].view_as(tensor).copy_(tensor.detach())
        return vector

    def end_call(self) -> None:
        """Tell the optimiser of the steps that were taken without it."""
        self.adam_steps.fill_(self.learner.step)
        self.learner.dense_optimizer.step()  # no weight has a `grad`, so this only lets Lightning count the call
