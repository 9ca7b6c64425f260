"""Where a new factor starts. Zero is a local minimum of every factor, so the start decides what is found."""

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
    survival: float
    """The largest penalty under which the factor is expected to stay."""
    factor: np.ndarray
    sign: float


class _Residuals:
    def __init__(self, problem: Problem, fit: Fit) -> None:
        self.problem, (X, targets, weights) = problem, problem.rows
        slopes = problem.loss.terms(problem.form(fit).scores(X), targets)[1]
        self.slopes, self.bends = slopes * weights, problem.loss.curvature(slopes) * weights
        self.squares = np.square(slopes) * weights / problem.count

    def judge(self, directions: np.ndarray, signs: np.ndarray, problem: Problem) -> list[Start]:
        """Along a unit direction u the loss is about -gain t^2 + bend t^4 / 2, and the penalty is linear in t."""
        starts = []
        for direction, sign in zip(directions.T, signs, strict=True):
            alone = Fit(0.0, np.column_stack([0 * direction, direction]), np.array([sign]))
            effect = problem.form(alone).scores(problem.rows.X)
            gain, bend = max(-self.slopes @ effect, 0), self.bends @ np.square(effect) + 1e-12
            norms = problem.groups.norms(direction)
            size, columns = problem.sizes @ norms + 1e-300, np.square(problem.sizes) @ (norms > 0)
            gain *= gain > CHANCE * (2 * columns * self.squares @ np.square(effect)) ** 0.5
            starts.append(Start((2 * gain / 3) ** 1.5 / (bend**0.5 * size), (gain / bend) ** 0.5 * direction, sign))
        return starts

    def from_pairs(self, pairs: np.ndarray) -> Start:
        """The best of the extreme eigenvectors of each pair's block."""
        chosen = np.unique(pairs)
        small = self.problem.within(chosen, np.zeros(len(chosen), dtype=bool))
        groups, directions = small.groups, np.zeros((len(small.groups.members), 2 * len(pairs)))
        for i, pair in enumerate(np.searchsorted(chosen, pairs)):
            copies = groups.copies(np.unique(pair))
            columns, first = np.unique(groups.members[copies], return_index=True)
            strip = Strip.of(small.rows.X, small.coding, columns)
            directions[copies[first], 2 * i : 2 * i + 2] = _extremes(products(strip, strip, self.slopes.astype("f")))
        best = max(self.judge(directions, np.tile([-1.0, 1.0], len(pairs)), small), key=lambda start: start.survival)
        factor = np.zeros(len(self.problem.groups.members))
        factor[self.problem.groups.copies(chosen)] = best.factor
        return best._replace(factor=factor)

    def widened(self, best: Start) -> Start:
        """Truncated power steps, on more and more groups for as long as that helps."""
        problem, groups = self.problem, self.problem.groups
        for width in WIDTHS:
            column = groups.by_column(best.factor[:, None])
            pull = -best.sign * self._times(column)[:, 0]
            pull += column[:, 0] * (pull @ column[:, 0]) / np.square(column).sum() / 2
            kept = np.zeros(len(groups))
            kept[np.argsort(-groups.norms(groups.by_copy(pull)) / problem.sizes, kind="stable")[:width]] = 1
            held = groups.each_copy(kept)
            direction = held * groups.by_copy(pull / np.maximum(groups.by_column(held), 1))
            if not direction.any():
                break
            (start,) = self.judge(direction[:, None] / np.linalg.norm(direction), np.array([best.sign]), problem)
            if start.survival <= best.survival and width > WIDTHS[0]:
                break
            best = max(best, start, key=lambda each: each.survival)
        return best

    def _times(self, column: np.ndarray) -> np.ndarray:
        """-S a, as half the gradient of sum(r * effect of the factor a)."""
        X, coding, slopes = self.problem.rows.X, self.problem.coding, self.slopes
        factor, used = column * coding.unit[:, None], np.flatnonzero(column)
        narrow, sums = X[:, used], np.zeros((len(column), 3))
        sums[:, ::2] = X.T @ np.column_stack([slopes, slopes * (narrow @ factor[used, 0])])
        sums[used, 1] = (narrow * narrow).T @ slopes
        return coding.gradient(Form(0, column[:, 0], factor, np.ones(1)), Sums(0, slopes.sum(), sums))[:, 1:] / 2


def _extremes(block: np.ndarray) -> np.ndarray:
    """The eigenvectors (size, 2) of the lowest and the highest eigenvalue."""
    if len(block) <= 100 or not block.any():
        return np.linalg.eigh(block)[1][:, [0, -1]]
    start = np.random.default_rng(0).normal(size=len(block))
    return eigsh(block, 2, which="BE", v0=start, tol=1e-3)[1]


def best_start(problem: Problem, fit: Fit, enough: float) -> tuple[Fit, Start | None]:
    """The start of the next factor, and `fit` with the pairs that were looked at.

    A costly scan is repeated only once the rank has changed, and its pairs give no survival of `enough`.
    """
    residuals, start = _Residuals(problem, fit), None

    def among(pairs: np.ndarray) -> Start | None:
        start = residuals.from_pairs(pairs) if len(pairs) else None
        return residuals.widened(start) if start and start.survival > 0 else None

    if fit.scanned >= 0 and scan_cost(problem) > CHEAP_SCAN:
        start = among(fit.promising)
        if fit.scanned == fit.rank or (start and start.survival >= enough):
            return fit, start
    fit = replace(fit, promising=promising_pairs(problem, residuals.slopes, PAIRS), scanned=fit.rank)
    return fit, among(fit.promising)
