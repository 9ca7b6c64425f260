"""What a worker sends in a step, and what it receives: one buffer each, of a size that never changes."""

from typing import Any

import torch
from torch import Tensor


class Messages:
    """A message holds sums in fixed point, each entry's table row, and each entry's gradient."""

    def __init__(self, sums: int, entries: int, width: int, like: Tensor, workers: int) -> None:
        """like: has the gradients' type and device. sums and entries are multiples of 16, which aligns each part."""
        self.dtypes = (torch.int64, torch.int32, like.dtype)
        self.part_bytes = [8 * sums, 4 * entries, like.element_size() * entries * width]
        self.entries = entries
        self.own = like.new_zeros(sum(self.part_bytes), dtype=torch.uint8)
        self.received = self.own[None] if workers == 1 else self.own.new_zeros(workers, len(self.own))
        self.own_sums, self.own_rows, self.own_values = self._parts(self.own)
        self.all_sums, self.all_rows, self.all_values = self._parts(self.received)
        self.sums = self.own_sums if workers == 1 else torch.zeros_like(self.own_sums)
        """Over all workers."""

    def _parts(self, messages: Tensor) -> list[Tensor]:
        parts = messages.split(self.part_bytes, dim=-1)
        return [part.view(dtype) for part, dtype in zip(parts, self.dtypes, strict=True)]

    def add_up_sums(self) -> None:
        torch.sum(self.all_sums, dim=0, out=self.sums)

    def arguments(self) -> dict[str, Any]:
        return {
            "own_sums": self.own_sums,
            "own_rows": self.own_rows,
            "own_values": self.own_values,
            "own_entries": self.entries,
            "sums": self.sums,
            "all_rows": self.all_rows,
            "rows_stride": len(self.own) // self.all_rows.element_size(),
            "all_values": self.all_values,
            "values_stride": len(self.own) // self.all_values.element_size(),
            "SUMS": len(self.sums),
        }
