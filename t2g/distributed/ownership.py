"""Which worker owns each row of a sharded table, and where it keeps that row."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

PARTITIONS = 1024
"""Also the most workers that get a share."""
ROWS_AT_ONCE = 1 << 18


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
        """Within their owners' shares."""
        return rows % PARTITIONS // self.workers * self.partition_rows + rows // PARTITIONS

    def owned_by(self, rank: int) -> Iterator[Tensor]:
        """The table's rows that a worker owns, some at a time, in the order in which it keeps them."""
        share = self.share(rank)
        for start in range(0, share, ROWS_AT_ONCE):
            places = torch.arange(start, min(share, start + ROWS_AT_ONCE))
            partitions = places // self.partition_rows * self.workers + rank
            rows = places % self.partition_rows * PARTITIONS + partitions
            yield rows[rows < self.rows]
