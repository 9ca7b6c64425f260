"""Crossed nodes. A cross has a code for each common cell of two or three columns, such as one airport on one day."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from data_pipeline.dataset.schema import FIRST_VALUE, MISSING, RARE, Feature, Schema

MAX_KEYS = 1 << 62
"""A cell's key is an int64, so the levels of a cross's views may multiply to no more than this."""
NO_KEY = -1
GRID_UNIT = 2.0**-32
"""A view's scale and shift are rounded to multiples of this."""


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

    @property
    def name(self) -> str:
        return " x ".join(view.name for view in self.views)

    def codes_of(self, keys: np.ndarray) -> np.ndarray:
        """What `CrossCodes` gives for these keys, by a plain search."""
        cells, codes = self._sorted
        places = np.searchsorted(cells[:-1], keys)
        return np.where((cells[places] == keys) & (keys != NO_KEY), codes[places], RARE)

    @cached_property
    def _sorted(self) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(self.cells, kind="stable")
        return np.append(self.cells[order], NO_KEY), FIRST_VALUE + np.append(order, 0)

    def columns(self, schema: Schema) -> list[str]:
        """The user's own columns."""
        return list(dict.fromkeys(schema.features[view.feature].column for view in self.views))


def key_count(views: Sequence[View]) -> int:
    return prod(view.levels for view in views)


def keys_of_cells(schema: Schema, views: Sequence[View], codes: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """What `CellKeys` gives for a dataset's rows, (rows,) int64."""
    keys = np.zeros(len(codes), np.int64)
    for view in views:
        levels = codes[:, view.feature]
        if view.scale:
            values = numbers[:, list(schema.numeric).index(view.feature)].astype(np.float64)
            positions = (values * round(view.scale / GRID_UNIT) + round(view.shift / GRID_UNIT)) * GRID_UNIT
            levels = (1 + np.floor(positions).astype(np.int64) % (view.levels - 1)) * (levels != MISSING)
        keys *= view.levels
        keys += levels
    return keys


def with_crossed_features(schema: Schema, crosses: Sequence[Cross]) -> Schema:
    """The schema in which each cross is one more category."""
    crossed = (Feature(cross.name, cross.name, "text", values=len(cross.cells)) for cross in crosses)
    return replace(schema, features=(*schema.features, *crossed))


def code_starts(schema: Schema, crosses: Sequence[Cross]) -> np.ndarray:
    """Where the codes of each feature and then of each cross start, when all are numbered in turn. Then their end."""
    return np.cumsum([0, *(feature.codes for feature in with_crossed_features(schema, crosses).features)])


def crosses_as_arrays(crosses: Sequence[Cross]) -> tuple[list[dict[str, Any]], dict[str, np.ndarray]]:
    """Split the crosses into JSON records and arrays, for an archive."""
    records = [
        {"views": list(map(asdict, cross.views)), "gain": cross.gain, "has_node": cross.has_node} for cross in crosses
    ]
    return records, {f"cells{i}": cross.cells for i, cross in enumerate(crosses)}


def take_crosses(records: Sequence[Mapping[str, Any]], arrays: dict[str, np.ndarray]) -> tuple[Cross, ...]:
    """The inverse of `crosses_as_arrays`. It removes the crosses' arrays from the others."""
    return tuple(
        Cross(
            tuple(View(**view) for view in record["views"]), arrays.pop(f"cells{i}"), record["gain"], record["has_node"]
        )
        for i, record in enumerate(records)
    )
