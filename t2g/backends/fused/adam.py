"""Adam and the running average of the dense weights, in one pass over them."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from t2g.backends.fused.layout import kernel
from t2g.optimization.averaging import averaging_weight
from t2g.optimization.table_learner import TableLearner


@kernel
def _update(
    vectors: Any, gradients: Any, rate: float, betas: Any, correction: float, epsilon: float, share: float
) -> None:
    """rate: with the first moment's correction. correction: the second's. share: the new weights' in the average."""
    weights, averaged, first, second = vectors
    first_rest = 1 - betas[0]
    second_rest = 1 - betas[1]
    for i in range(len(weights)):
        first[i] += first_rest * (gradients[i] - first[i])
        second[i] += second_rest * (gradients[i] * gradients[i] - second[i])
    for i in range(len(weights)):
        weights[i] -= rate * first[i] / (np.sqrt(second[i]) * correction + epsilon)
    for i in range(len(weights)):
        averaged[i] += share * (weights[i] - averaged[i])


def _joined(tensors: Sequence[Tensor]) -> np.ndarray:
    """Move the tensors into one vector."""
    vector = torch.cat([each.detach().flatten() for each in tensors])
    for tensor, own in zip(tensors, vector.split([each.numel() for each in tensors]), strict=True):
        tensor.data = own.view_as(tensor)
    return vector.numpy()


class FusedAdam:
    """Takes the steps of the learner's own optimiser, on the gradients in `gradient_of`.

    The weights, their averages and Adam's state become views of vectors. They are saved as they always are.
    """

    def __init__(self, learner: TableLearner) -> None:
        self.learner = learner
        self.name_of: dict[Tensor, str] = {weights: name for name, weights in learner.network.named_parameters()}
        self.gradient_of: dict[str, np.ndarray] = {}
        self.by_group = [
            (group, *self._join(list(weights)))
            for group in learner.dense_optimizer.param_groups
            for _, weights in groupby(group["params"], lambda each: each.dtype)
        ]
        nothing = np.empty(0)
        _update((nothing,) * 4, nothing, 0.0, (0.0, 0.0), 0.0, 0.0, 0.0)  # which loads the kernel

    def _join(self, weights: list[Tensor]) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
        names = [self.name_of[each] for each in weights]
        states = [self.learner.dense_optimizer.state[each] for each in weights]
        for state, each in zip(states, weights, strict=True):
            state.setdefault("exp_avg", torch.zeros_like(each))
            state.setdefault("exp_avg_sq", torch.zeros_like(each))
        averaged = [self.learner.average.get_parameter(name) for name in names]
        moments = ([state[name] for state in states] for name in ("exp_avg", "exp_avg_sq"))
        gradients = [torch.zeros_like(each) for each in weights]
        *vectors, all_gradients = map(_joined, (weights, averaged, *moments, gradients))
        self.gradient_of |= {name: each.numpy() for name, each in zip(names, gradients, strict=True)}
        return tuple(vectors), all_gradients

    def step(self) -> None:
        step = self.learner.step
        for group, vectors, gradients in self.by_group:
            first_beta, second_beta = group["betas"]
            rate = group["lr"] / (1 - first_beta ** (step + 1))
            correction = (1 - second_beta ** (step + 1)) ** -0.5
            _update(
                vectors, gradients, rate, (first_beta, second_beta), correction, group["eps"], averaging_weight(step)
            )

    def end_call(self) -> None:
        """Tell the optimiser of the steps that were taken without it."""
        for state in self.learner.dense_optimizer.state.values():
            state["step"] = torch.tensor(float(self.learner.step))
