"""Solve equation 4.5 at given penalties: add factors one at a time, reweight, and refit folds on a model's groups."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fhim.model.coding import EXCLUDED
from fhim.model.fit import Fit
from fhim.model.problem import Problem
from fhim.options import SolverOptions
from fhim.solvers.proximal import Limits, descend, solve, step_scales
from fhim.solvers.starts import best_start

STRONGEST = 0.3
"""Reweighting multiplies the penalty of a part's strongest group by this, and of one half as strong by twice this."""
MIN_SCALE = 1e-3
ALTERNATIONS = 50


class Penalties(NamedTuple):
    """The lambda_beta of equation 4.6, and its lambda_k, which is the same for every factor."""

    linear: float
    factors: float | None = None
    """The penalty on the factors, or None for a model without any."""

    def unless_given(self, options: SolverOptions) -> "Penalties":
        """These penalties, with any that the options give in their place. A model without factors stays so."""
        linear = self.linear if options.lambda_linear is None else options.lambda_linear
        keeps_factors = options.lambda_factors is None or self.factors is None
        return Penalties(linear, self.factors if keeps_factors else options.lambda_factors)

    def times(self, scale: float) -> "Penalties":
        return Penalties(scale * self.linear, self.factors and scale * self.factors)

    def thresholds(self, problem: Problem, rank: int) -> np.ndarray:
        """The multiplier of each norm in equation 4.6, (groups, parts). A larger group has a larger one."""
        by_part = [self.linear] * problem.loss.outputs + [self.factors or 0] * rank
        return np.outer(problem.sizes, by_part)

    def limits(self, options: SolverOptions) -> Limits:
        least = self.linear if self.factors is None else min(self.linear, self.factors)
        return Limits(options.tolerance * max(least, MIN_SCALE), options.max_iterations, options.tolerance**2)


class NoiseLevel(NamedTuple):
    """What a fit's residuals say of a standardised column."""

    covariance: np.ndarray
    """The covariance that chance gives the column's gradients, (outputs, outputs)."""
    curvature: np.ndarray
    """The loss's second derivatives along the column, (outputs,)."""

    @classmethod
    def of(cls, problem: Problem, fit: Fit, rows: float | None = None) -> "NoiseLevel":
        """Measure a fit's noise. rows: if the problem is a sample, the number of rows that it stands for."""
        weights = problem.rows.weights
        slopes = problem.slopes(fit)
        covariance = (slopes.T * weights) @ slopes / (rows or problem.count)
        return cls(covariance, weights @ problem.loss.curvature(slopes))

    def by_part(self, fit: Fit) -> tuple[np.ndarray, np.ndarray]:
        """The deviation and the curvature, (parts,) each, along the outputs that each part moves."""
        directions = np.vstack([np.eye(fit.outputs), fit.signs.reshape(fit.rank, fit.outputs)])
        variances = ((directions @ self.covariance) * directions).sum(axis=1)
        return np.sqrt(np.abs(variances)), np.square(directions) @ self.curvature


def gated_thresholds(problem: Problem, penalties: Penalties, noise: NoiseLevel, fit: Fit) -> np.ndarray:
    """Thresholds under which a group joins a factor only if its gradient stands out from chance.

    A large factor would otherwise draw in groups of noise, which make it larger still.
    """
    norms = problem.groups.norms(fit.weights)
    thresholds = penalties.thresholds(problem, fit.rank)
    # The largest of as many chi variables as there are groups.
    largest = problem.sizes + problem.whitening.spreads * (np.log(len(norms)) ** 0.5 + 0.5)
    # The deviation of each factor's sum of columns, as if the groups were independent of each other.
    variances = (fit.factors * (problem.whitening.covariance @ fit.factors)).sum(axis=0)
    factor_norms = np.sqrt(np.abs(variances))[fit.partners]
    deviations, _ = noise.by_part(fit)
    chance = 2 * deviations * np.outer(largest, np.r_[np.zeros(fit.outputs), factor_norms])
    return np.where(norms > 0, thresholds, np.maximum(thresholds, chance))


