"""Functions of one column each, which together can take the form of any additive model."""

import numpy as np

from data_pipeline.dataset.folder import Rows
from data_pipeline.dataset.schema import MISSING, Schema

MOST_KNOTS = 16
MOST_FUNCTIONS = 300
ROUGH = 0.3
"""A number is an id if a smooth curve leaves this share of its effect's variance unexplained."""


def hats(values: np.ndarray, count: int) -> np.ndarray:
    """(rows, up to count): piecewise-linear functions with knots at the values' quantiles."""
    knots = np.unique(np.quantile(values, np.linspace(0, 1, count + 1)))
    return np.transpose([np.interp(values, knots, peak) for peak in np.eye(len(knots))])[:, 1:]


def _is_rough(values: np.ndarray, effect: np.ndarray) -> bool:
    curves = np.column_stack([np.ones(len(values)), hats(values, MOST_KNOTS)])
    unexplained = effect - curves @ np.linalg.lstsq(curves, effect)[0]
    return bool(unexplained.var() > ROUGH * effect.var())


def _commonest_first(codes: np.ndarray) -> np.ndarray:
    values, counts = np.unique(codes, return_counts=True)
    return values[np.argsort(-counts, kind="stable")]


def additive_basis(
    schema: Schema, rows: Rows, effects: dict[int, np.ndarray], budget: int
) -> tuple[np.ndarray, np.ndarray]:
    """The basis (rows, functions), and whether it can give each row's value an effect of its own, (rows, columns).

    effects: the model's own effects of some columns. They join the basis, and those columns get the most functions.
    budget: about how many other functions there may be.
    """
    column_of = schema.column_of
    count = len(rows.row)
    functions = [np.ones((count, 1)), *(effect[:, None] for effect in effects.values())]
    covered = np.ones((count, len(schema.columns)), dtype=bool)
    numbers = dict(zip(schema.numeric, rows.numbers.T, strict=True))
    # A list has an indicator for each of its values, and any other feature for each of its codes.
    lists = schema.lists
    entries = [rows.codes[:, lists.get(i, slice(i, i + 1))] for i in range(len(schema.features))]
    commonest = [_commonest_first(own[own != MISSING] if i in lists else own) for i, own in enumerate(entries)]
    needs = [len(codes) + MOST_KNOTS * (i in numbers) for i, codes in enumerate(commonest)]
    shares = np.where(np.isin(column_of, list(effects)), 4, 1)
    shares_left = int(shares.sum())

    # The features that need little come first, and leave the rest of their share to the others.
    for i in np.argsort(needs / shares, kind="stable"):
        size = min(MOST_FUNCTIONS, budget * shares[i] // shares_left)
        curves = hats(numbers[i], min(size, MOST_KNOTS)) if i in numbers and size else np.empty((count, 0))
        codes = commonest[i][: size - curves.shape[1]]
        indicators = (entries[i][:, :, None] == codes).any(axis=1)
        functions += [curves, indicators]
        budget -= curves.shape[1] + len(codes)
        shares_left -= shares[i]

        effect = effects.get(column_of[i])
        has_many_values = schema.features[i].values > MOST_KNOTS
        acts_as_category = i not in numbers or (
            has_many_values and effect is not None and _is_rough(numbers[i], effect)
        )
        if acts_as_category:
            covered[:, column_of[i]] &= indicators.any(axis=1) | (i in lists and rows.codes[:, i] == MISSING)
    return np.hstack(functions), covered
