"""What the network's outputs mean for each kind of target: a loss, and a prediction.

| Target                  | An output is                       | A row's loss                    |
|-------------------------|------------------------------------|---------------------------------|
| binary, multiclass      | a logit                            | the cross-entropy               |
| regression              | (prediction - mean) / deviation    | the squared error in deviations |
| regression, `LogTarget` | log(prediction / mean)             | Tweedie's deviance              |
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from data_pipeline.dataset.schema import Schema, Target
from t2g.options import ModelOptions

if TYPE_CHECKING:
    from torch import Tensor

RowLoss = Callable[["Tensor", "Tensor"], "Tensor"]
"""From outputs and labels to each row's loss."""
SMALLEST_LABEL = 1e-30
"""Stands for 0 under a logarithm."""


@dataclass(frozen=True, kw_only=True)
class LogTarget(Target):
    """A count or a skewed amount, as a network sees it. Its predictions are positive."""

    power: float
    """The variance grows as this power of the mean: 1 is Poisson's loss, 2 the gamma loss, and between is Tweedie's."""

    def standardise(self, values: Any) -> Any:
        """The deviance has no value for a negative label, which new rows may hold."""
        return values.clip(0) / self.mean

    def restore(self, standard: Any) -> Any:
        return self.mean * math.e**standard


class Shrinkage(NamedTuple):
    """Outputs are drawn toward the base rate's, as trust * output + offset."""

    trust: float
    offsets: list[float]


def with_loss(schema: Schema, options: ModelOptions) -> Schema:
    """A dataset's schema, with the target that a network of these options predicts."""
    if not options.power or isinstance(schema.target, LogTarget):
        return schema
    return replace(schema, target=LogTarget(**vars(schema.target), power=options.power))


def tweedie_power(target: Target) -> float:
    """0 for any target but a `LogTarget`."""
    return target.power if isinstance(target, LogTarget) else 0.0


def row_losses(outputs: Tensor, labels: Tensor, target: Target) -> Tensor:
    """outputs: (..., outputs). labels: (...), in the target's own units. The cross-entropy is equation 3's."""
    if target.task == "binary":
        from torch.nn.functional import binary_cross_entropy_with_logits  # `predict` does without torch

        return binary_cross_entropy_with_logits(outputs[..., 0], labels, reduction="none")
    if target.task == "multiclass":
        return -outputs.log_softmax(dim=-1).gather(-1, labels.long().unsqueeze(-1))[..., 0]
    if isinstance(target, LogTarget):
        return tweedie_deviance(outputs[..., 0], target.standardise(labels), target.power)
    return (outputs[..., 0] - target.standardise(labels)).square()


def tweedie_deviance(log_means: Tensor, labels: Tensor, power: float) -> Tensor:
    """2 * the integral from the mean to the label of (label - t) / t^power dt. It is 0 where they are equal."""
    log_labels = labels.clamp(min=SMALLEST_LABEL).log()

    def integral(exponent: float) -> Tensor:
        """Of t^(exponent - 1), from the mean to the label."""
        if exponent == 0:
            return log_labels - log_means
        return ((exponent * log_labels).exp() - (exponent * log_means).exp()) / exponent

    return 2 * (labels * integral(1 - power) - integral(2 - power))


def regression_derivatives(outputs: np.ndarray, labels: np.ndarray, target: Target) -> tuple[np.ndarray, np.ndarray]:
    """The first derivative of half of each row's loss by its output, and the second's expected value.

    outputs: (rows,). labels: (rows,), in the target's own units. Minus their ratio is Newton's step.
    """
    labels = target.standardise(labels)
    if not isinstance(target, LogTarget):
        return outputs - labels, np.ones_like(outputs)
    curvature = np.exp((2 - target.power) * outputs)
    return curvature - labels * np.exp((1 - target.power) * outputs), curvature


def predictions(outputs: Tensor, target: Target) -> Tensor:
    """The positive class's probability or the value, (rows,); or each class's probability, (rows, classes)."""
    if target.task == "binary":
        return outputs[:, 0].sigmoid()
    if target.task == "multiclass":
        return outputs.softmax(dim=1)
    return target.restore(outputs[:, 0])


def array_predictions(outputs: np.ndarray, target: Target) -> np.ndarray:
    """`predictions` in NumPy."""
    if target.task == "binary":
        return np.exp(-np.logaddexp(0, -outputs[:, 0]))
    return softmax(outputs) if target.task == "multiclass" else target.restore(outputs[:, 0])


def softmax(scores: np.ndarray) -> np.ndarray:
    """Of each row. SciPy's would take longer to import than a short prediction takes."""
    masses = np.exp(scores - scores.max(axis=1, keepdims=True))
    return masses / masses.sum(axis=1, keepdims=True)
