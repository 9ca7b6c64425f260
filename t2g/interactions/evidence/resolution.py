"""Regressions in which some facets have their finest resolution: an effect for each level, a knot every few rows."""

from collections.abc import Sequence

import numpy as np

from t2g.interactions.evidence.facets import Facet, levels_of
from t2g.interactions.evidence.regression import LeastSquares

ROWS_PER_KNOT = 8
MAX_FINE_KNOTS = 400
MAX_FINE_LEVELS = 800
MIN_ROWS = 20
MIN_TELLING = 3.5
"""In standard errors."""
MAX_TELLING = 3


def finely_fitted(
    functions: np.ndarray, weights: np.ndarray, facets: Sequence[Facet], units: np.ndarray
) -> tuple[LeastSquares, np.ndarray] | None:
    """The regression, and the rows that it holds. None if they are too few.

    A level too rare for an effect of its own could pass that effect off as an interaction, so its rows are left out.
    units: equal for rows that are not independent. Such rows count once where knots are placed.
    """
    by_levels = sorted((facet for facet in facets if facet.kind == "level"), key=lambda facet: len(facet.common))
    absorbed = by_levels.pop() if by_levels else None
    is_kept = np.ones(len(weights), dtype=bool)
    for facet in by_levels:
        is_kept &= np.isin(facet.values, facet.common[:MAX_FINE_LEVELS])
    kept = np.flatnonzero(is_kept)
    if len(kept) < MIN_ROWS:
        return None

    lists = [facet for facet in facets if facet.kind == "list"]
    blocks = [facet.indicators(MAX_FINE_LEVELS) for facet in (*by_levels, *lists)]
    numbers = [facet for facet in facets if facet.kind == "number"]
    for facet in numbers:
        distinct = kept[np.unique(levels_of(units[kept], facet.values[kept]), return_index=True)[1]]
        rows_per_knot = ROWS_PER_KNOT * max(1, len(numbers) / 2)
        blocks.append(facet.hats(int(np.clip(len(distinct) / rows_per_knot, 1, MAX_FINE_KNOTS)), distinct))
    levels = levels_of(absorbed.values[kept]) if absorbed else None
    return LeastSquares(functions[kept], weights[kept], [block[kept] for block in blocks], levels), kept


def telling(facets: Sequence[Facet], witness: np.ndarray, residuals: np.ndarray, units: np.ndarray) -> list[Facet]:
    """The facets whose neighbouring rows foretell a row's witness, by their own witness or by their residual.

    Only through such a facet can an effect that is finer than the basis be taken for the witness's.
    units: equal for rows whose likeness is allowed for already.
    """
    scores = {}
    for facet in facets:
        first, second = facet.neighbours()
        differ = units[first] != units[second]
        first, second = first[differ], second[differ]
        alike = witness[first] * witness[second]
        crossed = witness[first] * residuals[second] + witness[second] * residuals[first]
        scores[facet] = max(each.sum() / np.sqrt(each @ each + 1e-300) for each in (alike, crossed))
    strongest = sorted(scores, key=lambda facet: -scores[facet])[:MAX_TELLING]
    return [facet for facet in strongest if scores[facet] >= MIN_TELLING]
