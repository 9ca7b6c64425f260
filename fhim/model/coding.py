"""Standardised columns, by algebra on the weights, so that a sparse matrix stays sparse.

The model is f = b + Z beta + sum_k s_k [(Z a_k)^2 - sum_f (Z_f a_kf)^2], where Z = (X - mean) * unit. A field f is one
column, or the levels of one category, of which a row has one at most. No field interacts with itself.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

Matrix = Any
"""A NumPy array or a SciPy CSR array, (rows, columns)."""
PRIOR_ROWS = 20
"""A level is scaled as if it had this many more rows, which holds a seldom one back."""


class Form(NamedTuple):
    """The same model on X: constant + X linear + sum_k s_k [(X t_k)^2 - X^2 t_k^2]."""

    constant: float
    linear: np.ndarray
    factors: np.ndarray
    """t, (columns, rank)."""
    signs: np.ndarray

    def scores(self, X: Matrix) -> np.ndarray:
        used = np.flatnonzero(self.factors.any(axis=1))
        crossed, factors = X[:, used], self.factors[used]
        pairs = np.square(crossed @ factors) - (crossed * crossed) @ np.square(factors)
        return self.constant + X @ self.linear + pairs @ self.signs


class Sums(NamedTuple):
    """Over rows, with r the derivative of a row's weighted loss by its score."""

    loss: float
    slope: float
    """sum(r)."""
    columns: np.ndarray
    """(columns, 2 + rank): X'r, then (X^2)'r, then X'(r * X t_k) for each factor."""


@dataclass(frozen=True)
class Coding:
    mean: np.ndarray
    unit: np.ndarray
    """0 for a constant column."""
    variance: np.ndarray
    """Of each column of Z."""
    fields: np.ndarray

    @classmethod
    def of(cls, X: Matrix, weights: np.ndarray, fields: np.ndarray | None = None) -> "Coding":
        """weights: of the rows, as counts."""
        shares, fields = weights / weights.sum(), np.arange(X.shape[1]) if fields is None else fields
        mean = X.T @ shares
        if sparse.issparse(X):
            square = (X * X).T @ shares
            variance = np.where(square - mean**2 > 1e-12 * square, square - mean**2, 0)
        else:
            variance = np.zeros_like(mean)
            for i in range(0, len(X), 256):
                variance += shares[i : i + 256] @ np.square(X[i : i + 256] - mean)
            variance = np.where(variance > np.square(1e-13 * mean), variance, 0)
        spread = np.where(np.bincount(fields)[fields] > 1, mean + PRIOR_ROWS / weights.sum(), variance)
        unit = np.divide(1, np.sqrt(spread), out=np.zeros_like(mean), where=spread > 0)
        return cls(mean, unit, variance * unit**2, fields)

    def take(self, columns: np.ndarray) -> "Coding":
        return Coding(self.mean[columns], self.unit[columns], self.variance[columns], self.fields[columns])

    @cached_property
    def centred(self) -> bool:
        return not self.mean.any()

    @cached_property
    def _membership(self) -> tuple[sparse.csr_array, np.ndarray]:
        places = np.unique(self.fields, return_inverse=True)[1]
        return sparse.csr_array((np.ones(len(places)), (places, np.arange(len(places))))), places

    def _other_fields(self, values: np.ndarray) -> np.ndarray:
        """For each column, the sum of values (columns, rank) over all fields but its own."""
        membership, places = self._membership
        return values.sum(axis=0) - (membership @ values)[places]

    def form(self, intercept: float, weights: np.ndarray, signs: np.ndarray) -> Form:
        """weights: (columns, 1 + rank), beta and the factors."""
        scaled = weights * self.unit[:, None]
        linear, factors = scaled[:, 0], scaled[:, 1:]
        if self.centred:
            return Form(intercept, linear, factors, signs)
        shifts = (factors * self._other_fields(factors * self.mean[:, None])) @ signs
        return Form(intercept + self.mean @ (shifts - linear), linear - 2 * shifts, factors, signs)

    def gradient(self, form: Form, sums: Sums) -> np.ndarray:
        """By the weights that gave `form`. For a factor it is right wherever `sums` has that column's products."""
        plain, squares, factors = sums.columns[:, :1], sums.columns[:, 1:2], form.factors
        crossed = sums.columns[:, 2:] - factors * squares
        if not self.centred:
            mean = self.mean[:, None]
            crossed -= mean * self._other_fields(factors * plain)
            plain = plain - sums.slope * mean
            crossed -= plain * self._other_fields(factors * mean)
        return np.concatenate([plain, crossed * (2 * form.signs)], axis=1) * self.unit[:, None]
