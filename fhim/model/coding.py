"""How columns are coded and grouped, and the penalties on those groups.

The model is f = b + Z beta + sum_k s_k [(Z a_k)^2 - sum_f (Z_f a_kf)^2], where Z = (X - mean) * unit. The last term is
z' W_OD z, with the W_OD of the paper's equation 4.7. A field f is one column, or the levels of one category, of which a
row has one at most. No field interacts with itself. With many classes, b, beta and s_k have a last axis of classes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fhim.model.fit import flipped, mixed

Matrix = Any
"""A NumPy array or a SciPy CSR array, (rows, columns)."""
PRIOR_ROWS = 20
"""A level is scaled as if it had this many more rows, which holds a rare one back."""
WIDE = 128
EXCLUDED = 1e30
"""A threshold that keeps a group at zero."""


def interaction_matrix(factors: np.ndarray, signs: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """Equation 4.7, with a sign for each factor: W_OD = sum_k s_k a_k a_k', with its diagonal set to zero.

    factors: (columns, rank), symmetric and already summed over the groups. signs: (rank,), or (rank, classes).
    sides: those of the fit that they came from. Products that cancel between its halves are then exactly zero.
    Returns (columns, columns), or (classes, columns, columns).
    """
    halves = mixed(factors, sides)
    partners = halves[:, np.arange(len(sides)) + sides]
    matrix = (halves * flipped(signs, sides).T[..., None, :]) @ partners.T
    diagonal = np.arange(len(factors))
    matrix[..., diagonal, diagonal] = 0
    return matrix


class Form(NamedTuple):
    """The model on the raw columns X: constant + X linear + sum_k s_k [(X t_k)^2 - X^2 t_k^2]."""

    constant: Any
    linear: np.ndarray
    factors: np.ndarray
    """The factors t, (columns, rank)."""
    signs: np.ndarray

    def linear_scores(self, X: Matrix) -> np.ndarray:
        """Each row's score without the factors. Few columns of a wide matrix are in use, and the rest are not read."""
        if X.shape[1] >= WIDE and isinstance(X, np.ndarray):
            used = np.flatnonzero(self.linear.reshape(X.shape[1], -1).any(axis=1))
            if len(used) * 8 < X.shape[1]:
                return X[:, used] @ self.linear[used] + self.constant
        return X @ self.linear + self.constant

    def scores(self, X: Matrix) -> np.ndarray:
        """Each row's score. It takes x' W_OD x from the factors, and never builds the matrix of equation 4.7."""
        used = np.flatnonzero(self.factors.any(axis=1))
        crossed = X[:, used]
        factors = self.factors[used]
        diagonal = (crossed * crossed) @ (np.square(factors) @ self.signs)
        return self.linear_scores(X) + np.square(crossed @ factors) @ self.signs - diagonal


class Sums(NamedTuple):
    """The sums over rows that give the loss and its gradient. r is the derivative of a row's loss by its scores."""

    loss: Any
    slope: np.ndarray
    """The sum of r, (outputs,)."""
    linear: np.ndarray
    """The product X'r, (columns, outputs)."""
    squares: np.ndarray
    """The product (X^2)'r, (columns, outputs)."""
    products: np.ndarray
    """The products X'(r s_k * X t_k), (columns, rank)."""
    projections: np.ndarray
    """The products ((X t_k)^2)'r, (rank, outputs)."""

    @classmethod
    def zeros(cls, form: Form) -> "Sums":
        columns, rank = form.factors.shape
        outputs = np.size(form.constant)
        shapes = [(), (outputs,), (columns, outputs), (columns, outputs), (columns, rank), (rank, outputs)]
        return cls(*map(np.zeros, shapes))


