"""The scan for pairs of groups that the residuals depend on: S = -Z' diag(r) Z, a tile at a time and never whole."""

from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from itertools import combinations_with_replacement
from operator import iadd
from typing import NamedTuple

import numpy as np
from scipy import sparse

from fhim.model.coding import Coding, Matrix
from fhim.model.problem import Problem

TILE_COLUMNS = 768
NEGLIGIBLE = 1e-3
"""The scan skips the best-fitted rows, up to this share of the squared residuals."""


class Strip(NamedTuple):
    """Some columns, ready to be multiplied by others. `X` is scaled, and not yet centred."""

    X: Matrix
    mean: np.ndarray
    fields: np.ndarray

    @classmethod
    def of(cls, X: Matrix, coding: Coding, columns: np.ndarray, dtype: type = np.float32) -> "Strip":
        coding = coding.take(columns)
        if sparse.issparse(X):
            scaled = (X[:, columns] @ sparse.diags_array(coding.unit)).astype(dtype).tocsr()
        else:
            scaled = (X[:, columns] * coding.unit).astype(dtype, copy=False)
        return cls(scaled, (coding.mean * coding.unit).astype(dtype), coding.fields)

    def take(self, rows: np.ndarray) -> "Strip":
        return self._replace(X=self.X[rows])


def _weighted(X: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The rows with a positive weight, each times its root."""
    rows = np.flatnonzero(weights > 0)
    kept = X[rows]
    kept *= np.sqrt(weights[rows, None])
    return kept


def products(left: Strip, right: Strip, slopes: np.ndarray) -> np.ndarray:
    """The tile of S between two strips, with 0 within a field. slopes: r, in the strips' precision."""
    if sparse.issparse(left.X):
        tile = ((left.X.T @ sparse.diags_array(-slopes)).tocsr() @ right.X).toarray()
    elif left is right and left.X.flags.c_contiguous:
        # BLAS takes half the time for a matrix times its own transpose.
        rising, falling = (_weighted(left.X, side * slopes) for side in (-1, 1))
        tile = rising.T @ rising - falling.T @ falling
    else:
        tile = (left.X.T * -slopes) @ right.X
    if left.mean.any() or right.mean.any():
        # Centring both strips adds a term of rank two.
        left_sums = left.X.T @ slopes - slopes.sum() * left.mean
        right_sums = right.X.T @ slopes
        tile += np.column_stack([left_sums, left.mean]) @ np.vstack([right.mean, right_sums])
    if np.isin(left.fields, right.fields).any():
        tile[left.fields[:, None] == right.fields] = 0
    return tile


def scan_cost(problem: Problem) -> float:
    """The time of a scan, counted in the multiplications of a dense product."""
    X = problem.rows.X
    copies = len(problem.groups.members)
    if sparse.issparse(X):
        return 100 * problem.loss.outputs * (X.nnz**2 / X.shape[0] + copies**2)
    return problem.loss.outputs * (len(X) + 100) * copies**2


def _strips(problem: Problem) -> tuple[list[np.ndarray], list[Strip]]:
    """Cut the groups into runs, each with its columns. That is done once for all the folds of a problem."""
    key = ("strips", TILE_COLUMNS, problem.groups)
    if key not in problem.cache:
        groups = problem.groups
        X = problem.rows.X.tocsc() if sparse.issparse(problem.rows.X) else problem.rows.X
        chunk_starts = np.flatnonzero(np.diff(groups.starts // TILE_COLUMNS)) + 1
        chunks = np.split(np.arange(len(groups)), chunk_starts)
        strips = [Strip.of(X, problem.coding, groups.members[groups.copies(chunk)]) for chunk in chunks]
        if not sparse.issparse(X):  # in this layout, rows are quick to take
            strips = [strip._replace(X=np.ascontiguousarray(strip.X)) for strip in strips]
        problem.cache[key] = chunks, strips
    return problem.cache[key]


def _rows_in_doubt(slopes: np.ndarray) -> np.ndarray:
    """The rows that hold all but a `NEGLIGIBLE` share of the squared residuals."""
    squares = np.square(slopes).sum(axis=1)
    ordered = np.sort(squares)
    skipped = np.searchsorted(ordered.cumsum(), NEGLIGIBLE * squares.sum())
    return np.flatnonzero(squares >= ordered[skipped])


def promising_pairs(problem: Problem, slopes: np.ndarray, count: int) -> np.ndarray:
    """The pairs (up to count, 2) whose block of S lies furthest above chance. A group may pair with itself.

    slopes: r, (rows, outputs). Each output has an S, and their blocks count together.
    """
    groups = problem.groups
    chunks, strips = _strips(problem)
    rows = _rows_in_doubt(slopes)
    slopes = slopes[rows]
    noise = float(np.square(slopes).sum()) + 1e-300
    unit_slopes = (slopes.T / noise**0.5).astype(np.float32, order="C")
    whitening = problem.whitening
    variances = whitening.dimensions.astype(np.float32)

    def best_of_tile(tile: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        row, column = tile
        left = chunks[row]
        right = chunks[column]
        one = strips[row].take(rows)
        other = one if row == column else strips[column].take(rows)
        copies = groups.copies(left), groups.copies(right)
        by_output = (whitening.of_block(products(one, other, own), *copies) for own in unit_slopes)
        energy = reduce(iadd, map(np.square, by_output))
        for axis, chunk in enumerate((left, right)):
            if energy.shape[axis] > len(chunk):
                energy = np.add.reduceat(energy, groups.starts[chunk] - groups.starts[chunk[0]], axis=axis)
        freedom = np.outer(variances[left], variances[right])
        if row == column:
            energy = np.triu(energy) - np.diag(energy.diagonal() / 2)
            np.fill_diagonal(freedom, np.maximum(variances[left] * (variances[left] - 1) / 2, 1))
        # A chi-squared on this scale is about normal, so groups of any sizes can be compared.
        surprise = np.where(energy > 0, np.sqrt(energy) - np.sqrt(freedom), -np.inf).ravel()
        best = np.argpartition(-surprise, min(count, len(surprise)) - 1)[:count]
        return surprise[best], np.column_stack([left[best // len(right)], right[best % len(right)]])

    with ThreadPoolExecutor(problem.threads) as pool:
        found = pool.map(best_of_tile, combinations_with_replacement(range(len(chunks)), 2))
        surprises, pairs = map(np.concatenate, zip(*found, strict=True))
    order = np.argsort(-surprises, kind="stable")[:count]
    return pairs[order[np.isfinite(surprises[order])]]
