"""Crossed nodes. A cross has a code for each common cell of two or three columns, such as one airport on one day."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from data_pipeline.dataset.schema import FIRST_VALUE, MISSING, RARE, Feature, Schema

MOST_KEYS = 1 << 62
"""A cell's key is an int64, so the levels of a cross's views may multiply to no more than this."""
NO_KEY = -1
PLACING_ROUNDS = 200


@dataclass(frozen=True)
class View:
    """What a cross takes of a feature: its code, or the bin floor(number * scale + shift) of its number."""

    name: str
    feature: int
    levels: int
    """Level 0 is a missing value. Bins wrap around the others, which is how a time gives its time of day."""
    scale: float = 0.0
    """0 takes the code."""
    shift: float = 0.0


@dataclass(frozen=True, eq=False)
class Cross:
    """A node of its own for some views together. A cell that has no code is RARE."""

    views: tuple[View, ...]
    cells: np.ndarray
    """The int64 keys of the cells that have codes, in the order of their codes."""
    gain: float | None = None
    """The share of the held-out loss that it removed in the search. None for a cross that was asked for."""

    @property
    def name(self) -> str:
        return " x ".join(view.name for view in self.views)

    def columns(self, schema: Schema) -> list[str]:
        """The user's own columns."""
        return list(dict.fromkeys(schema.features[view.feature].column for view in self.views))


def key_count(views: Sequence[View]) -> int:
    return prod(view.levels for view in views)


def with_crossed_features(schema: Schema, crosses: Sequence[Cross]) -> Schema:
    """The schema of a network's nodes, in which each cross is one more category."""
    crossed = (Feature(cross.name, cross.name, "text", values=len(cross.cells)) for cross in crosses)
    return replace(schema, features=(*schema.features, *crossed))


def crosses_as_arrays(crosses: Sequence[Cross]) -> tuple[list[dict[str, Any]], dict[str, np.ndarray]]:
    """For an archive: what JSON can hold, and the arrays."""
    records = [{"views": list(map(asdict, cross.views)), "gain": cross.gain} for cross in crosses]
    return records, {f"cells{i}": cross.cells for i, cross in enumerate(crosses)}


def take_crosses(records: Sequence[Mapping[str, Any]], arrays: dict[str, np.ndarray]) -> tuple[Cross, ...]:
    """The inverse of `crosses_as_arrays`. It removes the crosses' arrays from the others."""
    return tuple(
        Cross(tuple(View(**view) for view in record["views"]), arrays.pop(f"cells{i}"), record["gain"])
        for i, record in enumerate(records)
    )


class CellKeys(nn.Module):
    """The key of each row's cell in each of some crosses: its views' levels, as the digits of one number."""

    features: Tensor
    number_places: Tensor
    is_binned: Tensor
    bins: Tensor
    grid: Tensor
    digits: Tensor
    radices: Tensor

    def __init__(self, schema: Schema, crosses: Sequence[Sequence[View]]) -> None:
        super().__init__()
        views = list(dict.fromkeys(view for cross in crosses for view in cross))
        self.has_bins = any(view.scale for view in views)
        number_places = {feature: place for place, feature in enumerate(schema.numeric)}

        # A cross with fewer views than the longest is padded with digits that count for nothing.
        digits = np.zeros((max(map(len, crosses)), len(crosses)), np.int64)
        radices = np.zeros_like(digits)
        for i, cross in enumerate(crosses):
            for place, view in enumerate(cross):
                digits[place, i] = views.index(view)
                radices[place, i] = key_count(cross[place + 1 :])

        buffers = {
            "features": [view.feature for view in views],
            "number_places": [number_places.get(view.feature, 0) for view in views],
            "is_binned": [bool(view.scale) for view in views],
            "bins": [view.levels - 1 for view in views],
            "digits": digits,
            "radices": radices,
            # As the bits of float64, which `Module.float` would otherwise round.
            "grid": np.array([[view.scale for view in views], [view.shift for view in views]]).view(np.int64),
        }
        for name, values in buffers.items():
            self.register_buffer(name, torch.tensor(values), persistent=False)

    def forward(self, codes: Tensor, numbers: Tensor) -> Tensor:
        """codes, numbers: as a dataset holds them. Returns (rows, crosses) int64."""
        levels = codes.index_select(1, self.features).long()
        if self.has_bins:
            scale, shift = self.grid.view(torch.float64)
            positions = numbers.index_select(1, self.number_places).double() * scale + shift
            bins = 1 + positions.floor().long() % self.bins
            levels = torch.where(self.is_binned & (levels != MISSING), bins, levels)
        keys = levels.index_select(1, self.digits[0]) * self.radices[0]
        for digit, radix in zip(self.digits[1:], self.radices[1:], strict=True):
            keys = keys + levels.index_select(1, digit) * radix
        return keys


