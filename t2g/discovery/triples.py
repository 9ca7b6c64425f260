"""Products of three features whose pairs show nothing. Gradient descent starts at a saddle for those, and may stay."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from t2g.discovery.newton import Fit
from t2g.discovery.pairs import MIN_SCORE, Product, ScannedPairs
from t2g.discovery.sample import Sample

MAX_FEATURES = 64
MULTIPLICATIONS_FOR_TRIPLES = 2e9
"""Rows times the features cubed."""
MIN_DEVIATIONS = 8.0
MIN_CORRELATION = 0.1
"""With the residuals. A fainter product is not worth three heavy edges."""
MAX_TRIPLES = 3


def hidden_triples(sample: Sample, fit: Fit, coarse: Sequence[np.ndarray], scanned: ScannedPairs) -> list[Product]:
    """For each triple that is found, its three pairs. coarse: each feature's levels."""
    features = len(coarse)
    if not 3 <= features <= MAX_FEATURES:
        return []
    rows = slice(int(MULTIPLICATIONS_FOR_TRIPLES / features**3 / len(fit.residuals)))
    functions = np.stack([_function(sample, feature, levels) for feature, levels in enumerate(coarse)])
    is_free = np.triu(sample.schema.column_of[:, None] != sample.schema.column_of)
    is_free[tuple(scanned.features[scanned.scores > MIN_SCORE].T)] = False

    deviations = np.max([_deviations(functions[:, rows], each[rows]) for each in fit.residuals], axis=0)
    deviations *= is_free[:, :, None] & is_free[:, None, :] & is_free[None, :, :]
    least = max(MIN_DEVIATIONS, MIN_CORRELATION * functions[:, rows].shape[1] ** 0.5)
    best = np.argsort(-deviations, axis=None, kind="stable")[:MAX_TRIPLES]
    triples = np.transpose(np.unravel_index(best[deviations.ravel()[best] > least], deviations.shape)).tolist()
    pairs = dict.fromkeys(pair for triple in triples for pair in combinations(triple, 2))
    by_code = {feature: sample.codes[feature].means(functions[feature]) for pair in pairs for feature in pair}
    return [Product((left, right), (by_code[left], by_code[right]), 0.0) for left, right in pairs]


def _function(sample: Sample, feature: int, levels: np.ndarray) -> np.ndarray:
    """Standardised: a number, or whether a category has its commonest value."""
    values = sample.numbers[feature] if feature in sample.numbers else (levels == 0).astype(np.float32)
    return (values - values.mean()) / max(values.std(), 1e-6)


def _deviations(functions: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """(features,) * 3: the residuals' correlation with each product, in standard errors."""
    squares = np.square(functions)
    deviations = []
    for weights in functions * residuals.astype(np.float32):
        sums = (functions * weights) @ functions.T
        variances = (squares * np.square(weights)) @ squares.T
        deviations.append(np.abs(sums) / np.sqrt(variances + 1e-12))
    return np.stack(deviations)
