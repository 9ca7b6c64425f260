"""What repeats in a table: whole rows that were copied, and each column's values in later rows.

Both are judged on the `cell_hashes` of a sample of the rows.
"""

import numpy as np

FEW_ROWS = 2.0
"""A table has few distinct rows if their number is under so many roots of the number of rows."""
MAX_CONFLICT_SHARE = 0.2
"""Copies agree in their labels. If this share of the repeated rows do not, the repeats are draws of their own."""
CHANCE_MARGIN = 3.0
MIN_LONE_RATIO = 0.5
"""How often rows without a neighbour are copied, as a share of how often the others are."""
MIN_RECURRENCE = 0.02
MIN_REPEATS = 20


def _others_alike(keys: np.ndarray) -> np.ndarray:
    """For each key, how many of the others equal it."""
    _, which, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return counts[which] - 1


def has_unexplained_copies(cells: np.ndarray, labels: np.ndarray, classes: np.ndarray) -> bool:
    """cells: (columns, rows). labels: each row's hash. classes: each row's, or 0 for all.

    Chance gives neighbours, rows that differ in a single cell, along with its copies. So it explains copies that are
    as common as the neighbours imply, or that come mostly among the rows that have neighbours.
    """
    inputs = cells.sum(axis=0)
    _, distinct, counts = np.unique(inputs + labels, return_index=True, return_counts=True)
    is_copied = counts > 1
    if not is_copied.any() or len(distinct) < FEW_ROWS * len(inputs) ** 0.5:
        return False
    inputs = inputs[distinct]
    if np.mean(_others_alike(inputs)[is_copied] > 0) > MAX_CONFLICT_SHARE:
        return False
    neighbours = np.zeros(len(distinct))
    neighbours_per_copy = 0.0
    for column in cells[:, distinct]:
        neighbours += _others_alike(inputs - column)
        neighbours_per_copy += len(column) / (1 + _others_alike(column).mean()) - 1

    def is_unexplained(of_class: np.ndarray) -> bool:
        lone = is_copied[of_class & (neighbours == 0)]
        near = is_copied[of_class & (neighbours > 0)]
        implied = len(lone) * neighbours[of_class].mean() / neighbours_per_copy
        if not lone.sum() > CHANCE_MARGIN * (implied + implied**0.5):
            return False
        return not len(near) or lone.mean() > MIN_LONE_RATIO * near.mean()

    return any(is_unexplained(classes[distinct] == each) for each in np.unique(classes))


def recurrence(earlier: np.ndarray, later: np.ndarray) -> float:
    """`Feature.recurrence`, from one column's cells in training rows and in later ones."""
    is_repeated = _others_alike(earlier) > 0
    if is_repeated.mean() * len(later) < MIN_REPEATS:
        return 1.0
    share = np.isin(later, earlier).mean() / is_repeated.mean()
    return 0.0 if share < MIN_RECURRENCE else round(min(1.0, float(share)), 2)
