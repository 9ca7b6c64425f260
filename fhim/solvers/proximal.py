"""Minimise the loss plus the group penalty from a start: proximal gradient steps, on a working set of groups."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fhim.model.penalty import SHUT
from fhim.model.problem import Fit, Objective, Problem

MEMORY = 10
"""A step may raise the objective, though not above the highest of this many before it."""
FEWEST_ADDED = 10
RESCALE_EVERY = 20
SHORT = 0.3
"""Of the two Barzilai-Borwein steps, the short one is taken when it is under this share of the long one."""


class Limits(NamedTuple):
    slack: float
    """The most violation of the optimality conditions, for each unit of a group's size."""
    iterations: int
    stall: float = 0.0
    """A fit has also converged once `MEMORY` steps gain less than this share of its penalty.

    Factors can be turned and rescaled with no change to the scores, and such a valley is slow to walk down.
    """


def reach_of(objective: Objective, weights: np.ndarray) -> np.ndarray:
    """(groups, parts): each one's step, for a step of 1 in the linear part.

    The loss bends along a factor's weight as much as the rest of that factor is large.
    """
    squares = np.square(objective.groups.norms(weights))
    whole = squares.sum(axis=0)
    reach = 1 / (4 * np.maximum(whole - squares / objective.fields[:, None], 0.01 * whole) + 0.01)
    reach[:, 0] = 1
    return reach


def descend(
    objective: Objective, fit: Fit, thresholds: np.ndarray, limits: Limits, moving: np.ndarray | None = None
) -> tuple[Fit, int]:
    """Nonmonotone proximal gradient with Barzilai-Borwein steps. Returns the fit, and the iterations that it took.

    thresholds: (groups, 1 + rank), what each group's norm is multiplied by. moving: which parts may change.
    """
    groups, allowed = objective.groups, limits.slack * objective.sizes[:, None]
    thresholds = thresholds if moving is None else thresholds * moving

    def evaluate(intercept: float, weights: np.ndarray, norms: np.ndarray) -> tuple[float, float, np.ndarray]:
        loss, slope, gradient = objective.evaluate(intercept, weights, fit.signs)
        return loss + np.vdot(thresholds, norms), slope, gradient if moving is None else gradient * moving

    intercept, weights, step, done = fit.intercept, fit.weights, 1.0, False
    value, slope, gradient = evaluate(intercept, weights, norms := groups.norms(weights))
    values = [value]
    for iteration in range(limits.iterations + 1):
        done = bool(abs(slope) <= limits.slack and (groups.violations(weights, gradient, thresholds) <= allowed).all())
        if not done and iteration >= MEMORY:
            gain = min(values[:-MEMORY]) - min(values)
            done = bool(0 < gain < limits.stall * np.vdot(thresholds, norms))
        if done or iteration == limits.iterations:
            break
        if iteration % RESCALE_EVERY == 0:
            reach = reach_of(objective, weights)
            reaches, pull = groups.each_copy(reach), thresholds * reach
        while step > 1e-14:
            new, norms = groups.shrink(weights - step * reaches * gradient, step * pull)
            move, shift = new - weights, -step * slope
            value, new_slope, new_gradient = evaluate(intercept + shift, new, norms)
            distance = np.vdot(move, move / reaches) + shift * shift
            if value <= max(values[-MEMORY:]) - 1e-4 * distance / step:
                break
            step /= 3
        else:
            break
        # A weight that the penalty holds at zero says nothing of how the loss bends along the step.
        change, turn = (new_gradient - gradient) * (move != 0), new_slope - slope
        if (bend := np.vdot(move, change) + shift * turn) <= 0:
            step = min(3 * step, 1e6)
        else:
            long, short = distance / bend, bend / (np.vdot(change, change * reaches) + turn * turn)
            step = min(short if short < SHORT * long else long, 1e6)
        intercept, weights, slope, gradient = intercept + shift, new, new_slope, new_gradient
        values.append(value)
    return replace(fit, intercept=float(intercept), weights=weights, converged=done), iteration


def solve(
    problem: Problem, fit: Fit, rule: np.ndarray | Callable[[Fit], np.ndarray], limits: Limits
) -> tuple[Fit, float]:
    """`descend` on the groups in use and those that most want to be, until no other does. Also gives the objective.

    rule: the thresholds, or what gives them for a fit.
    """
    groups, left, settled = problem.groups, limits.iterations, None
    while True:
        thresholds = rule(fit) if callable(rule) else rule
        loss, slope, gradient = problem.evaluate(fit.intercept, fit.weights, fit.signs)
        violations = groups.violations(fit.weights, gradient, thresholds) / problem.sizes[:, None]
        norms, done = groups.norms(fit.weights), bool(max(abs(slope), violations.max()) <= limits.slack * 1.001)
        if settled is not None and not done:
            done = violations[norms == 0].max(initial=0) <= limits.slack and (settled == thresholds)[norms > 0].all()
        if done or left <= 0:
            return replace(fit, converged=bool(done)), loss + np.vdot(thresholds, norms)
        active = norms > 0
        for part, wanting in enumerate((violations * ~active).T):
            keenest = np.argsort(-wanting, kind="stable")[: max(FEWEST_ADDED, active[:, part].sum())]
            active[keenest[wanting[keenest] > limits.slack], part] = True
        active[0, 0] |= not active.any()  # the intercept alone still needs a problem to be solved in
        chosen = np.flatnonzero(active.any(axis=1))
        copies, crossed = groups.copies(chosen), active[chosen, 1:].sum(axis=1) > 0
        own = np.where(active, thresholds, SHUT)[chosen]
        start = replace(fit, weights=fit.weights[copies])
        found, taken = descend(problem.within(chosen, crossed), start, own, limits._replace(iterations=left))
        weights = np.zeros_like(fit.weights)
        weights[copies] = found.weights
        settled = thresholds if found.converged else None
        fit, left = replace(found, weights=weights), left - taken if taken else 0
