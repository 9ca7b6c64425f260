"""`RowAdagrad` through the kernels."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from t2g.backends.fused.layout import ZERO, kernel, subroutine
from t2g.backends.fused.rows import Groups, group
from t2g.backends.fused.threads import KernelThreads, Workspace
from t2g.backends.fused.vectors import LANES, add_to, fma, load, on_grid, prefetch, splat, store, total
from t2g.nn.sparse import RowAdagrad, RowGradients

ENTRIES_FOR_A_THREAD = 8192
MAX_THREADS = 8
"""Every thread looks through all entries for its own rows."""
AHEAD = 16
"""How many rows ahead memory is asked for."""


@kernel
def _select(rows: Any, thread: int, threads: int, own_entries: Any, own_rows: Any, count: int) -> int:
    """Append one thread's entries to the first `count`, and return the new count.

    The thread follows from a hash of each 16 rows, whose sums of squares share a cache line.
    """
    for entry in range(len(rows)):
        own_entries[count] = entry
        own_rows[count] = rows[entry]
        count += ((rows[entry] >> 4) * 40503 & 0xFFFF) * threads >> 16 == thread
    return count


@subroutine
def _update_row(table: Any, squares: Any, row: int, values: Any, at: int, width: int, rate: float) -> None:
    summed = splat(ZERO)
    for e in range(0, width, LANES):
        gradient = on_grid(load(values, at + e))
        summed = fma(gradient, gradient, summed)
    squares[row] += total(summed) / np.float32(width)
    factor = splat(-np.float32(rate) / np.sqrt(squares[row]))
    for e in range(0, width, LANES):
        gradient = on_grid(load(values, at + e))
        store(table, row * width + e, fma(factor, gradient, load(table, row * width + e)))


@kernel
def _update_singles(table: Any, squares: Any, own: Any, values: Any, sums: Any, rate: float) -> None:
    """The gradients of the repeated rows are added to `sums` instead. own: places in `values`, rows and slots."""
    entries, rows, slots = own
    width = values.shape[1]
    for i in range(len(rows)):
        ahead = min(i + AHEAD, len(rows) - 1)
        prefetch(table, np.intp(rows[ahead]) * width)
        prefetch(squares, rows[ahead])
        prefetch(values, np.intp(entries[ahead]) * width)
        at = np.intp(entries[i]) * width
        if slots[i] >= 0:
            for e in range(0, width, LANES):
                add_to(sums, np.intp(slots[i]) * width + e, load(values, at + e))
        else:
            _update_row(table, squares, np.intp(rows[i]), values, at, width, rate)


@kernel
def _update_repeated(table: Any, squares: Any, groups: Groups, count: int, gradient: Any, rate: float) -> None:
    """gradient: room for one."""
    width = len(gradient)
    for i in range(count):
        ahead = np.intp(groups.repeated[min(i + AHEAD, count - 1)])
        prefetch(table, ahead * width)
        prefetch(squares, ahead)
        for e in range(width):
            gradient[e] = groups.sums[i * width + e]
        _update_row(table, squares, np.intp(groups.repeated[i]), gradient, np.intp(0), width, rate)


class FusedAdagrad(RowAdagrad):
    """Each thread updates its own share of the table's rows. Any row may come more than once."""

    def __init__(self, table: Tensor, lr: float, threads: KernelThreads) -> None:
        super().__init__(table, lr)
        self.threads = threads
        self.part = (0, 1)
        """Of the rows, as `EmbeddingStore.share_updates` gives it."""
        # An update of no rows loads the kernels.
        nothing = RowGradients(torch.empty(0, dtype=torch.int32), table[:0].detach())
        self.update(table.detach(), self.state[table], [nothing], lr)

    def update(self, table: Tensor, state: dict[str, Tensor], parts: list[RowGradients], rate: float) -> None:
        arrays = [(rows.numpy(), values.numpy()) for rows, values in parts]
        entry_count = sum(len(rows) for rows, _ in arrays)
        part, parts_in_all = self.part
        width = table.shape[1]
        flat_table = table.numpy().ravel()
        squares = state["squares"].numpy()

        def update_own_rows(space: Workspace, thread: int, threads: int) -> None:
            own_entries = space.array("own_entries", entry_count + 1, np.int32)
            own_rows = space.array("own_rows", entry_count + 1, np.int32)
            ends = [0]
            for rows, _ in arrays:
                ends.append(
                    _select(rows, part * threads + thread, parts_in_all * threads, own_entries, own_rows, ends[-1])
                )
            groups = space.groups(ends[-1], width)
            _, repeated_count = group(own_rows[: ends[-1]], groups, width)
            for (_, values), start, end in zip(arrays, ends, ends[1:], strict=False):
                own = (own_entries[start:end], own_rows[start:end], groups.slots[start:end])
                _update_singles(flat_table, squares, own, values, groups.sums, rate)
            _update_repeated(flat_table, squares, groups, repeated_count, space.array("gradient", width), rate)

        most_threads = min(MAX_THREADS, entry_count // (parts_in_all * ENTRIES_FOR_A_THREAD))
        self.threads.run("update", most_threads, update_own_rows)
