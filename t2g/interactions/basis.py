"""Functions of one column each, which together can take the form of any additive model."""

import numpy as np

from data_pipeline.dataset.folder import Rows
from data_pipeline.dataset.schema import Schema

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
    return bool((effect - curves @ np.linalg.lstsq(curves, effect)[0]).var() > ROUGH * effect.var())


def additive_basis(
    schema: Schema, rows: Rows, effects: dict[int, np.ndarray], room: int
) -> tuple[np.ndarray, np.ndarray]:
    """At most about `room` functions (rows, functions), and the model's own `effects` of some columns.

    Those columns get the most.

    Also returns (rows, columns): whether the basis can give the row's value of that column an effect of its own.
    """
    column_of = schema.column_of
    parts = [np.ones((len(rows.row), 1)), *(effect[:, None] for effect in effects.values())]
    covered = np.ones((len(rows.row), len(schema.columns)), dtype=bool)
    numbers = dict(zip(schema.numeric, rows.numbers.T, strict=True))
    counted = (np.unique(codes, return_counts=True) for codes in rows.codes.T)
    commonest = [values[np.argsort(-counts, kind="stable")] for values, counts in counted]
    shares = np.where(np.isin(column_of, list(effects)), 4, 1)
    # Those that need little come first, and leave their room to the others.
    needs = [len(codes) + MOST_KNOTS * (i in numbers) for i, codes in enumerate(commonest)]
    left = int(shares.sum())
    for i in np.argsort(needs / shares, kind="stable"):
        size = min(MOST_FUNCTIONS, room * shares[i] // left)
        curves = hats(numbers[i], min(size, MOST_KNOTS)) if i in numbers and size else parts[0][:, :0]
        codes = commonest[i][: size - curves.shape[1]]
        parts += [curves, indicators := rows.codes[:, i, None] == codes]
        effect, has_values = effects.get(column_of[i]), schema.features[i].values > MOST_KNOTS
        if i not in numbers or (has_values and effect is not None and _is_rough(numbers[i], effect)):
            covered[:, column_of[i]] &= indicators.any(axis=1)
        room, left = room - curves.shape[1] - len(codes), left - shares[i]
    return np.hstack(parts), covered
