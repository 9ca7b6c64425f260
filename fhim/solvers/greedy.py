"""One fit at given penalties: factors are added one at a time, and the penalties are then reweighted."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fhim.model.penalty import SHUT
from fhim.model.problem import Fit, Objective, Problem
from fhim.options import SolverOptions
from fhim.solvers.proximal import Limits, descend, reach_of, solve
from fhim.solvers.starts import best_start

STRONGEST = 0.3
"""Reweighting multiplies the penalty of a part's strongest group by this, and of one half as strong by twice this."""
LEAST_SCALE = 1e-3
ALTERNATIONS = 50


class Penalties(NamedTuple):
    linear: float
    factors: float | None = None
    """None for a model without factors."""

    def thresholds(self, objective: Objective, rank: int) -> np.ndarray:
        return np.outer(objective.sizes, [self.linear, *[self.factors or 0] * rank])

    def limits(self, options: SolverOptions) -> Limits:
        least = min(self.linear, self.linear if self.factors is None else self.factors)
        return Limits(options.tolerance * max(least, LEAST_SCALE), options.max_iterations, options.tolerance**2)


class Spread(NamedTuple):
    """What a fit's residuals say of a standardised column."""

    noise: float
    """The deviation that chance gives its gradient."""
    bend: float
    """The loss's second derivative along it."""

    @classmethod
    def of(cls, problem: Problem, fit: Fit, rows: float | None = None) -> "Spread":
        """rows: if the problem is a sample, those that it stands for."""
        X, targets, weights = problem.rows
        slopes = problem.loss.terms(problem.form(fit).scores(X), targets)[1]
        noise = (weights @ np.square(slopes) / (rows or problem.count)) ** 0.5
        return cls(float(noise), float(weights @ problem.loss.curvature(slopes)))


def gated_thresholds(objective: Objective, fit: Fit, penalties: Penalties, spread: Spread) -> np.ndarray:
    """A group joins a factor only if its gradient stands out from chance.

    A large factor would otherwise draw in groups of noise, which make it larger still.
    """
    norms, thresholds = objective.groups.norms(fit.weights), penalties.thresholds(objective, fit.rank)
    largest = objective.sizes + np.log(len(norms)) ** 0.5 + 0.5  # of as many chi variables as there are groups
    chance = 2 * spread.noise * np.outer(largest, np.r_[0, np.linalg.norm(norms[:, 1:], axis=0)])
    return np.where(norms > 0, thresholds, np.maximum(thresholds, chance))


def reweighted_thresholds(objective: Objective, fit: Fit, penalties: Penalties, spread: Spread) -> np.ndarray:
    """Each group's penalty falls with its strength, as in the adaptive lasso. A group at zero stays there.

    A factor can trade its scale between a large group and a small one. So a group counts as weak only if it is so both
    for each of its columns and in its share of the penalty. None is relieved of more shrinkage than the
    James-Stein rule allows for its noise.
    """
    norms, sizes = objective.groups.norms(fit.weights), objective.sizes[:, None]
    strengths = np.max([each / (each.max(axis=0) + 1e-300) for each in (norms / sizes, norms * sizes)], axis=0)
    thresholds = penalties.thresholds(objective, fit.rank)
    variances = sizes**2 / objective.groups.sizes[:, None]
    reach = reach_of(objective, fit.weights)
    gradients = thresholds + spread.bend * variances * norms / reach + 1e-300
    least = np.minimum(thresholds, np.square(spread.noise * sizes) / reach / gradients)
    return np.where(norms > 0, np.maximum(thresholds * STRONGEST / np.maximum(strengths, 1e-12), least), SHUT)


def grow(problem: Problem, fit: Fit, penalties: Penalties, options: SolverOptions) -> Fit:
    """Refit, then add factors for as long as each lowers the objective. All are refitted together after each."""
    if options.solver == "paper" and penalties.factors is not None:
        return alternate(problem, penalties, options)

    def refit(fit: Fit, before: Fit) -> tuple[Fit, float]:
        if not (fit.rank and options.reweights):
            return solve(problem, fit, penalties.thresholds(problem, fit.rank), penalties.limits(options))
        gated = partial(gated_thresholds, problem, penalties=penalties, spread=Spread.of(problem, before))
        return solve(problem, fit, gated, penalties.limits(options))

    fit, value = refit(fit, fit)
    fit = fit.pruned()
    for _ in range(2 * options.max_rank):
        if penalties.factors is None or fit.rank >= options.max_rank:
            break
        fit, start = best_start(problem, fit, penalties.factors)
        if start is None or start.survival < penalties.factors / 2:
            break
        larger, lower = refit(fit.with_factor(start.factor, start.sign), fit)
        if lower >= value or not larger.weights[:, -1].any():
            break
        fit, value = larger.pruned(), lower
    return fit


def reweight(problem: Problem, fit: Fit, penalties: Penalties, options: SolverOptions) -> Fit:
    converged = fit.converged
    for _ in range(reweightings(options)):
        thresholds = reweighted_thresholds(problem, fit, penalties, Spread.of(problem, fit))
        fit = solve(problem, fit, thresholds, penalties.limits(options))[0].pruned()
    return replace(fit, converged=converged and fit.converged)


def reweightings(options: SolverOptions) -> int:
    return 0 if options.solver == "paper" else options.reweights


def alternate(problem: Problem, penalties: Penalties, options: SolverOptions) -> Fit:
    """The paper's Algorithm 1. Each factor starts at 1, is positive, and takes turns with the linear part alone."""
    limits, whole = penalties.limits(options), problem.within(np.arange(len(problem.groups)), problem.sizes > 0)
    fit = solve(problem, problem.empty(), penalties.thresholds(problem, 0), limits)[0]
    while fit.rank < options.max_rank:
        fit = fit.with_factor(np.ones(len(fit.weights)), 1.0)
        thresholds, parts = penalties.thresholds(problem, fit.rank), np.eye(1 + fit.rank)
        for _ in range(ALTERNATIONS):
            fit, _ = descend(whole, fit, thresholds, limits, parts[-1])
            settled = fit.converged
            fit, taken = descend(whole, fit, thresholds, limits, parts[0])
            if not taken:
                break
        fit = replace(fit, converged=settled and fit.converged and not taken)
        if not fit.weights[:, -1].any():
            return fit.pruned()
    return fit
