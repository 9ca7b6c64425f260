"""Where a new factor starts. Zero is a local minimum of equation 4.5 in every factor, so the start matters."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.sparse.linalg import eigsh

from fhim.model.coding import Form, Sums
from fhim.model.problem import Fit, Problem
from fhim.solvers.scan import Strip, products, promising_pairs, scan_cost

PAIRS = 8
CHEAP_SCAN = 2e9
CHANCE = 0.8
"""On d columns, noise alone gains up to sqrt(2 d) standard errors. A start has to reach this share of that."""
WIDTHS = (2, 3, 4, 6, 9, 14, 20, 32)
"""The numbers of groups that the truncated power steps keep."""


class Start(NamedTuple):
    """A first value for a new factor."""

    survival: float
    """The largest penalty under which the factor is expected to stay."""
    factor: np.ndarray
    sign: float


class _Residuals:
    """What a fit leaves unexplained, and the factors that would explain some of it."""

    def __init__(self, problem: Problem, fit: Fit) -> None:
        weights = problem.rows.weights
        slopes = problem.slopes(fit)
        self.problem = problem
        self.slopes = slopes * weights
        self.curvatures = problem.loss.curvature(slopes) * weights
        self.variances = np.square(slopes) * weights / problem.count

    def start_along(self, direction: np.ndarray, sign: float, problem: Problem) -> Start:
        """At t times a unit direction the loss is about -gain t^2 + curvature t^4 / 2, and the penalty is linear."""
        alone = Fit(0.0, np.column_stack([0 * direction, direction]), np.array([sign]))
        effect = problem.form(alone).scores(problem.rows.X)
        gain = max(-self.slopes @ effect, 0)
        curvature = self.curvatures @ np.square(effect) + 1e-12

        norms = problem.groups.norms(direction)
        penalty_size = problem.sizes @ norms + 1e-300
        columns = np.square(problem.sizes) @ (norms > 0)
        chance_gain = CHANCE * (2 * columns * self.variances @ np.square(effect)) ** 0.5
        if gain <= chance_gain:
            gain = 0.0

        survival = (2 * gain / 3) ** 1.5 / (curvature**0.5 * penalty_size)
        return Start(survival, (gain / curvature) ** 0.5 * direction, sign)

    def from_pairs(self, pairs: np.ndarray) -> Start:
        """The best of the extreme eigenvectors of each pair's block."""
        chosen = np.unique(pairs)
        small = self.problem.within(chosen, np.zeros(len(chosen), dtype=bool))
        groups = small.groups
        directions = np.zeros((len(groups.members), 2 * len(pairs)))
        for i, pair in enumerate(np.searchsorted(chosen, pairs)):
            copies = groups.copies(np.unique(pair))
            columns, first_copies = np.unique(groups.members[copies], return_index=True)
            strip = Strip.of(small.rows.X, small.coding, columns)
            block = products(strip, strip, self.slopes.astype(np.float32))
            directions[copies[first_copies], 2 * i : 2 * i + 2] = _extreme_eigenvectors(block)

        signs = np.tile([-1.0, 1.0], len(pairs))
        starts = [self.start_along(direction, sign, small) for direction, sign in zip(directions.T, signs, strict=True)]
        best = max(starts, key=lambda start: start.survival)
        factor = np.zeros(len(self.problem.groups.members))
        factor[self.problem.groups.copies(chosen)] = best.factor
        return best._replace(factor=factor)

    def widened(self, best: Start) -> Start:
        """Take truncated power steps, on more and more groups for as long as that helps."""
        for width in WIDTHS:
            direction = self._power_step(best, width)
            if not direction.any():
                break
            start = self.start_along(direction / np.linalg.norm(direction), best.sign, self.problem)
            if start.survival > best.survival:
                best = start
            elif width > WIDTHS[0]:
                break
        return best

    def _power_step(self, start: Start, width: int) -> np.ndarray:
        """S times the factor, cut down to its `width` strongest groups."""
        groups = self.problem.groups
        factor = groups.by_column(start.factor[:, None])
        product = -start.sign * self._times(factor)[:, 0]
        product += factor[:, 0] * (product @ factor[:, 0]) / np.square(factor).sum() / 2

        strengths = groups.norms(groups.by_copy(product)) / self.problem.sizes
        kept_groups = np.zeros(len(groups))
        kept_groups[np.argsort(-strengths, kind="stable")[:width]] = 1
        kept_copies = groups.each_copy(kept_groups)
        # A column in several kept groups is shared equally among its copies.
        return kept_copies * groups.by_copy(product / np.maximum(groups.by_column(kept_copies), 1))

    def _times(self, factor: np.ndarray) -> np.ndarray:
        """-S a, as half the gradient of sum(r * effect of the factor a). factor: a, (columns, 1)."""
        X = self.problem.rows.X
        coding = self.problem.coding
        scaled = factor * coding.unit[:, None]
        used = np.flatnonzero(factor)
        narrow = X[:, used]
        columns = np.zeros((len(factor), 3))
        columns[:, ::2] = X.T @ np.column_stack([self.slopes, self.slopes * (narrow @ scaled[used, 0])])
        columns[used, 1] = (narrow * narrow).T @ self.slopes
        form = Form(0, factor[:, 0], scaled, np.ones(1))
        return coding.gradient(form, Sums(0, self.slopes.sum(), columns))[:, 1:] / 2


def _extreme_eigenvectors(block: np.ndarray) -> np.ndarray:
    """The eigenvectors (size, 2) of the lowest and the highest eigenvalue."""
    if len(block) <= 100 or not block.any():
        return np.linalg.eigh(block)[1][:, [0, -1]]
    start = np.random.default_rng(0).normal(size=len(block))
    return eigsh(block, 2, which="BE", v0=start, tol=1e-3)[1]


def best_start(problem: Problem, fit: Fit, enough: float) -> tuple[Fit, Start | None]:
    """Return `fit` with the pairs that were looked at, and the start of the next factor.

    A costly scan is repeated only once the rank has changed, and its pairs give no survival of `enough`.
    """
    residuals = _Residuals(problem, fit)

    def among(pairs: np.ndarray) -> Start | None:
        start = residuals.from_pairs(pairs) if len(pairs) else None
        return residuals.widened(start) if start and start.survival > 0 else None

    if fit.scanned >= 0 and scan_cost(problem) > CHEAP_SCAN:
        start = among(fit.promising)
        if fit.scanned == fit.rank or (start and start.survival >= enough):
            return fit, start
    fit = replace(fit, promising=promising_pairs(problem, residuals.slopes, PAIRS), scanned=fit.rank)
    return fit, among(fit.promising)
