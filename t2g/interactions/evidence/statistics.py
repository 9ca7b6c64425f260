"""P-values from a regression's residuals. Their variances hold for noise of any size and shape in each row."""

import numpy as np
from scipy.special import chdtrc, ndtr, stdtr

from t2g.interactions.evidence.facets import levels_of
from t2g.interactions.evidence.regression import LeastSquares, sums_by

MIN_FREEDOM = 0.05
MIN_IN_CELL = 3
INFLATION = 1.2
"""Of the variance between entities. It allows for an entity that is taken for two, since an attribute has changed."""


def slope_by_rows(regression: LeastSquares, witness: np.ndarray, excess: np.ndarray, classes: bool) -> float:
    """One-sided, that `excess` has no positive slope on the witness. Both are residuals of the regression."""
    rows = np.arange(len(witness))
    freedom = regression.freedom(sums_by(rows, np.ones(len(rows)))).clip(MIN_FREEDOM)
    observed = (np.square(witness * excess) / freedom).sum()
    binomial = witness @ witness if classes else 0.0
    return float(ndtr(-(witness @ excess) / np.sqrt(max(observed, binomial, 1e-300))))


def slope_by_groups(regression: LeastSquares, witness: np.ndarray, excess: np.ndarray, groups: np.ndarray) -> float:
    """The same, where only groups are independent. Student's t has as many degrees as groups carry the witness."""
    by_group = sums_by(groups, witness)
    sizes = by_group @ witness
    scores = by_group @ excess
    shares = sizes / sizes.sum()
    degrees = 1 / (shares @ shares) - 1
    if degrees < 1:
        return 1.0
    freedom = (regression.freedom(by_group) - shares).clip(MIN_FREEDOM)
    variance = (np.square(scores - shares * scores.sum()) / freedom).sum()
    return float(stdtr(degrees, -scores.sum() / np.sqrt(max(variance, 1e-300))))


def cells_by_entities(
    regression: LeastSquares, residuals: np.ndarray, cells: np.ndarray, factor: np.ndarray, entities: np.ndarray
) -> float:
    """That the different entities in a cell have no residual in common, once each row's is multiplied by the factor.

    Each cell adds a term to a chi-square, which is no larger than the number of its entities.
    """
    factor = factor * regression.root
    members = levels_of(cells, entities)
    by_member = sums_by(members, factor)
    cell_of = cells[np.unique(members, return_index=True)[1]]
    scores = by_member @ residuals
    variances = np.bincount(cell_of, np.square(scores) / regression.freedom(by_member).clip(MIN_FREEDOM))
    is_counted = np.bincount(cell_of) >= MIN_IN_CELL
    statistic = (np.square(np.bincount(cell_of, scores)) / (variances + 1e-12))[is_counted].sum()
    degrees = regression.freedom(sums_by(cells, factor))[is_counted].sum()
    return float(chdtrc(max(1.0, degrees), statistic / INFLATION))


def holm(p_values: dict[tuple[int, ...], float]) -> dict[tuple[int, ...], float]:
    """Corrected so that the chance of any false one below a level is at most that level."""
    ordered = sorted(p_values, key=p_values.__getitem__)
    raised = [min(1.0, (len(ordered) - rank) * p_values[key]) for rank, key in enumerate(ordered)]
    return dict(zip(ordered, np.maximum.accumulate(raised).tolist(), strict=True))
