"""The losses that can stand for L in equation 4.5. Two classes are -1 and 1, and more are numbered from 0."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from data_pipeline.errors import InputError

CORNER = 0.5
"""The hinge is rounded over this width of margins, so it lies within half of that of equation 3.3."""


class Loss(NamedTuple):
    """A loss of one row's score, with its derivatives."""

    terms: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
    """From scores and targets, each row's loss and its derivative by the score."""
    curvature: Callable[[np.ndarray], np.ndarray]
    """From those derivatives, about the second derivative of each row's loss."""
    shape: tuple[int, ...] = ()
    """That of a row's score: (classes,) for many classes."""

    @property
    def outputs(self) -> int:
        return self.shape[0] if self.shape else 1


def logistic(scores: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A row's term of equation 3.2."""
    margins = targets * scores
    losses = np.log1p(np.exp(-np.abs(margins))) - np.minimum(margins, 0)
    return losses, targets * np.expm1(-losses)


def hinge(scores: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A row's term of equation 3.3, with its corner rounded."""
    gaps = 1 - targets * scores
    slopes = (gaps / CORNER).clip(0, 1)
    return slopes * (gaps - slopes * (CORNER / 2)), -targets * slopes


def squared_hinge(scores: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    gaps = np.maximum(1 - targets * scores, 0)
    return gaps * gaps / 2, -targets * gaps


def squared(scores: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    errors = scores - targets
    return errors * errors / 2, errors


def multinomial(scores: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The cross-entropy of the softmax. scores: (rows, classes)."""
    own = (np.arange(len(targets)), targets.astype(np.intp))
    shifted = np.array(scores, order="F")  # sums over a few classes are far quicker in this layout
    shifted -= shifted.max(axis=1, keepdims=True)
    slopes = np.exp(shifted)
    totals = slopes.sum(axis=1)
    slopes /= totals[:, None]
    slopes[own] -= 1
    return np.log(totals) - shifted[own], slopes


def against_the_rest(loss: Loss, scores: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A loss for two classes, summed over each class against all others. scores: (rows, classes)."""
    is_own = targets[:, None] == np.arange(scores.shape[1])
    losses, slopes = loss.terms(scores, 2.0 * is_own - 1)
    return losses.sum(axis=1), slopes


LOSSES = {
    "logistic": Loss(logistic, lambda slopes: np.abs(slopes) * (1 - np.abs(slopes))),
    "hinge": Loss(hinge, lambda slopes: 0.5 * (slopes != 0)),
    "squared-hinge": Loss(squared_hinge, lambda slopes: 1.0 * (slopes != 0)),
    "squared": Loss(squared, np.ones_like),
}


def loss_name(asked: str, classes: bool) -> str:
    if asked == "auto":
        return "logistic" if classes else "squared"
    if asked != "squared" and not classes:
        raise InputError(f"the {asked} loss needs two classes or more. A numeric target takes the squared loss.")
    return asked


def loss_of(asked: str, classes: int) -> Loss:
    """classes: 0 for a numeric target."""
    name = loss_name(asked, bool(classes))
    loss = LOSSES[name]
    if classes <= 2:
        return loss
    terms = multinomial if name == "logistic" else partial(against_the_rest, loss)
    return Loss(terms, loss.curvature, (classes,))
