"""A `PiecewiseLinearEmbedding` in the kernels.

The ramps' weights are summed up to each knot once in a step. A number then costs two vectors, however many ramps.
"""

from typing import Any

import numpy as np

from t2g.backends.fused.layout import ZERO, Sizes, Weights, planes, subroutine, width
from t2g.backends.fused.vectors import LANES, add_to, fma, load, splat, store
from t2g.nn.rules import RAMP_HEIGHT, SHORTEST_RAMP


def ramp_heights(knots: np.ndarray) -> np.ndarray:
    """knots: (columns, intervals + 1). Returns (columns, intervals, 1)."""
    return RAMP_HEIGHT * (np.diff(knots) >= SHORTEST_RAMP)[..., None]


def values_at_knots(weights: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """(columns, intervals + 1, d)."""
    climbed = np.cumsum(weights * heights, axis=1)
    at_first = -climbed[:, -1:] / 2
    return np.concatenate([at_first, at_first + climbed], axis=1)


def ramp_gradients(at_knots: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """From the gradient of `values_at_knots` to that of the ramps' weights."""
    up_to = np.cumsum(at_knots, axis=1)
    return (up_to[:, -1:] / 2 - up_to[:, :-1]) * heights


@subroutine
def _interval(s: Sizes, curve: int, number: float) -> tuple[int, Any]:
    """The knot at or before the number, among those of all curves, and how far the number is toward the next."""
    first = curve * (s.intervals + 1)
    knot = first
    for inner in range(first + 1, first + s.intervals):
        knot += s.knots[inner] <= number
    length = max(s.knots[knot + 1] - s.knots[knot], np.float32(SHORTEST_RAMP))
    return knot, min(max((number - s.knots[knot]) / length, ZERO), np.float32(1))


@subroutine
def add_curves(s: Sizes, w: Weights, numbers: Any, first_row: int, work: Any) -> None:
    """To X_0. numbers: (rows, entries)."""
    d = width(s)
    for curve in range(len(s.curved)):
        node = s.curved[curve]
        for r in range(s.rows):
            knot, share = _interval(s, curve, numbers[(first_row + r) * len(s.node_of) + node])
            for e in range(0, d, LANES):
                at = r * s.stride + node * d + e
                vector = fma(splat(np.float32(1) - share), load(w.curves, knot * d + e), load(work, at))
                store(work, at, fma(splat(share), load(w.curves, (knot + 1) * d + e), vector))


@subroutine
def curves_backward(s: Sizes, numbers: Any, first_row: int, work: Any, sums: Weights) -> None:
    gradients = planes(s).node_gradient
    d = width(s)
    for curve in range(len(s.curved)):
        node = s.curved[curve]
        for r in range(s.rows):
            knot, share = _interval(s, curve, numbers[(first_row + r) * len(s.node_of) + node])
            for e in range(0, d, LANES):
                gradient = load(work, gradients + r * s.stride + node * d + e)
                add_to(sums.curves, knot * d + e, fma(splat(np.float32(1) - share), gradient, splat(ZERO)))
                add_to(sums.curves, (knot + 1) * d + e, fma(splat(share), gradient, splat(ZERO)))
