"""Weighted least squares on many functions, of which only the residuals are wanted. Two classes are linearised."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.linalg import cho_factor, cho_solve

RIDGE = 4.0
NEWTON_STEPS = 12
JITTER = 1e-9
"""It lets functions repeat one another."""
PROBES = 48


def sums_by(levels: np.ndarray, factors: np.ndarray) -> sparse.csr_array:
    """The (levels, rows) matrix that sums rows by their level, each times its factor."""
    return sparse.csr_array((factors, (levels, np.arange(len(levels)))))


class LeastSquares:
    """It takes and gives columns that are already multiplied by `root`, the square root of the rows' weights."""

    def __init__(
        self,
        functions: np.ndarray,
        weights: np.ndarray,
        blocks: Sequence[sparse.csr_array] = (),
        absorbed: np.ndarray | None = None,
    ) -> None:
        """functions, blocks: (rows, any), dense and sparse. absorbed: levels, however many, with an effect for each."""
        self.root = np.sqrt(weights)
        self.dense = functions * self.root[:, None]
        stacked = sparse.hstack([sparse.csr_array((len(weights), 0)), *blocks], format="csr")
        self.sparse = sparse.diags_array(self.root) @ stacked
        levels = np.zeros(len(weights), dtype=int) if absorbed is None else absorbed
        self.absorbed = sums_by(levels, self.root / np.sqrt(np.bincount(levels, weights)[levels]))
        """Its rows are orthonormal. Without levels it is the intercept."""

        gram = _gram(self.dense, self.sparse)
        self.norms = np.sqrt(np.maximum(np.diag(gram), 1e-18))[:, None]
        gram -= _gram(self.absorbed @ self.dense, self.absorbed @ self.sparse)
        gram /= self.norms * self.norms.T
        gram[np.diag_indices_from(gram)] += JITTER
        self.factor = cho_factor(gram, overwrite_a=True, check_finite=False)

    def _within_levels(self, columns: np.ndarray) -> np.ndarray:
        return columns - self.absorbed.T @ (self.absorbed @ columns)

    def residuals(self, columns: np.ndarray) -> np.ndarray:
        """(rows, any)."""
        columns = self._within_levels(columns)
        products = np.vstack([self.dense.T @ columns, self.sparse.T @ columns])
        slopes = cho_solve(self.factor, products / self.norms, check_finite=False) / self.norms
        of_dense, of_sparse = np.split(slopes, [self.dense.shape[1]])
        return columns - self._within_levels(self.dense @ of_dense + self.sparse @ of_sparse)

    @cached_property
    def _probes(self) -> tuple[np.ndarray, np.ndarray]:
        noise = np.random.default_rng(0).choice([-1.0, 1.0], (len(self.root), PROBES))
        left = self.residuals(noise)
        return left, noise - left

    def freedom(self, directions: sparse.csr_array) -> np.ndarray:
        """For each of some directions (any, rows), the share of noise that the fit leaves there: 1 - its leverage.

        It is estimated from random columns, since the exact figure takes the inverse of all the functions' products.
        """
        left, fitted = (np.square(directions @ each).sum(axis=1) for each in self._probes)
        return left / np.maximum(left + fitted, 1e-300)


def _gram(dense: np.ndarray, block: sparse.csr_array) -> np.ndarray:
    between = block.T @ dense
    return np.block([[dense.T @ dense, between.T], [between, (block.T @ block).toarray()]])


def linearised(columns: np.ndarray, model: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A working response and weights, at a ridge logistic fit that is free to rescale the model's own log-odds."""
    design = np.column_stack([model, np.ones(len(model)), columns])
    # The model's own slope and the intercept are all but free.
    penalty = np.r_[1e-2, 1e-6, np.full(design.shape[1] - 2, RIDGE)]
    coefficients = np.zeros(design.shape[1])
    for _ in range(NEWTON_STEPS):
        odds = (design @ coefficients).clip(-12, 12)
        chances = 1 / (1 + np.exp(-odds))
        weights = chances * (1 - chances)
        scaled = design * np.sqrt(weights)[:, None]
        hessian = scaled.T @ scaled + np.diag(penalty)
        gradient = design.T @ (labels - chances) - penalty * coefficients
        step = np.linalg.solve(hessian, gradient)
        if np.square(scaled @ step).sum() < 0.1:
            break
        coefficients += step
    return odds + (labels - chances) / weights, weights
