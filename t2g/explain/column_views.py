"""The views of a column that the test of a pair takes, and the additive basis that they span."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from scipy import sparse
from scipy.ndimage import maximum_filter1d

from data_pipeline.dataset.records import Rows
from data_pipeline.dataset.schema import FIRST_VALUE, MISSING, RARE, Schema

DAY = 24 * 3600
FEW_VALUES = 16
"""A number with no more values than this is taken by its levels alone."""
MAX_KNOTS = 16
MAX_LEVELS = 300
FAVOUR = 4
"""A column of a tested pair gets so many times the functions of another."""
NARROWEST_WINDOW = 4
MIN_WINDOW_WEIGHT = 2.0
MIN_JUMP = 4.0
"""The least size of a jump, in standard errors."""


def levels_of(*keys: np.ndarray) -> np.ndarray:
    """A level for each row, (rows,) from 0, which is equal for the rows that agree in all the keys."""
    levels = np.unique(keys[0], return_inverse=True)[1]
    for key in keys[1:]:
        values, own = np.unique(key, return_inverse=True)
        levels = np.unique(levels * len(values) + own, return_inverse=True)[1]
    return levels


def beyond_margins(term: np.ndarray, margins: Iterable[np.ndarray], weights: np.ndarray) -> np.ndarray:
    """A term less its mean in each level of each margin in turn. All arrays are (rows,)."""
    for levels in margins:
        term = term - (np.bincount(levels, weights * term) / np.bincount(levels, weights).clip(1e-9))[levels]
    return term


@dataclass(frozen=True, eq=False)
class Facet:
    """One view of a column, or the identity of a group of rows."""

    kind: Literal["number", "level", "list"]
    values: np.ndarray
    """(rows,), or a list's codes, (rows, entries). Levels are whole numbers from 0."""

    @cached_property
    def common(self) -> np.ndarray:
        """The levels or the list's values that several rows hold, commonest first."""
        values, counts = np.unique(self.values, return_counts=True)
        is_kept = (counts > 1) & ((values != MISSING) | (self.kind != "list"))
        return values[is_kept][np.argsort(-counts[is_kept], kind="stable")]

    @cached_property
    def neighbours(self) -> tuple[np.ndarray, np.ndarray]:
        """Pairs of rows that this facet holds to be alike: those of one level, or with adjacent numbers."""
        order = np.argsort(self.values, kind="stable")
        first, second = order[:-1], order[1:]
        is_alike = (self.values[first] == self.values[second]) | (self.kind == "number")
        return first[is_alike], second[is_alike]

    def indicators(self, most: int) -> sparse.csr_array:
        """Indicator columns of the commonest levels or values, (rows, up to most)."""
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
        """Each row's level, or its number's bin among `count` of about one size. A very common number is apart."""
        if self.kind == "list":
            return levels_of(*self.values.T)
        if self.kind == "level":
            return self.values
        values, counts = np.unique(self.values, return_counts=True)
        is_commonest = self.values == values[counts.argmax()]
        edges = np.quantile(self.values[~is_commonest], np.arange(1, count) / count)
        is_apart = is_commonest & (counts.max() > len(self.values) / count)
        return np.where(is_apart, count, np.searchsorted(edges, self.values))


def facets_by_column(schema: Schema, rows: Rows) -> list[list[Facet]]:
    """Each column's facets, the most telling first. A facet that is the same in all rows is left out."""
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


def steps(numbers: Sequence[Facet], residuals: np.ndarray, weights: np.ndarray, most: int) -> list[np.ndarray]:
    """Stumps, each (rows,), at the clearest jumps that the residuals make along any of the numbers."""
    jumps = [(size, facet, value) for facet in numbers for size, value in _jumps(facet.values, residuals, weights)]
    clearest = sorted(jumps, key=lambda jump: -jump[0])[:most]
    return [(facet.values >= value).astype(float) for _, facet, value in clearest]


def _jumps(values: np.ndarray, residuals: np.ndarray, weights: np.ndarray) -> Iterator[tuple[float, float]]:
    """Yield each jump in the residuals: its size in standard errors, and its value. Narrow windows go first."""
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
        for peak in np.flatnonzero(sizes == maximum_filter1d(sizes, 2 * width - 1).clip(least)):
            cut = cuts[peak]
            if not is_taken[cut - width : cut + width].any():
                is_taken[cut] = True
                yield sizes[peak], values[cut]
        width *= 2
