"""The pairs that a model has missed, or learned in part: a table of each pair's cells, fitted to held-out residuals.

Among many columns that go together, a network is slow to learn a pair. A scan of the residuals finds it at once.
"""

from collections.abc import Callable
from functools import partial
from itertools import combinations

import numpy as np
from scipy.special import chdtri

from data_pipeline.dataset.records import Rows
from data_pipeline.dataset.schema import MISSING
from t2g.explain.probe import Correction, Pair, Probe, first_rows

LEVELS = 12
QUANTILES = 8
MAX_ROWS = 30_000
MAX_FEATURES = 128
MAX_CANDIDATES = 100
MAX_CORRECTIONS = 8
CHANCE = 0.01
"""The chance that noise alone gives any correction."""


def fit_corrections(probe: Probe, rows: Rows) -> list[Correction]:
    """The clearest pair first, and then the clearest in what that leaves. A model of many outputs gets none."""
    schema = probe.schema
    features = [i for i, each in enumerate(schema.features) if not each.is_list and each.form != "time"][:MAX_FEATURES]
    pairs = [pair for pair in combinations(features, 2) if len(set(probe.column_of[list(pair)])) == 2]
    if probe.task.outputs > 1 or not pairs:
        return []
    rows = first_rows(rows, MAX_ROWS)
    binnings = {feature: _binning(probe, rows, feature) for feature in features}
    levels = {feature: binning(rows) for feature, binning in binnings.items()}
    slopes, curvatures = (each[:, 0] for each in probe.task.derivatives(probe.outputs(rows), rows.target))
    chance = CHANCE / len(pairs)
    corrections: list[Correction] = []
    while pairs and len(corrections) < MAX_CORRECTIONS:
        tables, clarity = _scan([(levels[i], levels[j]) for i, j in pairs], -slopes, curvatures, chance)
        order = [k for k in np.argsort(-clarity, kind="stable")[:MAX_CANDIDATES] if clarity[k] > 0]
        if order:
            left, right = pairs[order[0]]
            columns: Pair = (int(probe.column_of[left]), int(probe.column_of[right]))
            corrections.append(Correction(columns, binnings[left], binnings[right], tables[order[0]]))
            slopes = slopes + curvatures * corrections[-1].of(rows)
        pairs = [pairs[k] for k in order[1:]]
    return corrections


def _binning(probe: Probe, rows: Rows, feature: int) -> Callable[[Rows], np.ndarray]:
    """What gives any rows' levels: a category's commonest codes, or a number's quantiles around its commonest value."""
    codes = rows.codes[:, feature]
    if feature not in probe.schema.numeric:
        counts = np.bincount(codes, minlength=probe.schema.features[feature].codes)
        by_code = np.argsort(np.argsort(-counts, kind="stable")).clip(max=LEVELS - 1)
        return lambda some: by_code[some.codes[:, feature]]
    place = probe.schema.numeric.index(feature)
    numbers = rows.numbers[codes != MISSING, place]
    edges, counts = np.unique(numbers, return_counts=True)
    if len(edges) >= LEVELS - 1:
        commonest = edges[counts.argmax()]
        quantiles = np.quantile(numbers[numbers != commonest], np.arange(1, QUANTILES) / QUANTILES, method="lower")
        edges = np.unique([*quantiles, commonest, np.nextafter(commonest, np.float32(-np.inf))])
    return partial(_number_levels, feature, place, edges)


def _number_levels(feature: int, place: int, edges: np.ndarray, rows: Rows) -> np.ndarray:
    return (1 + np.searchsorted(edges, rows.numbers[:, place])) * (rows.codes[:, feature] != MISSING)


def _scan(
    pairs: list[tuple[np.ndarray, np.ndarray]], residuals: np.ndarray, weights: np.ndarray, chance: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each pair's effects beyond its margins, (pairs, LEVELS^2), and how far their chi-square is above chance."""
    summed = (residuals, weights, np.square(residuals))
    cells = (LEVELS * left + right for left, right in pairs)
    sums, totals, squares = np.array([[np.bincount(own, x, LEVELS**2) for x in summed] for own in cells]).swapaxes(0, 1)
    dispersion = max(summed[2].sum() / weights.sum(), 1e-12)
    margins = np.hstack([np.repeat(np.eye(LEVELS), LEVELS, axis=0), np.tile(np.eye(LEVELS), (LEVELS, 1))])
    grams = (margins.T * totals[:, None]) @ margins + 1e-6 * np.eye(2 * LEVELS)
    beyond = sums - totals * (np.linalg.solve(grams, (sums @ margins)[..., None])[..., 0] @ margins.T)
    chi_squares = (np.square(beyond) / np.maximum(dispersion * totals, squares).clip(1e-300)).sum(axis=1)
    degrees = ((totals > 0).sum(axis=1) - (totals @ margins > 0).sum(axis=1) + 1).clip(1)
    # The excess over the degrees gives the effects' variance, and with that how far each cell is shrunk.
    shrinkage = weights.sum() / (chi_squares - degrees).clip(1e-9)
    return beyond / (totals + shrinkage[:, None]), chi_squares - chdtri(degrees, chance)