def reweighted_thresholds(problem: Problem, fit: Fit, penalties: Penalties, noise: NoiseLevel) -> np.ndarray:
    """Thresholds that fall with each group's strength, as in the adaptive lasso. A group at zero stays there."""
    norms = problem.groups.norms(fit.weights)
    sizes = problem.sizes[:, None]
    thresholds = penalties.thresholds(problem, fit.rank)

    # A factor can trade its scale between a large group and a small one. So a group counts as weak only if it is so
    # both for each of its columns and in its share of the penalty.
    strengths = np.maximum(_share_of_largest(norms / sizes), _share_of_largest(norms * sizes))
    adaptive = thresholds * STRONGEST / np.maximum(strengths, 1e-12)

    # No group is relieved of more shrinkage than the James-Stein rule allows for its noise.
    variances = sizes**2 / problem.groups.sizes[:, None]
    scales = step_scales(problem, fit)
    deviations, curvatures = noise.by_part(fit)
    gradients = thresholds + curvatures * variances * norms / scales + 1e-300
    least = np.minimum(thresholds, np.square(deviations * sizes) / scales / gradients)
    return np.where(norms > 0, np.maximum(adaptive, least), EXCLUDED)


def _share_of_largest(values: np.ndarray) -> np.ndarray:
    return values / (values.max(axis=0) + 1e-300)


def grow(problem: Problem, fit: Fit, penalties: Penalties, options: SolverOptions) -> Fit:
    """Refit, then add factors for as long as each lowers equation 4.5. All are refitted together after each."""
    if options.solver == "paper" and penalties.factors is not None:
        return alternate(problem, penalties, options)
    limits = penalties.limits(options)

    def refit(start: Fit, before: Fit) -> tuple[Fit, float]:
        if not (start.rank and options.reweights):
            return solve(problem, start, penalties.thresholds(problem, start.rank), limits)
        gated = partial(gated_thresholds, problem, penalties, NoiseLevel.of(problem, before))
        return solve(problem, start, gated, limits)

    fit, value = refit(fit, fit)
    fit = fit.pruned()
    for _ in range(2 * options.max_rank):
        if penalties.factors is None or fit.rank >= options.max_rank:
            break
        fit, start = best_start(problem, fit, penalties.factors, options)
        if start is None or start.survival < penalties.factors / 2:
            break
        larger, new_value = refit(fit.with_factor(start.factor, start.sign), fit)
        if new_value >= value or not larger.factors[:, fit.rank :].any(axis=0).all():
            break
        fit = larger.pruned()
        value = new_value
    return fit


def reweight(problem: Problem, fit: Fit, penalties: Penalties, options: SolverOptions) -> Fit:
    """Refit under reweighted thresholds, as often as the options say. Groups at zero stay there, and are not read."""
    in_use = problem.groups.norms(fit.weights) > 0
    if not (in_use.any() and options.reweightings):
        return fit
    smaller, found, copies = problem.narrowed(fit, in_use)
    for _ in range(options.reweightings):
        thresholds = reweighted_thresholds(smaller, found, penalties, NoiseLevel.of(smaller, found))
        found = descend(smaller, found, thresholds, penalties.limits(options))[0].pruned()
    return replace(found.placed(copies, len(fit.weights)), converged=fit.converged and found.converged)


def alternate(problem: Problem, penalties: Penalties, options: SolverOptions) -> Fit:
    """The paper's Algorithm 1. Each factor starts at 1, is positive, and takes turns with the linear part alone."""
    limits = penalties.limits(options)
    whole = problem.within(np.arange(len(problem.groups)), problem.sizes > 0)
    fit, _value = solve(problem, problem.empty(), penalties.thresholds(problem, 0), limits)
    while fit.rank < options.max_rank:
        fit = fit.with_factor(np.ones((len(fit.weights), 1)), 1.0)
        thresholds = penalties.thresholds(problem, fit.rank)
        linear_part, *_, newest_factor = np.eye(1 + fit.rank)
        for _turn in range(ALTERNATIONS):
            fit, _taken = descend(whole, fit, thresholds, limits, moving=newest_factor)
            factor_converged = fit.converged
            fit, taken = descend(whole, fit, thresholds, limits, moving=linear_part)
            if not taken:
                break
        fit = replace(fit, converged=factor_converged and fit.converged and not taken)
        if not fit.weights[:, -1].any():
            return fit.pruned()
    return fit


def refit_on_support(fold: Problem, fit: Fit, penalties: Penalties, options: SolverOptions, reweighted: bool) -> Fit:
    """The fold's fit, with each factor held to the groups that it has in `fit`. The linear part is the fold's own."""
    start = replace(fit, weights=np.hstack([np.zeros((len(fit.weights), fit.outputs)), fit.factors]))
    thresholds = penalties.thresholds(fold, fit.rank)
    thresholds[:, fit.outputs :][fold.groups.norms(fit.factors) == 0] = EXCLUDED
    found = solve(fold, start, thresholds, penalties.limits(options))[0].pruned()
    return reweight(fold, found, penalties, options) if reweighted else found
