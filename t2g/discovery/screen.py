"""For a table with too many pairs to scan: a screen of all of them in one matrix product.

Each feature gives a few functions. For two features, the residuals' correlation with each product of their functions
is about normal, and the sum of those squares screens the pair.
"""

from collections.abc import Sequence

import numpy as np

from t2g.discovery.newton import Fit
from t2g.discovery.sample import Sample

MULTIPLICATIONS = 1.2e11
MAX_FUNCTIONS = 4
"""For each feature."""
FEATURES_AT_ONCE = 256


def screen_pairs(sample: Sample, fit: Fit, coarse: Sequence[np.ndarray], most: int) -> np.ndarray:
    """The `most` likeliest pairs of features, (most, 2). coarse: each feature's levels."""
    features = len(coarse)
    affordable = (MULTIPLICATIONS / fit.residuals.size) ** 0.5 / features
    count = int(np.clip(affordable, 1, MAX_FUNCTIONS))
    outputs = max(1, min(len(fit.residuals), int(MULTIPLICATIONS / sample.count / (count * features) ** 2)))
    functions = np.concatenate([_functions(sample, i, levels, count) for i, levels in enumerate(coarse)])

    scores = np.zeros((features, features), np.float32)
    for residuals in fit.residuals[:outputs].astype(np.float32):
        # Each function is scaled so that its product with the residuals has norm 1.
        noise = np.sqrt(np.square(functions) @ np.square(residuals)) + 1e-12
        scaled = functions / noise[:, None]
        for start in range(0, features, FEATURES_AT_ONCE):
            stop = min(features, start + FEATURES_AT_ONCE)
            sums = (scaled[start * count : stop * count] * residuals) @ scaled[start * count :].T
            squares = np.square(sums).reshape(stop - start, count, features - start, count)
            scores[start:stop, start:] += squares.sum(axis=(1, 3))

    scores[np.tri(features, dtype=bool)] = -1
    best = np.argpartition(scores.ravel(), -most)[-most:]
    return np.stack(np.divmod(np.sort(best), features), axis=1)


def _functions(sample: Sample, feature: int, levels: np.ndarray, count: int) -> np.ndarray:
    """(count, rows) with mean 0: powers of a number, or whether a category has each of its commonest values."""
    if feature in sample.numbers:
        numbers = sample.numbers[feature]
        functions = np.stack([numbers, np.abs(numbers), np.sin(2 * numbers), np.cos(2 * numbers)][:count])
    else:
        functions = (levels == np.arange(count)[:, None]).astype(np.float32)
    return functions - functions.mean(axis=1, keepdims=True)
