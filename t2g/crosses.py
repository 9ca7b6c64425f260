"""Crossed nodes. A cross has a code for each common cell of two or three columns, such as one airport on one day."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from math import prod
from typing import Any

import numpy as np

from data_pipeline.dataset.schema import FIRST_VALUE, RARE, Feature, Schema

MAX_KEYS = 1 << 62
"""A cell's key is an int64, so the levels of a cross's views may multiply to no more than this."""
NO_KEY = -1
GRID_UNIT = 2.0**-32
"""A view's scale and shift are rounded to multiples of this."""
RATE_LEVELS = 31
COUNT_LEVELS = 8
"""An aggregate has a code for each level of a cell's past label rate, at each level of its count."""
DECAYS = {"past": 0.97, "recent": 0.7}
"""A key has these two aggregates. Each keeps this share of its sums from one block of rows to the next."""


@dataclass(frozen=True)
class View:
    """What a cross takes of a feature: its code, or the bin floor(number * scale + shift) of its number."""

    name: str
    feature: int
    levels: int
    """Level 0 is a missing value. Bins wrap around the others, which is how a time gives its time of day."""
    scale: float = 0.0
    """A scale of 0 takes the code."""
    shift: float = 0.0


@dataclass(frozen=True, eq=False)
class Cross:
    """A combination of views, as one category. A cell that has no code is RARE."""

    views: tuple[View, ...]
    cells: np.ndarray
    """The int64 keys of the cells that have codes, in the order of their codes."""
    gain: float | None = None
    """The share of the held-out loss that it removed in the search. None for a cross that was asked for."""
    has_node: bool = True
    """A cross without a node is only in the additive blend. Crosses that have nodes are listed first."""

    memory: str | None = None
    """For an aggregate, a key of DECAYS. Its node is given the code of what a cell has done lately, not the cell's."""
    states: np.ndarray | None = None
    """An aggregate's code for each cell, at the end of the training rows."""

    @property
    def name(self) -> str:
        name = " x ".join(view.name for view in self.views)
        return f"{name} ({self.memory})" if self.memory else name

    @property
    def values(self) -> int:
        """How many codes it has, besides MISSING and RARE."""
        return RATE_LEVELS * COUNT_LEVELS if self.memory else len(self.cells)

    @property
    def cell_codes(self) -> np.ndarray:
        """The code of each cell."""
        return FIRST_VALUE + np.arange(len(self.cells)) if self.states is None else self.states

    def codes_of(self, keys: np.ndarray) -> np.ndarray:
        """What `CrossCodes` gives for these keys, by a plain search."""
        order = np.argsort(self.cells, kind="stable")
        cells = np.append(self.cells[order], NO_KEY)
        codes = np.append(self.cell_codes[order], RARE)
        places = np.searchsorted(cells[:-1], keys)
        return np.where((cells[places] == keys) & (keys != NO_KEY), codes[places], RARE)

    def columns(self, schema: Schema) -> list[str]:
        """The user's own columns."""
        return list(dict.fromkeys(schema.features[view.feature].column for view in self.views))


def key_count(views: Sequence[View]) -> int:
    return prod(view.levels for view in views)


def with_crossed_features(schema: Schema, crosses: Sequence[Cross]) -> Schema:
    """The schema in which each cross is one more category."""
    crossed = (Feature(cross.name, cross.name, "text", values=cross.values) for cross in crosses)
    return replace(schema, features=(*schema.features, *crossed))


def code_starts(schema: Schema, crosses: Sequence[Cross]) -> np.ndarray:
    """Where the codes of each feature and then of each cross start, when all are numbered in turn. Then their end."""
    return np.cumsum([0, *(feature.codes for feature in with_crossed_features(schema, crosses).features)])


def crosses_as_arrays(crosses: Sequence[Cross]) -> tuple[list[dict[str, Any]], dict[str, np.ndarray]]:
    """Split the crosses into JSON records and arrays, for an archive."""
    records = []
    arrays = {}
    for i, cross in enumerate(crosses):
        views = list(map(asdict, cross.views))
        records.append({"views": views, "gain": cross.gain, "has_node": cross.has_node, "memory": cross.memory})
        arrays[f"cells{i}"] = cross.cells
        if cross.states is not None:
            arrays[f"states{i}"] = cross.states
    return records, arrays


def take_crosses(records: Sequence[Mapping[str, Any]], arrays: dict[str, np.ndarray]) -> tuple[Cross, ...]:
    """The inverse of `crosses_as_arrays`. It removes the crosses' arrays from the others."""
    crosses = []
    for i, record in enumerate(records):
        views = tuple(View(**view) for view in record["views"])
        stored = {"views": views, "cells": arrays.pop(f"cells{i}"), "states": arrays.pop(f"states{i}", None)}
        crosses.append(Cross(**{**record, **stored}))
    return tuple(crosses)
