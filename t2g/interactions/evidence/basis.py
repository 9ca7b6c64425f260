"""Functions of one column each, which together can take the form of any additive model."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
from scipy.signal import find_peaks

from t2g.interactions.evidence.facets import Facet

MAX_KNOTS = 16
MAX_LEVELS = 300
FAVOUR = 4
"""A column of a tested pair gets so many times the functions of another."""
NARROWEST_WINDOW = 4
MIN_WINDOW_WEIGHT = 2.0
MIN_JUMP = 4.0
"""In standard errors."""


def additive_basis(facets: Sequence[Sequence[Facet]], favoured: Collection[int], budget: int) -> list[np.ndarray]:
    """Curves of the numbers, and indicators of the commonest levels: about `budget` functions, each (rows,).

    facets: of each column.
    """
    every = [(facet, FAVOUR if column in favoured else 1) for column, own in enumerate(facets) for facet in own]
    shares_left = sum(share for _, share in every)
    functions: list[np.ndarray] = []
    # The facets that need little come first, and leave the rest of their share to the others.
    for facet, share in sorted(every, key=lambda each: _need(each[0]) / each[1]):
        size = min(_need(facet), (budget - len(functions)) * share // shares_left)
        shares_left -= share
        if size > 0:
            block = facet.hats(size)[:, 1:] if facet.kind == "number" else facet.indicators(size)
            functions += list(block.T.toarray())
    return functions


def _need(facet: Facet) -> int:
    return MAX_KNOTS if facet.kind == "number" else min(MAX_LEVELS, len(facet.common))


def steps(
    numbers: Sequence[Facet],
    residuals: np.ndarray,
    weights: np.ndarray,
    most: int,
    rows: np.ndarray | slice = slice(None),
) -> list[np.ndarray]:
    """Stumps, each (rows,), at the clearest jumps that the residuals of these rows make along any of the numbers."""
    jumps = [
        (size, facet, value)
        for facet in numbers
        for size, value in _jumps(facet.values[rows], residuals[rows], weights[rows])
    ]
    clearest = sorted(jumps, key=lambda jump: -jump[0])[:most]
    return [(facet.values >= value).astype(float) for _, facet, value in clearest]


def _jumps(values: np.ndarray, residuals: np.ndarray, weights: np.ndarray) -> Iterator[tuple[float, float]]:
    """Where the windows on the two sides of a value differ, and by how many standard errors. Narrow windows lead."""
    order = np.argsort(values, kind="stable")
    values, residuals, weights = values[order], residuals[order], weights[order]
    count = len(values)
    dispersion = max(1e-12, np.square(np.diff(residuals * np.sqrt(weights))).mean() / 2)
    sums = np.r_[0, np.cumsum(residuals * weights)]
    totals = np.r_[0, np.cumsum(weights)]
    least = max(MIN_JUMP, np.sqrt(2 * np.log(count)))
    is_taken = np.zeros(count, dtype=bool)
    width = NARROWEST_WINDOW
    while width <= count // MAX_KNOTS:
        cuts = np.arange(width, count - width + 1)
        left = np.maximum(totals[cuts] - totals[cuts - width], 1e-9)
        right = np.maximum(totals[cuts + width] - totals[cuts], 1e-9)
        difference = (sums[cuts + width] - sums[cuts]) / right - (sums[cuts] - sums[cuts - width]) / left
        sizes = np.abs(difference) / np.sqrt(dispersion * (1 / left + 1 / right))
        sizes *= (values[cuts] > values[cuts - 1]) & (np.minimum(left, right) >= MIN_WINDOW_WEIGHT)
        for peak in find_peaks(sizes, height=least, distance=width)[0]:
            cut = cuts[peak]
            if not is_taken[cut - width : cut + width].any():
                is_taken[cut] = True
                yield sizes[peak], values[cut]
        width *= 2
