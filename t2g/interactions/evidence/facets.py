"""The ways in which one column can tell rows apart: by a number, by a level, or by the values of a list."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from scipy import sparse

from data_pipeline.dataset.folder import Rows
from data_pipeline.dataset.schema import FIRST_VALUE, MISSING, RARE, Schema

DAY = 24 * 3600
FEW_VALUES = 16
"""A number with no more values than this is taken by its levels alone."""


def levels_of(*keys: np.ndarray) -> np.ndarray:
    """(rows,) from 0: equal for the rows that agree in all the keys."""
    levels = np.unique(keys[0], return_inverse=True)[1]
    for key in keys[1:]:
        values, own = np.unique(key, return_inverse=True)
        levels = np.unique(levels * len(values) + own, return_inverse=True)[1]
    return levels


@dataclass(frozen=True, eq=False)
class Facet:
    """One view of a column, or the identity of a group of rows."""

    kind: Literal["number", "level", "list"]
    values: np.ndarray
    """(rows,), or a list's codes, (rows, entries). Levels are whole numbers from 0."""

    @cached_property
    def order(self) -> np.ndarray:
        return np.argsort(self.values, kind="stable")

    @cached_property
    def common(self) -> np.ndarray:
        """The levels or the list's values that several rows hold, commonest first."""
        values, counts = np.unique(self.values, return_counts=True)
        is_kept = (counts > 1) & ((values != MISSING) | (self.kind != "list"))
        return values[is_kept][np.argsort(-counts[is_kept], kind="stable")]

    def neighbours(self) -> tuple[np.ndarray, np.ndarray]:
        """Pairs of rows that this facet holds to be alike: those of one level, or with adjacent numbers."""
        first, second = self.order[:-1], self.order[1:]
        is_alike = (self.values[first] == self.values[second]) | (self.kind == "number")
        return first[is_alike], second[is_alike]

    def indicators(self, most: int) -> sparse.csr_array:
        """(rows, up to most), for the commonest levels or values."""
        chosen = self.common[:most]
        places = np.full(self.values.max() + 1, -1)
        places[chosen] = np.arange(len(chosen))
        columns = places[self.values].reshape(len(self.values), -1)
        rows, entries = np.nonzero(columns >= 0)
        shape = (len(columns), len(chosen))
        return sparse.csr_array((np.ones(len(rows)), (rows, columns[rows, entries])), shape=shape)

    def hats(self, intervals: int, rows: np.ndarray | slice = slice(None)) -> sparse.csr_array:
        """Piecewise-linear functions of a number, which sum to 1. The knots are at its quantiles among these rows."""
        shares = np.linspace(0, 1, intervals + 1)
        knots = np.unique(np.quantile(self.values[rows], shares, method="nearest"))
        position = np.interp(self.values, knots, np.arange(len(knots)))
        below = position.astype(int)
        heights = np.column_stack([1 - (position - below), position - below])
        columns = np.column_stack([below, np.minimum(below + 1, len(knots) - 1)])
        starts = np.arange(0, heights.size + 1, 2)
        return sparse.csr_array((heights.ravel(), columns.ravel(), starts), shape=(len(below), len(knots)))

    def bins(self, count: int) -> np.ndarray:
        """Each row's level, or its number's bin among `count` of about one size."""
        if self.kind == "list":
            return levels_of(*self.values.T)
        if self.kind == "level":
            return self.values
        edges = np.quantile(self.values, np.arange(1, count) / count)
        return np.searchsorted(edges, self.values)


def facets_by_column(schema: Schema, rows: Rows) -> list[list[Facet]]:
    """Those of each column, the most telling first. One that is the same in all rows is left out."""
    numbers = dict(zip(schema.numeric, rows.numbers.T, strict=True))
    features_by_column: list[list[int]] = [[] for _ in schema.columns]
    for feature, column in enumerate(schema.column_of):
        features_by_column[column].append(feature)
    lists = schema.lists
    facets = []
    for features in features_by_column:
        own = [Facet("list", rows.codes[:, lists[i]]) for i in features if i in lists]
        for i in features:
            own += _of_feature(schema, i, rows.codes[:, i], numbers.get(i))
        own += _of_calendar(schema, rows, {schema.features[i].form: i for i in features}, numbers)
        facets.append([facet for facet in own if (facet.values != facet.values[0]).any()])
    return facets


def _of_feature(schema: Schema, place: int, codes: np.ndarray, numbers: np.ndarray | None) -> Iterator[Facet]:
    if numbers is None:
        yield Facet("level", codes)
    elif len(np.unique(numbers)) <= FEW_VALUES:
        yield Facet("level", levels_of(numbers, codes == MISSING))
    else:
        yield Facet("number", numbers)
        # A whole number that has a code of its own may be an id. Bins add nothing to the number itself.
        yield Facet("level", np.where(codes < FIRST_VALUE + schema.features[place].values, codes, RARE))


def _of_calendar(schema: Schema, rows: Rows, forms: dict[str, int], numbers: dict[int, np.ndarray]) -> Iterator[Facet]:
    """What a time tells by itself, though no one of its features does: the hour of the week, and the time of day."""
    if {"weekday", "hour"} <= forms.keys():
        yield Facet("level", levels_of(rows.codes[:, forms["weekday"]], rows.codes[:, forms["hour"]]))
    if {"time", "hour"} <= forms.keys():
        scale = schema.features[forms["time"]].scale
        if scale is not None and not scale.heavy:
            seconds = scale.restore(0) + numbers[forms["time"]].astype(float) * scale.deviation * scale.width
            yield Facet("number", seconds % DAY)
