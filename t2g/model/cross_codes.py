"""From a row's codes and numbers to its code in each cross."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from data_pipeline.dataset.schema import MISSING, RARE, Schema
from t2g.crosses import GRID_UNIT, NO_KEY, Cross, View, key_count
from t2g.model.layers import constant

PLACING_ROUNDS = 200


class CellKeys(nn.Module):
    """The key of each row's cell in each of some crosses: its views' levels, as the digits of one number."""

    def __init__(self, schema: Schema, crosses: Sequence[Sequence[View]]) -> None:
        super().__init__()
        views = list(dict.fromkeys(view for cross in crosses for view in cross))
        binned = [view for view in views if view.scale]
        views = [*binned, *(view for view in views if not view.scale)]
        self.binned = len(binned)
        self.features = constant([view.feature for view in views])
        self.number_places = constant([schema.numeric.index(view.feature) for view in binned], torch.int64)
        self.bins = constant([[view.levels - 1] for view in binned], torch.int64)
        # In fixed point, since `Module.float` would round a float64.
        self.scales = constant([[round(view.scale / GRID_UNIT)] for view in binned], torch.int64)
        self.shifts = constant([[round(view.shift / GRID_UNIT)] for view in binned], torch.int64)

        # A cross with fewer views than the longest is padded with digits that count for nothing.
        digits = np.zeros((max(map(len, crosses)), len(crosses)), np.int64)
        radices = np.zeros_like(digits)
        for i, cross in enumerate(crosses):
            for place, view in enumerate(cross):
                digits[place, i] = views.index(view)
                radices[place, i] = key_count(cross[place + 1 :])
        self.digits = constant(digits)
        self.radices = constant(radices[..., None])

    def forward(self, codes: Tensor, numbers: Tensor) -> Tensor:
        """Each row's cell keys, (crosses, rows) int64. codes, numbers: as a dataset holds them."""
        levels = codes.T.index_select(0, self.features).long()
        if self.binned:
            values = numbers.T.index_select(0, self.number_places).double()
            positions = (values * self.scales.double() + self.shifts.double()) * GRID_UNIT
            bins = 1 + positions.floor().long() % self.bins
            levels = torch.cat([bins * (levels[: self.binned] != MISSING), levels[self.binned :]])
        keys = levels.index_select(0, self.digits[0]) * self.radices[0]
        for place in range(1, len(self.digits)):
            keys = keys + levels.index_select(0, self.digits[place]) * self.radices[place]
        return keys


class CrossCodes(nn.Module):
    """Each row's code in each cross, by cuckoo hashing: a known key lies in one of two slots.

    That takes a fixed, small number of tensor operations, on any device and in ONNX alike.
    """

    def __init__(self, schema: Schema, crosses: Sequence[Cross]) -> None:
        super().__init__()
        self.keys = CellKeys(schema, [cross.views for cross in crosses])
        sizes, owners = zip(*(_place(cross.cells) for cross in crosses), strict=True)
        keys = [np.append(cross.cells, NO_KEY)[owner] for cross, owner in zip(crosses, owners, strict=True)]
        codes = [np.append(cross.cell_codes, RARE)[owner] for cross, owner in zip(crosses, owners, strict=True)]
        all_sizes = np.array(sizes)
        starts = np.cumsum(all_sizes).reshape(all_sizes.shape) - all_sizes
        self.sizes = constant(all_sizes.T[..., None])
        self.starts = constant(starts.T[..., None])
        self.slot_keys = constant(np.concatenate(keys))
        self.slot_codes = constant(np.concatenate(codes), torch.int32)

    def forward(self, codes: Tensor, numbers: Tensor) -> Tensor:
        """Each row's codes, (rows, crosses) int32."""
        keys = self.keys(codes, numbers)
        first = (self.starts[0] + keys % self.sizes[0]).flatten()
        second = (self.starts[1] + keys % self.sizes[1]).flatten()
        wanted = keys.flatten()
        slots = torch.where(self.slot_keys.index_select(0, first) == wanted, first, second)
        is_known = self.slot_keys.index_select(0, slots) == wanted
        return torch.where(is_known, self.slot_codes.index_select(0, slots), RARE).view_as(keys).T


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
