"""A small table that stands in for one that this process does not hold, so that no kernel needs to know of that."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from data_pipeline.dataset.schema import MISSING, RARE


class RowSource(Protocol):
    """Fills the slots of a `Window` with the table's rows."""

    def row_ranges(self, rows: int) -> list[int]:
        """The lengths of consecutive ranges of so many rows of data, each of which fits the window."""

    def plan(self, codes: Tensor, lengths: Sequence[int]) -> Tensor:
        """The window's codes for consecutive row ranges of these lengths."""

    def fetch(self) -> None:
        """Put into the window what the next of those ranges reads."""


class Located(NamedTuple):
    """Some rows of data, as a window holds them."""

    wanted: Tensor
    """(rows, entries with slots): rows of the table. -1 stands for a resident one."""
    places: Tensor
    """The same shape: where in the window each row is, or the slot for it."""


class Window(nn.Module):
    """Each column has its resident rows, and then a slot for each of its entries in `capacity` rows of data.

    A column's resident rows keep their order, and begin with MISSING and RARE. A wholly resident column has no slots.
    """

    resident: Tensor
    """The table's rows that the window always holds, ascending."""
    resident_places: Tensor
    slotted: Tensor
    """The entries whose columns have slots."""
    table_starts: Tensor
    window_starts: Tensor
    first_slots: Tensor

    def __init__(self, table_starts: np.ndarray, node_of: np.ndarray, resident: np.ndarray, capacity: int) -> None:
        """table_starts: of each column, and then the table's end. node_of: the column of each entry."""
        super().__init__()
        self.capacity = capacity
        resident = np.union1d(resident, table_starts[:-1, None] + [MISSING, RARE])
        resident_starts = np.searchsorted(resident, table_starts)
        resident_counts = np.diff(resident_starts)
        has_slots = resident_counts < np.diff(table_starts)
        self.starts = np.cumsum([0, *(resident_counts + has_slots * np.bincount(node_of) * capacity)])
        """Of each column within the window, and then its end."""

        slotted = np.flatnonzero(has_slots[node_of])
        nodes = node_of[slotted]
        next_slots = self.starts[:-1] + resident_counts
        first_slots = []
        for node in nodes:
            first_slots.append(next_slots[node])
            next_slots[node] += capacity
        shifts = np.repeat(self.starts[:-1] - resident_starts[:-1], resident_counts)
        buffers = {
            "resident": resident,
            "resident_places": np.arange(len(resident)) + shifts,
            "slotted": slotted,
            "table_starts": table_starts[nodes],
            "window_starts": self.starts[nodes],
            "first_slots": first_slots,
        }
        for name, values in buffers.items():
            self.register_buffer(name, torch.from_numpy(np.array(values, np.int32)), persistent=False)

    def split(self, rows: int, ranges: int = 1) -> list[int]:
        """The lengths of the row ranges that fit, followed by empty ones if that gives fewer than `ranges`."""
        starts = self.capacity * np.arange(max(ranges, -(-rows // self.capacity)))
        return np.clip(rows - starts, 0, self.capacity).tolist()

    def find(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Whether each of the table's rows is resident, and if so its position among those."""
        positions = torch.searchsorted(self.resident, rows.contiguous()).clamp(max=len(self.resident) - 1)
        return self.resident[positions] == rows, positions

    def locate(self, codes: Tensor, lengths: Sequence[int]) -> Located:
        """codes: (rows, entries), in consecutive ranges of these lengths. Each range has the slots to itself."""
        if max(lengths) > self.capacity:
            raise ValueError(f"{max(lengths):,} rows do not fit a window of {self.capacity:,}.")
        within = torch.cat([torch.arange(length, dtype=torch.int32, device=codes.device) for length in lengths])
        rows = codes.index_select(1, self.slotted).int() + self.table_starts
        is_resident, positions = self.find(rows)
        slots = self.first_slots + within[:, None]
        places = torch.where(is_resident, self.resident_places[positions], slots)
        return Located(rows.masked_fill(is_resident, -1), places)

    def own_codes(self, codes: Tensor, places: Tensor) -> Tensor:
        """The codes that index the window. places: as `Located` has them."""
        return codes.int().index_copy(1, self.slotted.long(), places - self.window_starts)