class CrossCodes(nn.Module):
    """Each row's code in each cross, by cuckoo hashing: a known key lies in one of two slots.

    That takes a fixed, small number of tensor operations, on any device and in ONNX alike.
    """

    sizes: Tensor
    starts: Tensor
    slot_keys: Tensor
    slot_codes: Tensor

    def __init__(self, schema: Schema, crosses: Sequence[Cross]) -> None:
        super().__init__()
        self.keys = CellKeys(schema, [cross.views for cross in crosses])
        sizes, owners = zip(*(_place(cross.cells) for cross in crosses), strict=True)
        keys = [np.append(cross.cells, NO_KEY)[owner] for cross, owner in zip(crosses, owners, strict=True)]
        all_sizes = np.array(sizes)
        starts = np.cumsum(all_sizes).reshape(all_sizes.shape) - all_sizes
        buffers = {
            "sizes": all_sizes.T,
            "starts": starts.T,
            "slot_keys": np.concatenate(keys),
            "slot_codes": FIRST_VALUE + np.concatenate(owners).astype(np.int32),
        }
        for name, values in buffers.items():
            self.register_buffer(name, torch.from_numpy(np.ascontiguousarray(values)), persistent=False)

    def forward(self, codes: Tensor, numbers: Tensor) -> Tensor:
        """Returns (rows, crosses) int32."""
        keys = self.keys(codes, numbers)
        first = (self.starts[0] + keys % self.sizes[0]).flatten()
        second = (self.starts[1] + keys % self.sizes[1]).flatten()
        wanted = keys.flatten()
        slots = torch.where(self.slot_keys.index_select(0, first) == wanted, first, second)
        is_known = self.slot_keys.index_select(0, slots) == wanted
        return torch.where(is_known, self.slot_codes.index_select(0, slots), RARE).view_as(keys)


def _place(keys: np.ndarray) -> tuple[tuple[int, int], np.ndarray]:
    """The sizes of two tables, and for each of their slots the position of its key, or -1."""
    size = 3 * len(keys) // 2 + 2
    while True:
        sizes = (_next_prime(size), _next_prime(size + size // 7 + 8))
        choices = np.stack([keys % sizes[0], sizes[0] + keys % sizes[1]])
        owners = np.full(sum(sizes), -1)
        waiting = np.arange(len(keys))
        for turn in range(PLACING_ROUNDS):
            # Each waiting key claims its slot in one of the tables. Those that lose, or are pushed out, try the other.
            slots = choices[turn % 2, waiting]
            before = owners[slots]
            owners[slots] = waiting
            has_won = owners[slots] == waiting
            waiting = np.concatenate([waiting[~has_won], before[has_won & (before >= 0)]])
            if not len(waiting):
                return sizes, owners
        size += size // 5 + 1


def _next_prime(number: int) -> int:
    while (number % np.arange(2, int(number**0.5) + 1) == 0).any():
        number += 1
    return number
