"""Least squares on top of an additive basis, and a score test for one more column. Two classes are linearised."""

from math import erfc

import numpy as np

RIDGE = 4.0
NEWTON_STEPS = 12


class Regression:
    """Weighted least squares. The additive basis is factorised once, for all the terms that are tested."""

    def __init__(self, basis: np.ndarray, response: np.ndarray, weights: np.ndarray | None = None) -> None:
        """weights: the variances of two classes, as `linearised` gives them."""
        self.classes = weights is not None
        self.root = np.ones((len(response), 1)) if weights is None else np.sqrt(weights)[:, None]
        self.additive = _orthonormal(basis * self.root)
        self.leverage = np.square(self.additive).sum(axis=1)
        self.response = response

    def p_values(
        self, others: np.ndarray, terms: np.ndarray, witnesses: np.ndarray, margins: list[float]
    ) -> list[float]:
        """For each term, one-sided, that its slope beside the basis and the others is no more than its margin.

        A term is judged by its witness: itself, on the rows where it can be trusted. All are (rows, columns).
        """
        columns = np.column_stack([others, self.response, terms, witnesses]) * self.root
        columns -= self.additive @ (self.additive.T @ columns)
        other_basis = _orthonormal(columns[:, : others.shape[1]])
        columns = columns[:, others.shape[1] :]
        residuals = (columns - other_basis @ (other_basis.T @ columns)).T
        response = residuals[0]
        terms = residuals[1 : 1 + len(margins)]
        witnesses = residuals[1 + len(margins) :]
        # A row's residual is smaller than its noise by its leverage.
        free = np.clip(1 - self.leverage - np.square(other_basis).sum(axis=1), 0.05, 1)
        tests = zip(margins, terms, witnesses, strict=True)
        return [self._score_test(witness, response - margin * term, free) for margin, term, witness in tests]

    def _score_test(self, witness: np.ndarray, excess: np.ndarray, free: np.ndarray) -> float:
        """Its variance holds for noise of any size and shape in each row."""
        if np.square(witness).mean() < 1e-10:  # the rounding of float32
            return 1.0
        observed = np.square(witness * excess / free).sum()
        binomial = np.square(witness).sum() if self.classes else 0.0
        variance = max(observed, binomial, 1e-300)
        return erfc(witness @ excess / np.sqrt(2 * variance)) / 2


def _orthonormal(columns: np.ndarray) -> np.ndarray:
    """A basis of their span."""
    columns = columns / np.maximum(np.linalg.norm(columns, axis=0), 1e-9)
    values, vectors = np.linalg.eigh(columns.T @ columns)
    kept = values > 1e-10 * max(values[-1], 1)
    return columns @ (vectors[:, kept] / np.sqrt(values[kept]))


def linearised(columns: np.ndarray, model: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A working response and weights, at a ridge logistic fit that is free to rescale the model's own log-odds."""
    design = np.column_stack([model, columns])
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
