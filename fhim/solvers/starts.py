"""Where a new factor starts. Zero is a local minimum of equation 4.5 in every factor, so the start matters."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse.linalg import eigsh

from fhim.model.coding import Form, Sums
from fhim.model.fit import Fit
from fhim.model.problem import Problem
from fhim.options import SolverOptions
from fhim.solvers.scan import Strip, products, promising_pairs, scan_cost

PAIRS = 8
CHEAP_SCAN = 2e9
CHANCE = 0.8
"""The share of sqrt(2 d) standard errors, the most that noise alone gains on d columns, that a start has to reach."""
MIN_EIGENVALUE = 0.7
"""A block's other sign is tried only if its eigenvalue reaches this share of the largest."""
WIDTHS = (2, 3, 4, 6, 9, 14, 20, 32)
"""The numbers of groups that the truncated power steps keep."""


class Start(NamedTuple):
    """A first value for a new factor."""

    survival: float
    """The largest penalty under which the factor is expected to stay."""
    factor: np.ndarray
    """The factor's weights: (copies, 1), or (copies, 2) for the halves of an asymmetric one."""
    sign: Any


class Residuals:
    """What a fit leaves unexplained, and the factors that would explain some of it."""

    def __init__(self, problem: Problem, fit: Fit) -> None:
        weights = problem.rows.weights[:, None]
        self.problem = problem
        self.fit = fit
        self.unweighted = problem.slopes(fit)
        self.slopes = self.unweighted * weights
        self.curvatures = problem.loss.curvature(self.unweighted) * weights

    def start_along(self, direction: np.ndarray, sign: Any, problem: Problem, dimensions: np.ndarray) -> Start:
        """The start along a unit direction. At length t the loss is about -gain t^2 + curvature t^4 / 2.

        The penalty is linear in t.
        """
        alone = Fit(0.0, np.zeros((len(direction), 1)), np.zeros(0)).with_factor(direction, 1.0)
        effect = problem.form(alone).scores(problem.rows.X)
        squares = np.square(effect)
        outputs = np.atleast_1d(sign)
        slopes = np.dot(self.slopes, outputs)
        gain = max(-slopes @ effect, 0)
        curvature = squares @ self.curvatures @ np.square(outputs) + 1e-12
        variance = (slopes * np.dot(self.unweighted, outputs)) @ squares / problem.count

        norms = problem.groups.norms(direction)
        penalty_size = (problem.sizes @ norms).sum() + 1e-300
        freedom = (dimensions @ (norms > 0)).sum() + len(outputs) - 1
        if gain <= CHANCE * (2 * freedom * variance) ** 0.5:
            gain = 0.0

        survival = (2 * gain / 3) ** 1.5 / (curvature**0.5 * penalty_size)
        return Start(survival, (gain / curvature) ** 0.5 * direction, sign)

    def scanned(self) -> Fit:
        """The fit, with the pairs of groups on which its residuals depend the most."""
        pairs = promising_pairs(self.problem, self.slopes, PAIRS)
        return replace(self.fit, promising=pairs, scanned=self.fit.rank)

    def among(self, pairs: np.ndarray, options: SolverOptions) -> Start | None:
        """The best start along the directions that these pairs' blocks of S suggest, if one stands out from chance."""
        if not len(pairs):
            return None
        asymmetric = options.asymmetric and self.fit.rank + 2 <= options.max_rank
        chosen = np.unique(pairs)
        small = self.problem.within(chosen, np.zeros(len(chosen), dtype=bool))
        copies = self.problem.groups.copies(chosen)
        dimensions = self.problem.whitening.dimensions[chosen]
        starts = [
            self.start_along(direction[copies], sign, small, dimensions)
            for pair, places in zip(pairs, np.searchsorted(chosen, pairs), strict=True)
            for direction, sign in self._directions(pair, places, small, asymmetric)
        ]
        highest = max(start.survival for start in starts)
        if not highest > 0:
            return None
        # Two lone columns give equal starts of either sign. Rounding must not choose between them.
        best = next(start for start in starts if start.survival >= highest * (1 - 1e-9))
        factor = np.zeros((len(self.problem.groups.members), best.factor.shape[1]))
        factor[copies] = best.factor
        best = best._replace(factor=factor)
        return self._widened(best) if factor.shape[1] == 1 else best

    def _directions(
        self, pair: np.ndarray, places: np.ndarray, small: Problem, asymmetric: bool
    ) -> Iterator[tuple[np.ndarray, Any]]:
        """The block's extreme eigenvectors, then the halves of the highest one of its part between the two groups.

        small: a problem with few columns, in which the pair's groups have these places.
        """
        groups = self.problem.groups
        whitening = self.problem.whitening
        members = small.groups.members[small.groups.copies(np.unique(places))]
        columns, first_copies = np.unique(members, return_index=True)
        copies = groups.copies(np.unique(pair))[first_copies]
        block, sign = self._block(Strip.of(small.rows.X, small.coding, columns, np.float64), copies)
        values, vectors = _extreme_eigenvectors(block)
        for value, vector, side in zip(values, vectors.T, (-1.0, 1.0), strict=True):
            if abs(value) >= MIN_EIGENVALUE * np.abs(values).max():
                direction = np.zeros((len(groups.members), 1))
                direction[copies, 0] = whitening.weights(vector, copies)
                yield direction, side * sign

        is_left = copies < groups.starts[pair.max()]
        # Between two lone fields, a symmetric factor has no other products.
        if asymmetric and is_left.any() and not is_left.all() and self.problem.field_counts[pair].max() > 1.5:
            halves = np.zeros((len(groups.members), 2))
            _, vectors = _extreme_eigenvectors(block * (is_left[:, None] != is_left))
            for half, own in zip(halves.T, (is_left, ~is_left), strict=True):
                half[copies[own]] = whitening.weights(vectors[own, 1], copies[own]) * 0.5**0.5
            yield halves, sign

    def _block(self, strip: Strip, copies: np.ndarray) -> tuple[np.ndarray, Any]:
        """The whitened block of S, and its sign: for many classes, the mix of them that makes it largest."""
        by_output = (products(strip, strip, slopes) for slopes in self.slopes.T)
        blocks = np.array([self.problem.whitening.of_block(block, copies, copies) for block in by_output])
        if len(blocks) == 1:
            return blocks[0], 1.0
        flat = blocks.reshape(len(blocks), -1)
        sign = np.linalg.eigh(flat @ flat.T)[1][:, -1]
        sign *= np.sign(sign[np.abs(sign).argmax()])
        return np.tensordot(sign, blocks, 1), sign

    def _widened(self, best: Start) -> Start:
        """Take truncated power steps, on more and more groups for as long as that helps."""
        product = self._power_step(best)
        for width in WIDTHS:
            direction = self._truncated(product, width)
            if not direction.any():
                break
            unit = direction[:, None] / np.linalg.norm(direction)
            start = self.start_along(unit, best.sign, self.problem, self.problem.whitening.dimensions)
            if start.survival > best.survival:
                best = start
                product = self._power_step(best)
            elif width > WIDTHS[0]:
                break
        return best

    def _power_step(self, start: Start) -> np.ndarray:
        """S times the factor, with a shift that keeps the steps from swinging."""
        factor = self.problem.groups.by_column(start.factor)[:, 0]
        product = -self._times(factor, np.dot(self.slopes, np.atleast_1d(start.sign)))
        return product + factor * (product @ factor) / np.square(factor).sum() / 2

    def _truncated(self, product: np.ndarray, width: int) -> np.ndarray:
        """A weight for each column, cut down to the copies of its `width` strongest groups."""
        groups = self.problem.groups
        strengths = groups.norms(groups.by_copy(product)) / self.problem.sizes
        kept_groups = np.zeros(len(groups))
        kept_groups[np.argsort(-strengths, kind="stable")[:width]] = 1
        kept_copies = groups.each_copy(kept_groups)
        # A column in several kept groups is shared equally among its copies.
        return kept_copies * groups.by_copy(product / np.maximum(groups.by_column(kept_copies), 1))

    def _times(self, factor: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        """The product -S a, as half the gradient of sum(r * effect of the factor a). factor: a, (columns,)."""
        X = self.problem.rows.X
        coding = self.problem.coding
        scaled = factor * coding.unit
        used = np.flatnonzero(factor)
        narrow = X[:, used]
        linear, squares, products = np.zeros((3, len(factor), 1))
        if not coding.centred:
            linear[:, 0] = X.T @ slopes
        squares[used, 0] = (narrow * narrow).T @ slopes
        products[:, 0] = X.T @ (slopes * (narrow @ scaled[used]))
        sums = Sums(0, slopes.sum(keepdims=True), linear, squares, products, np.zeros((1, 1)))
        return coding.gradient(Form(0, factor, scaled[:, None], np.ones(1)), sums)[:, 1] / 2


def _extreme_eigenvectors(block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest eigenvalue, and their eigenvectors (size, 2)."""
    if len(block) <= 100 or not block.any():
        values, vectors = np.linalg.eigh(block)
        return values[[0, -1]], vectors[:, [0, -1]]
    start = np.random.default_rng(0).normal(size=len(block))
    return eigsh(block, 2, which="BE", v0=start, tol=1e-3)


def best_start(problem: Problem, fit: Fit, enough: float, options: SolverOptions) -> tuple[Fit, Start | None]:
    """Return `fit` with the pairs that were looked at, and the start of the next factor.

    A costly scan is repeated only once the rank has changed, and its pairs give no survival of `enough`.
    """
    residuals = Residuals(problem, fit)
    if fit.scanned >= 0 and scan_cost(problem) > CHEAP_SCAN:
        start = residuals.among(fit.promising, options)
        if fit.scanned == fit.rank or (start and start.survival >= enough):
            return fit, start
    fit = residuals.scanned()
    return fit, residuals.among(fit.promising, options)
