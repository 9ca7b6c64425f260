"""The test of two attributes of an entity, in which only the entities count as evidence, and not their rows.

It asks whether different entities that are alike in both columns stray from the additive fit in the same way.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.stats import rankdata

from t2g.interactions.evidence.facets import Facet, levels_of
from t2g.interactions.evidence.regression import linearised
from t2g.interactions.evidence.resolution import finely_fitted
from t2g.interactions.evidence.statistics import cells_by_entities

COARSE = 4
FINE = 12
"""The bins of a number."""
CLEAR = 1e-3
"""A pair with a smaller p-value is allowed for in the tests of the less clear, which may be standing in for it."""
FacetPair = tuple[Sequence[Facet], Sequence[Facet]]


def between_entities(
    identity: np.ndarray, labels: np.ndarray, classes: bool, functions: list[np.ndarray], pairs: Sequence[FacetPair]
) -> list[float]:
    """A p-value for each pair of columns. identity: each row's entity. functions: the additive basis."""
    basis = np.column_stack([np.ones(len(labels)), *functions])
    response, weights = labels, np.ones(len(labels))
    if classes:
        response, weights = linearised(basis, np.zeros(len(labels)), labels)
    weights = weights / (1 + np.bincount(identity, weights)[identity])  # an entity's further rows add little

    def p_value(pair: FacetPair, clearer: list[FacetPair]) -> float:
        margins = [Facet("level", own[0].bins(FINE)) for own in pair if own[0].kind == "number"]
        cells = [Facet("level", _cells(other, FINE // 2)) for other in clearer]
        products = [_trend(other[0][0])[1] * _trend(other[1][0])[1] for other in clearer]
        facets = [*pair[0], *pair[1], *margins, *cells]
        fitted = finely_fitted(np.column_stack([basis, *products]), weights, facets, identity)
        if fitted is None:
            return 1.0
        regression, kept = fitted
        residuals = regression.residuals((response[kept] * regression.root)[:, None])[:, 0]
        p_values = [
            cells_by_entities(regression, residuals, levels_of(cells[kept]), factor[kept], identity[kept])
            for cells, factor in _patterns(pair)
        ]
        return min(1.0, len(p_values) * min(p_values))

    p_values = [p_value(pair, []) for pair in pairs]
    clearer: list[FacetPair] = []
    for i in np.argsort(p_values):
        if clearer and p_values[i] < 1:
            p_values[i] = max(p_values[i], p_value(pairs[i], clearer))
        if p_values[i] <= CLEAR:
            clearer.append(pairs[i])
    return p_values


def _cells(pair: FacetPair, bins: int) -> np.ndarray:
    return levels_of(*(own[0].bins(bins) for own in pair))


def _trend(facet: Facet) -> tuple[np.ndarray, np.ndarray]:
    """Levels and a factor: one level and a number's centred rank, or a category's levels and 1."""
    count = len(facet.values)
    if facet.kind == "number":
        return np.zeros(count, dtype=int), rankdata(facet.values) / count - 0.5
    return facet.bins(0), np.ones(count)


def _patterns(pair: FacetPair) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The forms of interaction that are looked for, each as cells and a factor."""
    (left_levels, left_factor), (right_levels, right_factor) = (_trend(own[0]) for own in pair)
    yield levels_of(left_levels, right_levels), left_factor * right_factor
    if any(own[0].kind == "number" for own in pair):
        for bins in (COARSE, FINE):
            yield _cells(pair, bins), np.ones(len(left_factor))
