"""An additive model of many rows, and what a product of two features adds to it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from math import prod
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import logit

from data_pipeline.dataset.records import Rows
from data_pipeline.dataset.schema import MISSING, Schema
from t2g.tasks import task_of

MAX_FEATURES = 600
MAX_LEVELS = 64
QUANTILES = 24
MAX_WAVES = 6
FUNCTIONS = 400
"""Those of the basis, unless that leaves a feature fewer than two."""
ROWS_AT_ONCE = 4096
RIDGE = 4.0
"""An effect's prior deviation is 0.5, in log-odds or in deviations of the target."""
SMOOTHNESS = 20.0
"""The prior precision of the step in a number's factor from one level to the next."""
SWEEPS = 4
ROUNDS = 4
EXACT_ROUNDS = 40
PENALTY = 2.0
"""What a product pays in log-likelihood for each degree of freedom. Of two nested columns, the coarser then wins."""
Features = tuple[int, int]


class Product(NamedTuple):
    """A term of two features."""

    gain: float
    """In log-likelihood, less the penalty."""
    features: Features
    values: np.ndarray
    """The term in each cell."""


def gram(functions: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weighted products of some functions, (rows, any). A matrix times its own transpose takes half the work."""
    total = np.zeros((functions.shape[1],) * 2)
    for sign in (1, -1):
        rows = np.flatnonzero(sign * weights > 0)
        for some in np.array_split(rows, 1 + len(rows) // ROWS_AT_ONCE):
            block = functions[some]
            block *= np.sqrt(sign * weights[some, None], dtype=np.float32)
            total += sign * (block.T @ block)
    return total


@dataclass(frozen=True)
class Projection:
    """Weighted least squares on many rows, in single precision."""

    functions: np.ndarray
    weights: np.ndarray
    whitening: np.ndarray
    """The matrix that makes the functions orthonormal."""
    terms: tuple[np.ndarray, ...] = ()
    """Further functions, which are orthonormal already."""
    coordinates: dict[Features, np.ndarray] = field(default_factory=dict)
    """What `of_cells` has found for the functions."""

    @classmethod
    def of(cls, functions: np.ndarray, weights: np.ndarray) -> "Projection":
        products = gram(functions, weights)
        factor = np.linalg.cholesky(products + np.diag(1 + 1e-4 * products.diagonal()))
        return cls(functions, weights, np.linalg.inv(factor).astype(np.float32))

    def beside(self, terms: Iterable[np.ndarray]) -> "Projection":
        """The projection on these terms as well. They are `residuals` already."""
        for term in terms:
            term = self.beyond_terms(term)
            self = replace(self, terms=(*self.terms, term / np.sqrt(self.weights @ term**2 + 1e-30)))
        return self

    def residuals(self, values: np.ndarray) -> np.ndarray:
        sums = (self.weights * values).astype(np.float32) @ self.functions
        return self.beyond_terms(values - self.functions @ (self.whitening.T @ (self.whitening @ sums)))

    def beyond_terms(self, residuals: np.ndarray) -> np.ndarray:
        """`residuals`, for values in which the functions have no part."""
        weighted = self.weights * residuals
        return residuals - sum((weighted @ term) * term for term in self.terms)

    def of_cells(self, pair: Features, cells: np.ndarray, size: int) -> np.ndarray:
        """The coordinates of the indicator of each of a pair's cells, (functions and terms, size)."""
        entries = self.weights.astype(np.float32), cells, np.arange(len(cells) + 1)
        by_cell = sparse.csc_array(entries, (size, len(cells)))
        if pair not in self.coordinates:
            self.coordinates[pair] = self.whitening @ (by_cell @ self.functions).T
        return np.vstack([self.coordinates[pair], *(by_cell @ term for term in self.terms)], dtype=np.float32)


class AdditiveFit:
    """An effect for each code of each feature, fitted by backfitting. The target has one output."""

    def __init__(self, schema: Schema, rows: Rows, columns: Iterable[int]) -> None:
        """columns: the most important first, in case there are too many."""
        self.schema = schema
        self.column_of = schema.column_of
        self.rows = rows
        of_columns = (np.flatnonzero(self.column_of == column).tolist() for column in columns)
        self.features = sorted(islice(chain.from_iterable(of_columns), MAX_FEATURES))
        self.entries = {i: i for i in self.features} | {i: entries.start for i, entries in schema.lists.items()}
        """Where each feature's code stands in a row. A list has that of its first value."""
        codes = dict(zip(self.entries, rows.codes.T[list(self.entries.values())], strict=True))
        self.levels_by_code = {i: self._levels_by_code(i, codes[i]) for i in self.features}
        self.levels = {i: own.astype(np.uint8)[codes[i]] for i, own in self.levels_by_code.items()}
        self.sizes = {i: int(own.max()) + 1 for i, own in self.levels_by_code.items()}

        self.task = task_of(schema.target)
        self.outputs = self.task.prior().numpy() + rows.numbers @ schema.offset_factors / self.task.output_unit
        if self.task.classes:  # the rows may favour the rarer one
            self.outputs += logit(rows.target.mean().clip(1e-6, 1 - 1e-6)) - self.task.prior().item()
        self._backfit([codes[i] for i in self.features])
        residuals, self.weights = self._derivatives()
        self.functions, self.starts = self._basis()
        self.projection = Projection.of(self.functions, self.weights)
        self.response = self.projection.residuals(residuals / self.weights)
        """What Newton's step would add to each row's output. Its variance is 1 / its weight."""

    def _levels_by_code(self, feature: int, codes: np.ndarray) -> np.ndarray:
        """A number's quantile, or a category's rank by count. Its rarest codes share the last level."""
        counts = np.bincount(codes, minlength=self.schema.features[feature].codes)
        present = int(np.count_nonzero(counts))
        if not self.schema.features[feature].has_number:
            return np.argsort(np.argsort(-counts, kind="stable")).clip(max=min(MAX_LEVELS - 1, present))
        sums = np.bincount(codes, self.rows.numbers[:, self.schema.numeric.index(feature)], len(counts))
        order = np.argsort(sums / counts.clip(1), kind="stable")
        # A very common value leaves levels for the others, and each of a few values has its own.
        shares = counts[order].clip(max=2 * len(codes) // QUANTILES if present > QUANTILES else 1)
        quantiles = ((np.cumsum(shares) - shares / 2) * QUANTILES // shares.sum())[np.argsort(order)]
        quantiles[MISSING] = -1
        return np.unique(quantiles, return_inverse=True)[1]

    def _derivatives(self) -> tuple[np.ndarray, np.ndarray]:
        """The residuals and their weights: the log-likelihood's first and second derivatives by the outputs."""
        slopes, curvatures = (each[:, 0] for each in self.task.derivatives(self.outputs[:, None], self.rows.target))
        dispersion = max(slopes @ slopes / curvatures.sum(), 1e-6)
        return -slopes / dispersion, curvatures.clip(1e-6) / dispersion

    def _backfit(self, by_feature: list[np.ndarray]) -> None:
        effects = [np.zeros(codes.max() + 1) for codes in by_feature]
        for _ in range(SWEEPS):
            residuals, weights = self._derivatives()
            for codes, own in zip(map(np.intp, by_feature), effects, strict=True):
                step = (np.bincount(codes, residuals) - RIDGE * own) / (np.bincount(codes, weights) + RIDGE)
                step = step.clip(-1, 1)
                own += step
                change = step[codes]
                self.outputs += change
                residuals -= weights * change

    def _basis(self) -> tuple[np.ndarray, np.ndarray]:
        """A few centred functions of each feature and then a constant, (rows, any); and where each feature's start."""
        count = len(self.weights)
        budget = min(max(FUNCTIONS, 2 * len(self.features)), count // 20)
        tables: dict[int, np.ndarray] = {}
        for feature in sorted(self.features, key=self.sizes.__getitem__):
            shares = np.bincount(self.levels[feature], minlength=self.sizes[feature]) / count
            most = budget // (len(self.features) - len(tables))
            table = np.eye(len(shares))[np.argsort(-shares, kind="stable")[: max(1, np.count_nonzero(shares) - 1)]]
            if self.schema.features[feature].has_number and len(table) > most:
                waves = np.cos(np.outer(1 + np.arange(MAX_WAVES), np.linspace(0, np.pi, len(shares))))
                table = np.r_[table[: (shares > 0.2).sum()], waves]
            table = table[: max(1, most)]
            tables[feature] = (table.T - table @ shares).astype(np.float32)
            budget -= len(table)
        starts = np.cumsum([0, *(tables[feature].shape[1] for feature in self.features)])
        functions = np.ones((count, starts[-1] + 1), np.float32)
        for first in range(0, count, ROWS_AT_ONCE):
            some = slice(first, first + ROWS_AT_ONCE)
            blocks = [tables[feature].take(self.levels[feature][some], axis=0) for feature in self.features]
            np.concatenate(blocks, axis=1, out=functions[some, :-1])
        return functions, starts

    def pairs_of(self, columns: Sequence[int]) -> list[Features]:
        """The pairs of features of two columns."""
        left, right = ([i for i in self.features if self.column_of[i] == column] for column in columns)
        return [(i, j) for i in left for j in right]

    def cells(self, pair: Features, rows: Rows | None = None) -> np.ndarray:
        """Each row's cell in the table of two features' levels. rows: by default those that are fitted."""
        left, right = (self.levels_by_code[i][rows.codes[:, self.entries[i]]] if rows else self.levels[i] for i in pair)
        return left.astype(np.intp) * self.sizes[pair[1]] + right

    def on_rows(self, term: Product, rows: Rows | None = None) -> np.ndarray:
        """A product's value on each row. rows: by default those that are fitted."""
        return term.values[self.cells(term.features, rows)]

    def product(
        self, pair: Features, response: np.ndarray, weights: np.ndarray, beside: Projection | None = None
    ) -> Product:
        """Fit a product of two features' factors, beside their own effects, by alternating least squares.

        beside: what may move too. The effects of related features have taken over part of a real term.
        """
        cells = self.cells(pair)
        shape = self.sizes[pair[0]], self.sizes[pair[1]]
        sums, totals = (np.bincount(cells, each, prod(shape)).reshape(shape) for each in (weights * response, weights))
        shared = beside.of_cells(pair, cells, sums.size) if beside else np.empty((0, sums.size), np.float32)

        right = np.linalg.svd(sums / np.sqrt(totals + RIDGE))[2][0] / np.sqrt(totals.sum(axis=0) + RIDGE)
        left_penalty, right_penalty = map(self._penalty, pair)
        by_column = np.zeros_like(right)
        targets = sums
        for _ in range(EXACT_ROUNDS if beside else ROUNDS):
            right = _standardised(right, totals.sum(axis=0))
            by_row, left, left_freedom = _lines(targets - totals * by_column, totals, right, left_penalty)
            left = _standardised(left, totals.sum(axis=1))
            by_column, right, right_freedom = _lines(targets.T - totals.T * by_row, totals.T, left, right_penalty)
            values = np.outer(left, right) + by_row[:, None] + by_column
            targets = sums + (shared @ values.ravel().astype(np.float32) @ shared).reshape(shape)
        gain = ((sums + targets - totals * values) * values).sum() / 2
        return Product(float(gain - PENALTY * (left_freedom + right_freedom)), pair, values.ravel())

    def _penalty(self, feature: int) -> np.ndarray:
        """The prior precision of a factor. A number's neighbouring levels are alike, which tells where rows are few."""
        identity = np.eye(self.sizes[feature])
        differences = np.diff(identity[1:], axis=0) * self.schema.features[feature].has_number  # level 0 is missing
        return RIDGE * identity + SMOOTHNESS * differences.T @ differences


def _lines(
    sums: np.ndarray, weights: np.ndarray, factor: np.ndarray, penalty: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """Fit each row of a table by a line in the columns' factor: the intercepts, the slopes, and their freedom."""
    totals = weights.sum(axis=1) + 1e-9
    means = weights @ factor / totals
    curvatures = weights @ factor**2 - totals * means**2
    covariance = np.linalg.inv(np.diag(curvatures) + penalty)
    slopes = covariance @ (sums @ factor - sums.sum(axis=1) * means)
    return sums.sum(axis=1) / totals - slopes * means, slopes, curvatures @ covariance.diagonal()


def _standardised(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    shares = weights / (weights.sum() + 1e-30)
    values = values - shares @ values
    return values / np.sqrt(shares @ values**2 + 1e-30)
