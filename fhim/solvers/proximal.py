"""Minimise equation 4.5 at a fixed rank: proximal gradient steps, on a working set of groups."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController

from fhim.model.coding import EXCLUDED, group_penalty
from fhim.model.fit import Fit
from fhim.model.problem import Problem

MEMORY = 10
"""A step may raise the objective, though not above the highest of this many before it."""
MIN_ADDED = 10
RESCALE_EVERY = 20
SHORT_STEP_SHARE = 0.3
"""The short Barzilai-Borwein step is taken when it is under this share of the long one."""
SMALLEST_STEP = 1e-14
LARGEST_STEP = 1e6
SUFFICIENT_DECREASE = 1e-4


class Limits(NamedTuple):
    """The stopping criteria of a solve."""

    slack: float
    """The largest violation of the optimality conditions, for each unit of a group's size."""
    iterations: int
    stall: float = 0.0
    """A fit has also converged once `MEMORY` steps gain less than this share of its penalty.

    Factors can be turned and rescaled with no change to the scores, and such a valley is slow to walk down.
    """


class _Point(NamedTuple):
    """An iterate, with the objective and the loss's gradients there."""

    fit: Fit
    norms: np.ndarray
    value: float
    slope: np.ndarray
    """The gradient by `Fit.unpenalised`."""
    gradient: np.ndarray


def step_scales(problem: Problem, fit: Fit) -> np.ndarray:
    """The step sizes (groups, parts), for a step size of 1 in the linear part.

    The loss's curvature along a factor's weight is as large as the rest of that factor, or of its other half.
    """
    squares = np.square(problem.groups.norms(fit.factors))[:, fit.partners]
    whole = squares.sum(axis=0)
    rest = np.maximum(whole - squares / problem.field_counts[:, None], 0.01 * whole)
    return np.hstack([np.ones((len(rest), fit.outputs)), 1 / (4 * rest + 0.01)])


def _unpenalised_scales(point: _Point, group_scales: np.ndarray) -> np.ndarray:
    """The step sizes of `Fit.unpenalised`. The curvature along a sign is about the variance of its factor's term."""
    fit = point.fit
    if not fit.has_many_classes:
        return np.ones(1)
    variances = (np.square(point.norms) / group_scales).sum(axis=0)[fit.outputs :] / 2
    variances = (variances + variances[fit.partners]) / 2
    return np.r_[1, 1 / (variances + 0.01)].repeat(fit.outputs)


def descend(
    problem: Problem, fit: Fit, thresholds: np.ndarray, limits: Limits, moving: np.ndarray | None = None
) -> tuple[Fit, int]:
    """Nonmonotone proximal gradient with Barzilai-Borwein steps. Returns the fit, and the iterations that it took.

    thresholds: (groups, parts), the lambdas of equation 4.6. moving: (parts,), 1 for the parts that may change.
    """
    groups = problem.groups
    allowed_violations = limits.slack * problem.sizes[:, None]
    if moving is not None:
        thresholds = thresholds * moving

    def evaluate(fit: Fit, norms: np.ndarray) -> _Point:
        loss, slope, gradient = problem.evaluate(fit)
        if moving is not None:
            gradient = gradient * moving
        value = loss + group_penalty(thresholds, norms)  # equation 4.5
        return _Point(fit, norms, value, slope, gradient)

    def is_optimal(point: _Point) -> bool:
        if not np.abs(point.slope).max() <= limits.slack:
            return False
        return bool((groups.violations(point.fit.weights, point.gradient, thresholds) <= allowed_violations).all())

    def has_stalled(point: _Point, values: list[float]) -> bool:
        if len(values) <= MEMORY:
            return False
        gain = min(values[:-MEMORY]) - min(values)
        return bool(0 < gain < limits.stall * group_penalty(thresholds, point.norms))

    point = evaluate(fit, groups.norms(fit.weights))
    values = [point.value]
    step = 1.0
    for iteration in range(limits.iterations + 1):
        converged = is_optimal(point) or has_stalled(point, values)
        if converged or iteration == limits.iterations:
            break
        if iteration % RESCALE_EVERY == 0:
            group_scales = step_scales(problem, point.fit)
            slope_scales = _unpenalised_scales(point, group_scales)
            scales = groups.each_copy(group_scales)
            scaled_thresholds = thresholds * group_scales

        # Backtrack until the objective is low enough.
        here = point.fit
        while step > SMALLEST_STEP:
            weights, norms = groups.shrink(here.weights - step * scales * point.gradient, step * scaled_thresholds)
            trial = evaluate(here.moved(here.unpenalised - step * slope_scales * point.slope, weights), norms)
            move = weights - here.weights
            shift = trial.fit.unpenalised - here.unpenalised
            distance = np.vdot(move, move / scales) + shift @ (shift / slope_scales)
            if trial.value <= max(values[-MEMORY:]) - SUFFICIENT_DECREASE * distance / step:
                break
            step /= 3
        else:
            break

        # A weight that the penalty holds at zero says nothing of the loss's curvature along the step.
        gradient_change = (trial.gradient - point.gradient) * (move != 0)
        slope_change = trial.slope - point.slope
        curvature = np.vdot(move, gradient_change) + shift @ slope_change
        if curvature <= 0:
            step = min(3 * step, LARGEST_STEP)
        else:
            long = distance / curvature
            change = np.vdot(gradient_change, gradient_change * scales) + slope_change @ (slope_change * slope_scales)
            short = curvature / change
            step = min(short if short < SHORT_STEP_SHARE * long else long, LARGEST_STEP)
        point = trial
        values.append(point.value)
    return replace(point.fit, converged=converged), iteration


