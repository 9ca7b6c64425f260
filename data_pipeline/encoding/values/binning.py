"""How a column of numbers is encoded, learned from a sample of its training rows."""

from dataclasses import replace

import numpy as np

from data_pipeline.dataset.schema import Scale

BINS = 32
FLOAT32_ROUNDING = 2.0**-23
ROWS_PER_BIN = 200
COMMON_COUNT = 100
"""A value of a quantity needs this many rows for a code of its own. A rarer one does better in its bin."""


def fit_scale(sample: np.ndarray) -> Scale:
    """Standardise, through asinh if some value lies more than 8 typical distances from the median."""
    sample = sample[np.isfinite(sample)]
    if not len(sample):
        return Scale()
    sample = np.clip(sample, -1e300, 1e300)
    centre = float(np.median(sample))
    distances = np.abs(sample - centre)
    if not distances.any():
        return Scale(centre)
    width = float(np.median(distances[distances > 0]))
    scale = Scale(centre, width, heavy=bool(distances.max() > 8 * width))
    squashed = scale.squash(sample)
    return replace(scale, mean=float(squashed.mean()), deviation=float(squashed.std()))


def fit_edges(sample: np.ndarray) -> tuple[float, ...]:
    """The inner edges of bins that hold about equally many values."""
    bins = min(BINS, len(sample) // ROWS_PER_BIN)
    if bins < 2:
        return ()
    edges = np.unique(np.quantile(sample, np.arange(1, bins) / bins, method="lower"))
    values = np.unique(sample)
    # An edge lies just below its value, which then keeps its bin when a program has saved it with fewer digits.
    below = np.r_[-np.inf, values][np.searchsorted(values, edges)]
    lowered = np.maximum(edges - np.abs(edges) * FLOAT32_ROUNDING, np.nextafter(below / 2 + edges / 2, np.inf))
    return tuple(np.where(edges == np.floor(edges), edges, lowered).tolist())


def behaves_like_ids(sample: np.ndarray, outcomes: np.ndarray) -> bool:
    """Whether the less common whole numbers of a column are unlike their neighbours, as ids are and quantities are not.

    Two neighbours are unlike if their counts, or their rows' mean outcomes, differ by 2.5 standard errors.
    Chance does that to about 2% of them; ids take 15%, counted by rows.
    """
    if (sample != np.floor(sample)).any():
        return False
    values, which, counts = np.unique(sample, return_inverse=True, return_counts=True)
    left = counts[:-1]
    right = counts[1:]
    weights = (left + right) * (np.minimum(left, right) < COMMON_COUNT)
    if not weights.any():
        return False
    steps = np.diff(np.bincount(which, outcomes) / counts)
    # Measurements on a grid, such as distances, have uneven counts too. Ids fill their range, or next to none of it.
    on_a_grid = 0.01 < len(values) / (values[-1] - values[0] + 1) < 0.5
    by_count = ((left - right) ** 2 > 2.5**2 * (left + right)) & (not on_a_grid)
    by_outcome = steps**2 > 2.5**2 * outcomes.var() * (1 / left + 1 / right)
    return bool(np.average(by_count | by_outcome, weights=weights) > 0.15)
