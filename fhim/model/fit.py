"""A fit of Group FHIM, and the losses that it minimises.

A number or two classes have one output. Many classes have one each: a linear part of their own, and a share in every
factor. Arrays that concern outputs then gain a last axis of classes, and a factor's sign becomes a unit vector on it.

An asymmetric factor is two neighbouring halves a and b, with W = s (a b' + b a'). That is the difference of two
symmetric factors, (a + b) / sqrt(2) and (a - b) / sqrt(2), so only the penalty and the solver need to know of it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from data_pipeline.errors import InputError
from fhim.migrations import fit_facts

CORNER = 0.5
"""The hinge is rounded over this width of margins, so it lies within half of that of equation 3.3."""
SYMMETRIC = (0,)
ASYMMETRIC = (1, -1)
"""The `sides` of one factor."""


class Loss(NamedTuple):
    """A loss of one row's score, with its derivatives."""

    terms: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
    """A function from scores and targets to each row's loss and its derivative by the score."""
    curvature: Callable[[np.ndarray], np.ndarray]
    """A function from those derivatives to roughly the second derivative of each row's loss."""
    shape: tuple[int, ...] = ()
    """The shape of a row's score: (classes,) for many classes."""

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


def loss_of(asked: str, classes: int) -> Loss:
    """The loss of this name, for so many classes. classes: 0 for a numeric target."""
    if asked not in ("auto", "squared") and not classes:
        raise InputError(f"the {asked} loss needs two classes or more. A numeric target takes the squared loss.")
    default = "logistic" if classes else "squared"
    name = default if asked == "auto" else asked
    loss = LOSSES[name]
    if classes <= 2:
        return loss
    terms = multinomial if name == "logistic" else partial(against_the_rest, loss)
    return Loss(terms, loss.curvature, (classes,))


def mixed(factors: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """Turn each two halves into their sum and difference, or back again. factors: (columns, rank)."""
    partners = np.arange(len(sides)) + sides
    return np.where(sides, (sides * factors + factors[:, partners]) * 0.5**0.5, factors)


def flipped(signs: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """The signs that go with `mixed`: a difference of halves counts against their sum."""
    return np.where(sides < 0, -signs.T, signs.T).T


@dataclass(frozen=True)
class Fit:
    """The unknowns, and what a solver needs to continue from them."""

    intercept: Any
    """The intercept: a number, or (classes,)."""
    weights: np.ndarray
    """The weights on standardised columns, (copies, outputs + rank): each output's beta, then each factor a_k."""
    signs: np.ndarray
    """The factors' signs, (rank,) or (rank, classes)."""
    converged: bool = True
    sides: np.ndarray = field(default_factory=lambda: np.zeros(0, dtype=np.intp))
    """The offset of each factor's other half, (rank,). It is 0 for a symmetric factor, as all are by default."""
    promising: np.ndarray = field(default_factory=lambda: np.empty((0, 2), dtype=np.intp))
    """Pairs of groups from which the next factor may start."""
    scanned: int = -1
    """The rank at which the `promising` pairs were picked."""

    def __post_init__(self) -> None:
        if not len(self.sides):
            object.__setattr__(self, "sides", np.zeros(self.rank, dtype=np.intp))

    @property
    def rank(self) -> int:
        return len(self.signs)

    @property
    def outputs(self) -> int:
        return self.weights.shape[1] - self.rank

    @property
    def has_many_classes(self) -> bool:
        return self.signs.ndim > 1

    @property
    def factors(self) -> np.ndarray:
        return self.weights[:, self.outputs :]

    @property
    def partners(self) -> np.ndarray:
        """The index of the factor that each one is multiplied by: itself, or its other half."""
        return np.arange(self.rank) + self.sides

    @property
    def unpenalised(self) -> np.ndarray:
        """The unknowns besides the weights, as one vector: the intercepts, then the signs if they are vectors."""
        if self.has_many_classes:
            return np.concatenate([self.intercept, self.signs.ravel()])
        return np.array([self.intercept])

    def moved(self, unpenalised: np.ndarray, weights: np.ndarray) -> "Fit":
        if not self.has_many_classes:
            return replace(self, intercept=float(unpenalised[0]), weights=weights)
        signs = unpenalised[self.outputs :].reshape(self.signs.shape)
        unit_signs = signs / np.linalg.norm(signs, axis=1, keepdims=True)
        return replace(self, intercept=unpenalised[: self.outputs], weights=weights, signs=unit_signs)

    def symmetric(self) -> "Fit":
        """A fit that gives the same scores from symmetric factors alone."""
        if not self.sides.any():
            return self
        weights = np.hstack([self.weights[:, : self.outputs], mixed(self.factors, self.sides)])
        return replace(self, weights=weights, signs=flipped(self.signs, self.sides), sides=0 * self.sides)

    def with_factor(self, factor: np.ndarray, sign: Any) -> "Fit":
        """This fit with one more factor: (copies, 1), or (copies, 2) for the halves of an asymmetric one."""
        sides = SYMMETRIC if factor.shape[1] == 1 else ASYMMETRIC
        return replace(
            self,
            weights=np.hstack([self.weights, factor]),
            signs=np.concatenate([self.signs, [sign] * len(sides)]),
            sides=np.append(self.sides, sides),
        )

    def placed(self, copies: np.ndarray, count: int) -> "Fit":
        """A fit on some copies, as one on all `count` of them."""
        weights = np.zeros((count, self.weights.shape[1]))
        weights[copies] = self.weights
        return replace(self, weights=weights)

    def pruned(self) -> "Fit":
        """This fit without the factors that are zero, or that have a half which is."""
        nonzero = np.asarray(self.factors.any(axis=0))
        kept = nonzero & nonzero[self.partners]
        weights = np.hstack([self.weights[:, : self.outputs], self.factors[:, kept]])
        return replace(self, weights=weights, signs=self.signs[kept], sides=self.sides[kept])

    def facts(self) -> dict[str, Any]:
        """The fit's fields for JSON, with only the shape of the weights."""
        names = ("intercept", "signs", "sides", "promising", "converged", "scanned")
        return {name: np.asarray(getattr(self, name)).tolist() for name in names} | {"shape": self.weights.shape}

    @classmethod
    def from_facts(cls, facts: dict[str, Any], weights: np.ndarray) -> "Fit":
        facts = fit_facts(facts)
        intercept = facts["intercept"]
        return cls(
            intercept=np.array(intercept) if np.ndim(intercept) else intercept,
            weights=weights,
            signs=np.array(facts["signs"]).reshape(-1, *np.shape(intercept)),
            converged=facts["converged"],
            sides=np.array(facts["sides"], dtype=np.intp),
            promising=np.array(facts["promising"], dtype=np.intp).reshape(-1, 2),
            scanned=facts["scanned"],
        )
