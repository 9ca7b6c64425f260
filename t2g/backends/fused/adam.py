"""Adam and the running average of the dense weights, in one pass over them."""

from typing import Any

import numpy as np
from torch import Tensor

from t2g.backends.dense_vectors import DenseVectors
from t2g.backends.fused.layout import kernel
from t2g.nn.network import Network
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


class FusedAdam:
    """Takes the steps of the learner's own optimiser, on the gradients in `gradient_of`."""

    def __init__(self, learner: TableLearner) -> None:
        self.learner = learner
        self.name_of: dict[Tensor, str] = {weights: name for name, weights in learner.network.named_parameters()}
        groups = [
            [self.name_of[weights] for weights in group["params"]] for group in learner.dense_optimizer.param_groups
        ]

        def named_weights(network: Network) -> dict[str, Tensor]:
            return {name: network.get_parameter(name) for names in groups for name in names}

        self.dense = DenseVectors(learner, named_weights)
        places = self.dense.places
        self.gradients = np.zeros(self.dense.size)
        self.gradient_of = {
            name: self.gradients[places[name]].reshape(weights.shape)
            for name, weights in named_weights(learner.network).items()
        }
        self.by_group = []
        for names in groups:
            own = slice(places[names[0]].start, places[names[-1]].stop)
            vectors = tuple(vector.numpy()[own] for vector in self.dense.vectors.values())
            self.by_group.append((vectors, self.gradients[own]))
        nothing = self.gradients[:0]
        _update((nothing,) * 4, nothing, 0.0, (0.0, 0.0), 0.0, 0.0, 0.0)  # which loads the kernel

    def step(self) -> None:
        step = self.learner.step
        for group, (vectors, gradients) in zip(self.learner.dense_optimizer.param_groups, self.by_group, strict=True):
            first_beta, second_beta = group["betas"]
            rate = group["lr"] / (1 - first_beta ** (step + 1))
            correction = (1 - second_beta ** (step + 1)) ** -0.5
            _update(
                vectors, gradients, rate, (first_beta, second_beta), correction, group["eps"], averaging_weight(step)
            )
