"""An embedding table in training, as one process holds it, and who owns each row of a sharded one."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from t2g.embeddings.row_optimizers import RowGradients, RowOptimizer

PARTITIONS = 1024
"""The number of partitions is also the most workers that get a share."""
ROWS_AT_ONCE = 1 << 18
ReadRows = Callable[[Tensor], Tensor]
"""Gives a value or a vector for each of some rows of the whole table."""


@dataclass(frozen=True)
class Ownership:
    """Row r lies in partition r % 1024, and partitions are dealt to the workers in turn.

    Neighbouring rows are about equally common, so all owners are about equally busy. An owner keeps each partition in
    one run, also on disk, so that a job with other workers reads no more than it needs.
    """

    rows: int
    workers: int

    @property
    def partition_rows(self) -> int:
        """The last of them may lie past the table's end."""
        return -(-self.rows // PARTITIONS)

    def share(self, rank: int) -> int:
        """How many rows that worker keeps."""
        return len(range(rank, PARTITIONS, self.workers)) * self.partition_rows

    def owners(self, rows: Tensor) -> Tensor:
        return rows % PARTITIONS % self.workers

    def places(self, rows: Tensor) -> Tensor:
        """The rows' positions within their owners' shares."""
        return rows % PARTITIONS // self.workers * self.partition_rows + rows // PARTITIONS

    def owned_by(self, rank: int) -> Iterator[Tensor]:
        """The table's rows that a worker owns, some at a time, in the order in which it keeps them."""
        share = self.share(rank)
        for start in range(0, share, ROWS_AT_ONCE):
            places = torch.arange(start, min(share, start + ROWS_AT_ONCE))
            partitions = places // self.partition_rows * self.workers + rank
            rows = places % self.partition_rows * PARTITIONS + partitions
            yield rows[rows < self.rows]


class EmbeddingStore:
    """Holds a worker's rows of the table, exchanges their gradients with the other workers, and updates them.

    All workers call each method together. Steps are first planned, and each then takes a `fetch`, an exchange and an
    `update`. This class is the store of a lone process, which holds every row and exchanges nothing.
    """

    world_size = 1
    is_sharded = False
    optimizer: RowOptimizer
    """The optimiser of `table`. The learner sets it when training starts."""

    def __init__(self, table: Tensor) -> None:
        self.table = table
        """The rows that this worker holds."""
        self.traffic = Counter[str]()
        """The `steps` that exchanged anything, their `collectives`, the `bytes` that this worker received and `sent`,
        and the rows' `gradients` that it applied."""

    @property
    def squares(self) -> Tensor:
        """Adagrad's sum for each row of `table`."""
        return self.optimizer.state[self.table]["squares"]

    @property
    def largest_share_bytes(self) -> int:
        """The size of the table, or of rank 0's share. It is the same on all workers."""
        return self.table.nbytes

    def fill(self, held: Tensor, read: ReadRows) -> None:
        """Set `table`, or a tensor that has a value for each of its rows."""
        for start in range(0, len(held), ROWS_AT_ONCE):
            stop = min(len(held), start + ROWS_AT_ONCE)
            held.data[start:stop] = read(torch.arange(start, stop))

    def add(self, rows: Tensor, values: Tensor) -> None:
        """Add values to some distinct rows of the whole table."""
        self.table.data[rows] += values

    def hold_drop_chances(self, read: ReadRows) -> Tensor:
        """The probability that each row of the network's own table counts as unseen in a step."""
        return read(torch.arange(len(self.table)))

    def share_updates(self) -> tuple[int, int]:
        """This worker's part of the updates and the number of parts, if the optimiser can leave rows to others.

        Call it once the table and the optimiser's state are in place, since both may move in memory.
        """
        return 0, 1

    def plan(self, codes: Tensor, lengths: Sequence[int]) -> Tensor:
        """The codes that the network takes, for the next steps. lengths: this worker's rows in each of them."""
        return codes

    def fetch(self) -> None:
        """Get the rows that the next step reads."""

    def exchange(
        self, totals: list[Tensor], gradients: list[RowGradients], most_entries: int | None = None
    ) -> list[RowGradients]:
        """Exchange a step's gradients, and return all workers' gradients of the rows that this worker holds.

        totals: losses and dense gradients, which are summed over the workers in place.
        most_entries: a bound on any worker's number of gradients. With it the host never waits for the device, and the
            result is padded with zeros.
        """
        return gradients

    def all_reduce(self, values: Tensor) -> Any:
        """Start to sum the values over the workers, in place, and return what to `wait` for."""
        moved = 2 * values.nbytes * (self.world_size - 1) // self.world_size
        self.traffic.update(collectives=1, bytes=moved, sent=moved)
        return dist.all_reduce(values, async_op=True)

    def update(self, gradients: list[RowGradients]) -> None:
        """Apply what `exchange` returned."""
        self.traffic["gradients"] += sum(len(part.rows) for part in gradients)
        self.optimizer.gradients = gradients
        self.optimizer.step()


def pack(totals: list[Tensor]) -> Tensor:
    return torch.cat([total.flatten() for total in totals])


def unpack(sums: Tensor, totals: list[Tensor]) -> None:
    for total, own in zip(totals, sums.split([total.numel() for total in totals]), strict=True):
        total.copy_(own.view_as(total))
