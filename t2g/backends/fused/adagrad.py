"""`RowAdagrad` through the kernels."""

import numpy as np
import torch
from torch import Tensor

from t2g.backends.fused import rows as table_rows
from t2g.backends.fused.threads import KernelThreads, Workspace
from t2g.nn.sparse import RowAdagrad, RowGradients

ENTRIES_FOR_A_THREAD = 8192
MOST_THREADS = 4
"""Every thread looks through all entries for its own rows."""


class FusedAdagrad(RowAdagrad):
    """Each thread updates its own share of the table's rows. Any row may come more than once."""

    def __init__(self, table: Tensor, lr: float, threads: KernelThreads) -> None:
        super().__init__(table, lr)
        self.threads = threads
        # An update of no rows loads the kernels.
        nothing = RowGradients(torch.empty(0, dtype=torch.int32), table[:0].detach())
        self.update(table.detach(), self.state[table], [nothing], lr)

    def update(self, table: Tensor, state: dict[str, Tensor], parts: list[RowGradients], rate: float) -> None:
        rows = np.concatenate([part.rows.numpy() for part in parts])
        width = table.shape[1]
        flat_table = table.numpy().ravel()
        squares = state["squares"].numpy()

        def update_own_rows(space: Workspace, thread: int, threads: int) -> None:
            groups = space.group_rows(rows, width, thread, threads)

            # First update the rows that come once, and add up the gradients of the others.
            start = 0
            for part in parts:
                entries = slice(start, start + len(part.rows))
                values = part.values.numpy()
                table_rows.update(flat_table, squares, rows[entries], values, groups.slots[entries], groups.sums, rate)
                start = entries.stop

            # Each of the others now has one gradient too.
            sums = space.array("values", len(groups.sums))
            sums[:] = groups.sums
            slots = np.full(len(groups.repeated), table_rows.SINGLE, np.int32)
            table_rows.update(flat_table, squares, groups.repeated, sums.reshape(-1, width), slots, groups.sums, rate)

        self.threads.run("update", min(MOST_THREADS, len(rows) // ENTRIES_FOR_A_THREAD), update_own_rows)
