"""The loss L(beta, W_OD) of equation 4.5 on given rows, with a gradient that costs O(nonzeros x rank)."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from fhim.model.coding import Coding, Form, Matrix, Sums
from fhim.model.losses import Loss
from fhim.model.penalty import Groups

ALL_COLUMNS = slice(None)


@dataclass(frozen=True)
class Fit:
    """The unknowns of equation 4.5, and what a solver needs to continue from them."""

    intercept: float
    weights: np.ndarray
    """(copies, 1 + rank), on standardised columns: beta, then each factor a_k."""
    signs: np.ndarray
    converged: bool = True
    promising: np.ndarray = field(default_factory=lambda: np.empty((0, 2), dtype=np.intp))
    """Pairs of groups from which the next factor may start."""
    scanned: int = -1
    """The rank at which those were picked."""

    @property
    def rank(self) -> int:
        return len(self.signs)

    def with_factor(self, factor: np.ndarray, sign: float) -> "Fit":
        return replace(self, weights=np.column_stack([self.weights, factor]), signs=np.append(self.signs, sign))

    def pruned(self) -> "Fit":
        """The same fit without the factors that are zero."""
        nonzero = self.weights[:, 1:].any(axis=0)
        return replace(self, weights=self.weights[:, np.r_[True, nonzero]], signs=self.signs[nonzero])


class Labelled(NamedTuple):
    """Rows with a target and a weight each."""

    X: Matrix
    targets: np.ndarray
    weights: np.ndarray


class Block:
    """Rows in memory, with the columns where factors may lie cut out and squared once for many gradients."""

    def __init__(self, rows: Labelled, crossed: np.ndarray | slice = ALL_COLUMNS, everywhere: bool = False) -> None:
        """crossed: those columns. everywhere: take the factors' gradient on the other columns too."""
        if isinstance(crossed, np.ndarray) and len(crossed) == rows.X.shape[1]:
            crossed = ALL_COLUMNS
        self.rows = rows
        self.crossed = crossed
        self.everywhere = everywhere
        narrow = rows.X if crossed is ALL_COLUMNS else rows.X[:, crossed]
        self.narrow = narrow
        if sparse.issparse(narrow):
            self.squares = sparse.csr_array((narrow.data**2, narrow.indices, narrow.indptr), narrow.shape)
        else:
            self.squares = narrow * narrow

    def sums(self, form: Form, loss: Loss) -> Sums:
        X, targets, weights = self.rows
        rank = len(form.signs)

        scores = X @ form.linear + form.constant
        if rank:
            factors = form.factors[self.crossed]
            projections = self.narrow @ factors
            scores += np.square(projections) @ form.signs - self.squares @ (np.square(factors) @ form.signs)

        losses, slopes = loss.terms(scores, targets)
        slopes *= weights

        columns = np.zeros((X.shape[1], 2 + rank))
        columns[:, 0] = X.T @ slopes
        if rank:
            projections *= slopes[:, None]
            columns[self.crossed, 1] = self.squares.T @ slopes
            if self.everywhere:
                columns[:, 2:] = X.T @ projections
            else:
                columns[self.crossed, 2:] = self.narrow.T @ projections
        return Sums(losses @ weights, slopes.sum(), columns)


@dataclass(frozen=True)
class Objective:
    """The mean loss in equation 4.5, as a function of a `Fit`. A subclass says where the rows are."""

    loss: Loss
    coding: Coding
    groups: Groups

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
        return self.coding.form(fit.intercept, self.groups.by_column(fit.weights), fit.signs)

    def sums(self, form: Form) -> Sums:
        raise NotImplementedError

    def evaluate(self, intercept: float, weights: np.ndarray, signs: np.ndarray) -> tuple[float, float, np.ndarray]:
        """The loss, and its gradients by the intercept and by the weights."""
        form = self.coding.form(intercept, self.groups.by_column(weights), signs)
        sums = self.sums(form)
        return sums.loss, sums.slope, self.groups.by_copy(self.coding.gradient(form, sums))


@dataclass(frozen=True)
class Problem(Objective):
    """An objective whose rows are in memory."""

    rows: Labelled
    """Their weights sum to 1."""
    count: float
    """How many rows those weights stand for."""
    threads: int = 1
    tally: Counter[str] = field(default_factory=Counter)
    """Counts the rows that have been processed. Problems made from this one share it."""
    block: Block | None = None

    def sums(self, form: Form) -> Sums:
        self.tally["rows"] += len(self.rows.targets)
        block = self.block or Block(self.rows, np.flatnonzero(form.factors.any(axis=1)), everywhere=True)
        return block.sums(form, self.loss)

    def slopes(self, fit: Fit) -> np.ndarray:
        """The derivative of each row's loss by its score, before the row's weight."""
        scores = self.form(fit).scores(self.rows.X)
        return self.loss.terms(scores, self.rows.targets)[1]

    def within(self, chosen: np.ndarray, crossed: np.ndarray) -> "Problem":
        """The problem on the chosen groups alone. crossed: a mask of those among them on which factors may lie."""
        groups, columns = self.groups.take(chosen)
        rows = self.rows._replace(X=self.rows.X[:, columns])
        block = Block(rows, np.unique(groups.members[groups.each_copy(crossed)]))
        return replace(self, coding=self.coding.take(columns), groups=groups, rows=rows, block=block)

    def reweighed(self, counts: np.ndarray) -> "Problem":
        """The same rows with other weights, such as a fold's. The matrix is not copied."""
        return replace(self, rows=self.rows._replace(weights=counts / counts.sum()), count=float(counts.sum()))

    def empty(self) -> Fit:
        """The fit with no factor, and every weight at zero."""
        return Fit(0.0, np.zeros((len(self.groups.members), 1)), np.zeros(0))


def pose(rows: Labelled, loss: Loss, groups: Groups, coding: Coding, threads: int = 1) -> Problem:
    """Make a problem of rows whose weights are counts."""
    count = float(rows.weights.sum())
    return Problem(loss, coding, groups, rows._replace(weights=rows.weights / count), count, threads)
