"""Equation 3 in the kernels: a row's loss, and its gradient."""

from typing import Any, NamedTuple

import numpy as np

from t2g.backends.fused.layout import subroutine
from t2g.tasks import SMALLEST_LABEL

BINARY, MULTICLASS, REGRESSION = range(3)


class Loss(NamedTuple):
    """A `TrainingLoss`."""

    task: int
    shift: Any
    """Added to each output."""
    class_weights: Any
    power: float
    """Tweedie's, or 0."""


@subroutine
def _power_integral(exponent: float, log_start: float, log_end: float) -> float:
    """As in `tasks.tweedie_deviance`."""
    if exponent == 0:
        return log_end - log_start
    return (np.exp(exponent * log_end) - np.exp(exponent * log_start)) / exponent


@subroutine
def row_loss(loss: Loss, out: Any, at: int, label: float, weight: float) -> float:
    """The row's loss, by equation 3. Its outputs are replaced by their gradients, times `weight`."""
    if loss.power:
        log_mean = out[at]
        log_label = np.log(max(label, SMALLEST_LABEL))
        out[at] = 2 * (np.exp((2 - loss.power) * log_mean) - label * np.exp((1 - loss.power) * log_mean)) * weight
        first = _power_integral(1 - loss.power, log_mean, log_label)
        return 2 * (label * first - _power_integral(2 - loss.power, log_mean, log_label))
    if loss.task == REGRESSION:
        error = out[at] - label
        out[at] = 2 * error * weight
        return error * error

    class_weight = loss.class_weights[int(label)]
    if loss.task == BINARY:
        logit = out[at] + loss.shift[0]
        small = np.exp(-abs(logit))
        probability = (1 if logit > 0 else small) / (1 + small)
        out[at] = (probability - label) * class_weight * weight
        return (max(logit, 0) - logit * label + np.log1p(small)) * class_weight

    largest = -np.inf
    for o in range(len(loss.shift)):
        out[at + o] += loss.shift[o]
        largest = max(largest, out[at + o])
    normaliser = 0.0
    for o in range(len(loss.shift)):
        normaliser += np.exp(out[at + o] - largest)
    value = largest + np.log(normaliser) - out[at + int(label)]
    for o in range(len(loss.shift)):
        probability = np.exp(out[at + o] - largest) / normaliser
        out[at + o] = (probability - (o == label)) * class_weight * weight
    return value * class_weight