def _variance(X: Matrix, shares: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Each column's variance, with 0 where it is no more than rounding error."""
    if sparse.issparse(X):
        mean_square = (X * X).T @ shares
        variance = mean_square - mean**2
        return np.where(variance > 1e-12 * mean_square, variance, 0)
    centred = X - mean
    variance = shares @ np.square(centred, out=centred)
    return np.where(variance > np.square(1e-13 * mean), variance, 0)


@dataclass(frozen=True)
class Coding:
    """How each column is standardised, and the field that it belongs to. Each array is (columns,)."""

    mean: np.ndarray
    unit: np.ndarray
    """What a centred column is multiplied by. It is 0 for a constant column."""
    variance: np.ndarray
    """The variance of each column of Z."""
    fields: np.ndarray

    @classmethod
    def of(cls, X: Matrix, weights: np.ndarray, fields: np.ndarray | None = None) -> "Coding":
        """Fit it to rows whose `weights` are counts. By default each column is a field."""
        if fields is None:
            fields = np.arange(X.shape[1])
        shares = weights / weights.sum()
        mean = X.T @ shares
        variance = _variance(X, shares, mean)
        is_level = np.bincount(fields)[fields] > 1
        squared_scale = np.where(is_level, mean + PRIOR_ROWS / weights.sum(), variance)
        unit = np.divide(1, np.sqrt(squared_scale), out=np.zeros_like(mean), where=squared_scale > 0)
        return cls(mean, unit, variance * unit**2, fields)

    def take(self, columns: np.ndarray) -> "Coding":
        return Coding(self.mean[columns], self.unit[columns], self.variance[columns], self.fields[columns])

    @cached_property
    def centred(self) -> bool:
        return not self.mean.any()

    @cached_property
    def _membership(self) -> tuple[sparse.csr_array, np.ndarray]:
        """The matrix (fields, columns) that sums each field's columns, and each column's row in it."""
        field_of = np.unique(self.fields, return_inverse=True)[1]
        columns = np.arange(len(field_of))
        return sparse.csr_array((np.ones(len(field_of)), (field_of, columns))), field_of

    def _other_fields(self, values: np.ndarray) -> np.ndarray:
        """Sum `values` (columns, rank), for each column, over all fields but its own."""
        membership, field_of = self._membership
        return values.sum(axis=0) - (membership @ values)[field_of]

    def _centring(self, factors: np.ndarray) -> np.ndarray:
        """The centring term, (columns, rank): centring takes twice this, times X, from each factor's products."""
        return factors * self._other_fields(factors * self.mean[:, None])

    def form(self, intercept: Any, weights: np.ndarray, signs: np.ndarray) -> Form:
        """Move a model on Z to the raw columns. weights: (columns, outputs + rank), beta and symmetric factors."""
        scaled = weights * self.unit[:, None]
        outputs = weights.shape[1] - len(signs)
        linear = scaled[:, 0] if signs.ndim == 1 else scaled[:, :outputs]
        factors = scaled[:, outputs:]
        if self.centred:
            return Form(intercept, linear, factors, signs)
        shifts = self._centring(factors) @ signs
        return Form(intercept + self.mean @ (shifts - linear), linear - 2 * shifts, factors, signs)

    def gradient(self, form: Form, sums: Sums) -> np.ndarray:
        """The loss's gradient by the weights that gave `form`, (columns, outputs + rank).

        For a factor it is right wherever `sums` has that column's products.
        """
        signs = form.signs.reshape(-1, len(sums.slope)).T
        by_linear = sums.linear
        by_factors = sums.products - form.factors * (sums.squares @ signs)
        if not self.centred:
            mean = self.mean[:, None]
            by_factors -= mean * self._other_fields(form.factors * (by_linear @ signs))
            by_linear = by_linear - sums.slope * mean
            by_factors -= (by_linear @ signs) * self._other_fields(form.factors * mean)
        return np.concatenate([by_linear, 2 * by_factors], axis=1) * self.unit[:, None]

    def sign_gradient(self, form: Form, sums: Sums) -> np.ndarray:
        """The loss's gradient by the signs, (rank, outputs)."""
        gradient = sums.projections - np.square(form.factors).T @ sums.squares
        if self.centred:
            return gradient
        return gradient + self._centring(form.factors).T @ (sums.slope * self.mean[:, None] - 2 * sums.linear)


def group_penalty(thresholds: np.ndarray, norms: np.ndarray) -> float:
    """Equation 4.6: lambda_beta sum_g |beta_g| + sum_k lambda_k sum_g |a_kg|.

    thresholds: (groups, parts), the lambda of each group's linear part and of each of its factors.
    norms: (groups, parts), from `Groups.norms`.
    """
    return np.vdot(thresholds, norms)


class Groups:
    """Groups of columns, which may overlap.

    Equation 4.8 writes a weight vector as a sum of one vector v_g for each group, and penalises the v_g. So each group
    holds its own copy of its columns' weights, and minimising over the copies reaches the equation's infimum.

    Weights are (copies, parts), group after group. The parts are each output's linear one, then each factor.
    """

    def __init__(self, members: np.ndarray, sizes: np.ndarray, columns: int) -> None:
        """Index the groups. members: the column of each copy. sizes: the number of copies in each group, at least 1."""
        self.members = members
        self.sizes = sizes
        self.columns = columns
        self.starts = sizes.cumsum() - sizes
        self.copies_are_columns = len(members) == columns and bool((members == np.arange(columns)).all())

    @classmethod
    def of(cls, lists: Sequence[Sequence[int] | np.ndarray], columns: int) -> "Groups":
        members = np.concatenate(lists).astype(np.intp)
        sizes = np.array([len(group) for group in lists])
        return cls(members, sizes, columns)

    def __len__(self) -> int:
        return len(self.sizes)

    def copies(self, chosen: np.ndarray | Sequence[int]) -> np.ndarray:
        """The positions of these groups' copies."""
        sizes = self.sizes[chosen]
        new_starts = sizes.cumsum() - sizes
        return np.arange(sizes.sum()) + np.repeat(self.starts[chosen] - new_starts, sizes)

    def take(self, chosen: np.ndarray) -> tuple["Groups", np.ndarray]:
        """The chosen groups over their own columns alone, and which columns those are."""
        columns, positions = np.unique(self.members[self.copies(chosen)], return_inverse=True)
        return Groups(positions, self.sizes[chosen], len(columns)), columns

    def each_copy(self, values: np.ndarray) -> np.ndarray:
        """Repeat each group's value for each of its copies."""
        return values.repeat(self.sizes, axis=0)

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Sum the values of each group's copies."""
        return np.add.reduceat(values, self.starts, axis=0)

    def norms(self, weights: np.ndarray) -> np.ndarray:
        """The |v_g| of equation 4.8, (groups, parts)."""
        return np.sqrt(self.sums(weights * weights))

    @cached_property
    def _summing_matrix(self) -> sparse.csr_array:
        copies = len(self.members)
        return sparse.csr_array((np.ones(copies), (self.members, np.arange(copies))), (self.columns, copies))

    def by_column(self, weights: np.ndarray) -> np.ndarray:
        """Sum each column's copies: the a_k = sum_g v_g of equations 4.7 and 4.8."""
        return weights if self.copies_are_columns else self._summing_matrix @ weights

    def by_copy(self, gradient: np.ndarray) -> np.ndarray:
        """Give each copy its column's gradient."""
        return gradient if self.copies_are_columns else gradient[self.members]

    def shrink(self, weights: np.ndarray, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The proximal step of equation 4.6, and the norms of its result. thresholds: (groups, parts)."""
        norms = self.norms(weights)
        new_norms = np.maximum(norms - thresholds, 0)
        return weights * self.each_copy(new_norms / (norms + 1e-300)), new_norms

    def violations(self, weights: np.ndarray, gradient: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        """The distance from the negative gradient to the penalty's subgradients, (groups, parts). 0 at an optimum."""
        norms = self.norms(weights)
        is_zero = norms == 0
        penalty_gradient = weights * self.each_copy(thresholds / (norms + is_zero))
        return np.maximum(self.norms(gradient + penalty_gradient) - thresholds * is_zero, 0)
