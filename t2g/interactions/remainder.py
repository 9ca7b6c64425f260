"""Faint terms that a close fit has left in its residuals, found as products of up to four numbers' polynomials.

A network learns the strong terms first, and may never reach a faint one of high order. Where the labels have little
noise, such a term stands out in the residuals of the validation rows.
"""

from itertools import combinations

import numpy as np
from scipy.stats import rankdata

from data_pipeline.dataset.folder import Rows
from t2g.interactions.probe import Pair, Probe

MAX_UNEXPLAINED = 0.1
"""Of the outputs' variance. Among noisier labels, the training rows show the model more than these rows can."""
MAX_COLUMNS = 16
MIN_RESIDUALS = 200
MIN_DEVIATIONS = 2.5
MIN_DEVIATIONS_OF_MANY = 5.0
"""For a product of the pair alone, and for one with further columns."""


class Remainder:
    """The residuals of a regression, and the first two Legendre polynomials in the rank of its foremost numbers."""

    def __init__(self, probe: Probe, rows: Rows, outputs: np.ndarray, columns: list[int]) -> None:
        """rows: they may repeat. columns: the most important first."""
        schema = probe.schema
        self.residuals = -probe.task.derivatives(outputs, rows.target)[0][:, 0]
        self.distinct_rows = len(np.unique(rows.row))
        self.polynomials: dict[int, np.ndarray] = {}
        is_close = not schema.target.classes and self.residuals.var() < MAX_UNEXPLAINED * outputs.var()
        if is_close and self.distinct_rows >= MIN_RESIDUALS:
            numbers = dict(zip(schema.column_of[schema.numeric].tolist(), rows.numbers.T, strict=True))
            chosen = [column for column in columns if column in numbers][:MAX_COLUMNS]
            self.polynomials = {column: _polynomials(numbers[column]) for column in chosen}

    def size(self, pair: Pair, difference: np.ndarray) -> float:
        """The size of the clearest product that holds the pair, in the labels. 0 if none is beyond chance.

        difference: (rows,), the model's second difference. With the residuals it makes up the pair's share of a label.
        """
        if not self.polynomials.keys() >= set(pair):
            return 0.0
        own = _products(*(self.polynomials[column] for column in pair))
        others = [values for column, values in self.polynomials.items() if column not in pair]
        partners = np.hstack([np.ones_like(own[:, :1]), *others, *(_products(*two) for two in combinations(others, 2))])
        weighted = own * (difference + self.residuals)[:, None].astype(np.float32)
        count = len(weighted)
        means = np.abs(weighted.T @ partners) / count
        errors = np.sqrt(np.square(weighted).T @ np.square(partners) / count / self.distinct_rows)
        least = np.r_[MIN_DEVIATIONS, np.full(partners.shape[1] - 1, MIN_DEVIATIONS_OF_MANY)]
        # Among dependent columns a product can exceed the terms that it is taken from.
        largest = np.sqrt(np.square(difference).mean()) / 2 + self.residuals.std()
        return float(min(largest, (means * (means > least * errors)).max()))


def _polynomials(numbers: np.ndarray) -> np.ndarray:
    """(rows, 2), each with mean 0 and deviation 1, or else 0."""
    rank = rankdata(numbers) / len(numbers) - 0.5
    values = np.column_stack([rank, np.square(rank - rank.mean())])
    values -= values.mean(axis=0)
    return (values / np.maximum(values.std(axis=0), 1e-6)).astype(np.float32)


def _products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return (left[:, :, None] * right[:, None, :]).reshape(len(left), -1)