def solve(
    problem: Problem, fit: Fit, rule: np.ndarray | Callable[[Fit], np.ndarray], limits: Limits
) -> tuple[Fit, float]:
    """Descend on a growing working set, until no other group would enter. Also returns the value of equation 4.5.

    rule: the thresholds, or a function that gives them for a fit.
    """
    groups = problem.groups
    iterations_left = limits.iterations
    converged_under = None  # the thresholds of the last descent, if it converged
    while True:
        thresholds = rule(fit) if callable(rule) else rule
        loss, slope, gradient = problem.evaluate(fit)
        violations = groups.violations(fit.weights, gradient, thresholds) / problem.sizes[:, None]
        norms = groups.norms(fit.weights)

        converged = bool(max(np.abs(slope).max(), violations.max()) <= limits.slack * 1.001)
        if not converged and converged_under is not None:
            none_would_enter = violations[norms == 0].max(initial=0) <= limits.slack
            converged = bool(none_would_enter and (converged_under == thresholds)[norms > 0].all())
        if converged or iterations_left <= 0:
            return replace(fit, converged=converged), loss + group_penalty(thresholds, norms)

        active = _working_set(norms, violations, limits.slack)
        smaller, start, copies = problem.narrowed(fit, active)
        own_thresholds = np.where(active, thresholds, EXCLUDED)[active.any(axis=1)]
        found, taken = descend(smaller, start, own_thresholds, limits._replace(iterations=iterations_left))
        fit = found.placed(copies, len(fit.weights))
        converged_under = thresholds if fit.converged else None
        iterations_left = iterations_left - taken if taken else 0


def _working_set(norms: np.ndarray, violations: np.ndarray, slack: float) -> np.ndarray:
    """A mask (groups, parts): those in use, and as many again of those that violate optimality the most."""
    active = norms > 0
    for part, violation in enumerate((violations * ~active).T):
        added = max(MIN_ADDED, active[:, part].sum())
        worst = np.argsort(-violation, kind="stable")[:added]
        active[worst[violation[worst] > slack], part] = True
    if not active.any():
        active[0, 0] = True  # the intercept alone still needs a problem to be solved in
    return active


@contextmanager
def own_threads() -> Iterator[int]:
    """Hold BLAS to one thread, and yield the number that it would have used."""
    blas = ThreadpoolController().select(user_api="blas")
    threads = max((library["num_threads"] for library in blas.info()), default=1)
    with blas.limit(limits=1):
        yield threads
