"""From a row's codes and numbers to its code in each cross."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from data_pipeline.dataset.schema import MISSING, RARE, Schema
from t2g.crosses import GRID_UNIT, NO_KEY, Cross, View, key_count

PLACING_ROUNDS = 200


class CellKeys(nn.Module):
    """The key of each row's cell in each of some crosses: its views' levels, as the digits of one number."""

    features: Tensor
    number_places: Tensor
    bins: Tensor
    scales: Tensor
    shifts: Tensor
    digits: Tensor
    radices: Tensor

    def __init__(self, schema: Schema, crosses: Sequence[Sequence[View]]) -> None:
        super().__init__()
        views = list(dict.fromkeys(view for cross in crosses for view in cross))
        binned = [view for view in views if view.scale]
        views = [*binned, *(view for view in views if not view.scale)]
        self.binned = len(binned)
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
            "number_places": [number_places[view.feature] for view in binned],
            "bins": [[view.levels - 1] for view in binned],
            # In fixed point, since `Module.float` would round a float64.
            "scales": [[round(view.scale / GRID_UNIT)] for view in binned],
            "shifts": [[round(view.shift / GRID_UNIT)] for view in binned],
            "digits": digits,
            "radices": radices[..., None],
        }
        for name, values in buffers.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.int64), persistent=False)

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

    sizes: Tensor
    starts: Tensor
    slot_keys: Tensor
    slot_codes: Tensor

    def __init__(self, schema: Schema, crosses: Sequence[Cross]) -> None:
        super().__init__()
        self.keys = CellKeys(schema, [cross.views for cross in crosses])
        sizes, owners = zip(*(_place(cross.cells) for cross in crosses), strict=True)
        keys = [np.append(cross.cells, NO_KEY)[owner] for cross, owner in zip(crosses, owners, strict=True)]
        codes = [np.append(cross.cell_codes, RARE)[owner] for cross, owner in zip(crosses, owners, strict=True)]
        all_sizes = np.array(sizes)
        starts = np.cumsum(all_sizes).reshape(all_sizes.shape) - all_sizes
        buffers = {
            "sizes": all_sizes.T[..., None],
            "starts": starts.T[..., None],
            "slot_keys": np.concatenate(keys),
            "slot_codes": np.concatenate(codes).astype(np.int32),
        }
        for name, values in buffers.items():
            self.register_buffer(name, torch.from_numpy(np.ascontiguousarray(values)), persistent=False)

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
