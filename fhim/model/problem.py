"""The problem that the solvers see: the rows, whitened within each group, with their loss and penalty.

Among correlated columns the gradient's noise lies along a few strong directions, and drowns an interaction along any
other. The group also has fewer dimensions than columns, so chance explains less than its size suggests.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fhim.model.coding import Coding, Form, Groups, Matrix, Sums
from fhim.model.fit import Fit, Loss, flipped, mixed

RIDGE = 1.0
"""Directions with less variance than this are raised only in part."""
ABOVE_CHANCE = 1.25
"""A group is whitened if its largest variance is this many times that of independent columns."""
MAX_COLUMNS = 512
ALL_COLUMNS = slice(None)
UNCOPIED_WORK = 800_000
"""OpenBLAS reads both matrices in place for a product of under a million multiplications."""


class Whitening(NamedTuple):
    """A change of basis within each group, under which its columns are nearer to independent."""

    matrix: sparse.csr_array | None
    """The change of basis, (copies, copies): symmetric, with a block for each group. None if no group needs it."""
    dimensions: np.ndarray
    """The number of independent columns whose noise each whitened group's resembles, (groups,)."""
    spreads: np.ndarray
    """The deviation along each group's strongest direction before the change, (groups,)."""
    covariance: sparse.csr_array
    """The covariance within the groups before the change, (copies, copies)."""

    def of_block(self, block: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Products between two sets of copies, in the new basis."""
        if self.matrix is None:
            return block
        return self.matrix[left][:, left] @ block @ self.matrix[right][:, right]

    def weights(self, direction: np.ndarray, copies: np.ndarray) -> np.ndarray:
        """A direction in the new basis, as weights of the copies with a length of 1."""
        weights = direction if self.matrix is None else self.matrix[copies][:, copies] @ direction
        return weights / (np.linalg.norm(weights) + 1e-300)


def _whitening(problem: "Problem") -> Whitening:
    """Whiten the groups of several fields whose columns are correlated beyond chance."""
    X, _, shares = problem.rows
    groups = problem.groups
    dimensions = np.square(problem.sizes)
    candidates = np.flatnonzero((problem.field_counts > 1.5) & (groups.sizes <= MAX_COLUMNS))
    if len(candidates) and sparse.issparse(X):
        X = X.tocsc()
    spreads = np.ones(len(groups))
    matrix = sparse.eye_array(len(groups.members), format="lil")
    covariances = matrix.copy()
    for group in candidates.tolist():
        own = slice(groups.starts[group], groups.starts[group] + groups.sizes[group])
        columns = groups.members[own]
        values = X[:, columns]
        mean = shares @ values
        unit = problem.coding.unit[columns]
        covariance = ((values.T * shares) @ values - np.outer(mean, mean)) * np.outer(unit, unit)
        variances, directions = np.linalg.eigh(covariance)
        by_chance = (1 + (len(columns) / problem.count) ** 0.5) ** 2
        if variances[-1] < ABOVE_CHANCE * by_chance:
            continue
        # The scale gives the sum of squared noise the mean and the variance of a chi-squared (Satterthwaite).
        evened = variances / (variances + RIDGE)
        scale = evened.sum() / np.square(evened).sum()
        dimensions[group] = scale * evened.sum()
        spreads[group] = variances[-1] ** 0.5
        matrix[own, own] = (directions * np.sqrt(scale / (variances + RIDGE))) @ directions.T
        covariances[own, own] = covariance
    return Whitening(matrix.tocsr() if spreads.max() > 1 else None, dimensions, spreads, covariances.tocsr())


class Labelled(NamedTuple):
    X: Matrix
    targets: np.ndarray
    weights: np.ndarray


class RowBlock:
    """Rows in memory, with the columns where factors may lie cut out and squared once for many gradients."""

    def __init__(self, rows: Labelled, loss: Loss, crossed: np.ndarray | None = None) -> None:
        """Cut out the `crossed` columns, which by default are all."""
        self.rows = rows
        self.loss = loss
        self.crossed = ALL_COLUMNS if crossed is None or len(crossed) == rows.X.shape[1] else crossed
        narrow = rows.X if self.crossed is ALL_COLUMNS else rows.X[:, crossed]
        self.narrow = narrow
        if sparse.issparse(narrow):
            self.squares = sparse.csr_array((narrow.data**2, narrow.indices, narrow.indptr), narrow.shape)
        else:
            self.squares = narrow * narrow

    def sums(self, form: Form) -> Sums:
        """The block's `Sums`. Per-row values are held as (few, rows), in which NumPy is several times as quick."""
        X, targets, weights = self.rows
        rank = len(form.signs)
        outputs = self.loss.outputs

        scores = form.linear_scores(X).T
        if rank:
            factors = form.factors[self.crossed]
            projections = factors.T @ self.narrow.T
            squared = np.square(projections)
            scores = scores + form.signs.T @ squared - (np.square(factors) @ form.signs).T @ self.squares.T

        losses, slopes = self.loss.terms(scores.T, targets)
        vectors = np.empty((outputs + rank, len(weights)))
        slopes = np.multiply(slopes.T, weights, out=vectors[:outputs])
        squares = np.zeros((X.shape[1], outputs))
        by_signs = np.zeros((rank, outputs))
        if rank:
            squares[self.crossed] = (slopes @ self.squares).T
            np.multiply(projections, form.signs.reshape(rank, outputs).dot(slopes), out=vectors[outputs:])
            by_signs = squared @ slopes.T
        both = _inner_products(X, vectors)
        return Sums(losses @ weights, slopes.sum(axis=1), both[:, :outputs], squares, both[:, outputs:], by_signs)


def _inner_products(X: Matrix, vectors: np.ndarray) -> np.ndarray:
    """The inner products (columns, vectors) of X's columns with each of (vectors, rows).

    BLAS copies a large matrix before it multiplies it, which for so few vectors takes most of the time.
    """
    width = UNCOPIED_WORK // max(vectors.size, 1)
    if sparse.issparse(X) or not X.flags.f_contiguous or not 4 <= width < X.shape[1]:
        return (vectors @ X).T
    return np.hstack([vectors @ X[:, start : start + width] for start in range(0, X.shape[1], width)]).T


@dataclass(frozen=True)
class Problem:
    """The mean loss in equation 4.5, as a function of a `Fit`."""

    loss: Loss
    coding: Coding
    groups: Groups
    rows: Labelled
    """The rows in memory, whose weights sum to 1."""
    count: float
    """How many rows those weights stand for."""
    threads: int = 1
    tally: Counter[str] = field(default_factory=Counter)
    """Counts the rows that have been processed. Problems made from this one share it."""
    sums: Callable[[Form], Sums] | None = None
    """Gives the sums over a block that is already cut out, or over streamed rows. By default they are over `rows`."""
    cache: dict[Any, Any] = field(default_factory=dict)
    """Results that depend on the columns alone, and not on the rows' weights."""

    whitening = cached_property(_whitening)

    @cached_property
    def sizes(self) -> np.ndarray:
        """What a group's penalty is multiplied by: the root of its number of columns, counted by their variances."""
        return np.sqrt(np.maximum(self.groups.sums(self.coding.variance[self.groups.members]), 1))

    @cached_property
    def field_counts(self) -> np.ndarray:
        """The number of fields in each group."""
        fields = self.coding.fields
        field_sizes = np.bincount(fields)[fields]
        return self.groups.sums(1 / field_sizes[self.groups.members])

    def form(self, fit: Fit) -> Form:
        fit = fit.symmetric()
        return self.coding.form(fit.intercept, self.groups.by_column(fit.weights), fit.signs)

    def evaluate(self, fit: Fit) -> tuple[float, np.ndarray, np.ndarray]:
        """The loss, and its gradients by `fit.unpenalised` and by the weights."""
        form = self.form(fit)
        sums_of = self.sums or RowBlock(self.rows, self.loss, np.flatnonzero(form.factors.any(axis=1))).sums
        sums = sums_of(form)
        self.tally["rows"] += int(self.count)
        by_weights = self.groups.by_copy(self.coding.gradient(form, sums))
        if fit.sides.any():
            by_weights[:, fit.outputs :] = mixed(by_weights[:, fit.outputs :], fit.sides)
        if not fit.has_many_classes:
            return sums.loss, sums.slope, by_weights

        by_signs = flipped(self.coding.sign_gradient(form, sums), fit.sides)
        by_signs = (by_signs + by_signs[fit.partners]) / 2  # two halves share one sign
        by_signs -= fit.signs * (by_signs * fit.signs).sum(axis=1, keepdims=True)  # and it keeps its length
        return sums.loss, np.concatenate([sums.slope, by_signs.ravel()]), by_weights

    def slopes(self, fit: Fit) -> np.ndarray:
        """The derivative of each row's loss by its scores, before the row's weight: (rows, outputs)."""
        scores = self.form(fit).scores(self.rows.X)
        return self.loss.terms(scores, self.rows.targets)[1].reshape(len(scores), -1)

    def within(self, chosen: np.ndarray, crossed: np.ndarray) -> "Problem":
        """The problem on the chosen groups alone. crossed: a mask of those among them on which factors may lie."""
        groups, columns = self.groups.take(chosen)
        rows = self.rows._replace(X=self.rows.X[:, columns])
        block = RowBlock(rows, self.loss, np.unique(groups.members[groups.each_copy(crossed)]))
        return replace(self, coding=self.coding.take(columns), groups=groups, rows=rows, sums=block.sums, cache={})

    def narrowed(self, fit: Fit, active: np.ndarray) -> tuple["Problem", Fit, np.ndarray]:
        """The problem and the fit on the groups that have an `active` part, (groups, parts), and their copies."""
        chosen = np.flatnonzero(active.any(axis=1))
        copies = self.groups.copies(chosen)
        smaller = self.within(chosen, crossed=active[chosen, fit.outputs :].sum(axis=1) > 0)
        return smaller, replace(fit, weights=fit.weights[copies]), copies

    def empty(self) -> Fit:
        """The fit with no factor, and every weight at zero."""
        shape = self.loss.shape
        weights = np.zeros((len(self.groups.members), self.loss.outputs))
        return Fit(np.zeros(shape) if shape else 0.0, weights, np.zeros((0, *shape)))


def pose(rows: Labelled, loss: Loss, groups: Groups, coding: Coding, threads: int = 1) -> Problem:
    """Make a problem of rows whose weights are counts."""
    count = float(rows.weights.sum())
    return Problem(loss, coding, groups, rows._replace(weights=rows.weights / count), count, threads)
