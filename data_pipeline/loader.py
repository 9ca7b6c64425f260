"""Whole batches from mapped shards, with no Python work for each row."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from data_pipeline.dataset import Dataset, Rows
from data_pipeline.order import RowOrder, worker_share


class Batch(NamedTuple):
    """One worker's rows of a global batch. The tensors are those of `Rows`, and may have no rows."""

    codes: Tensor
    numbers: Tensor
    target: Tensor
    row: Tensor
    weight: Tensor
    start: int
    """The place of the first row within the global batch."""
    size: int
    """The rows of the global batch."""


class BatchLoader:
    """Every worker gets the same number of batches, and every row goes to exactly one worker."""

    batch_sampler = None
    """Lightning reads this of any loader that has a `sampler`."""

    def __init__(
        self,
        dataset: Dataset,
        split: str,
        batch_size: int,
        *,
        seed: int | None = None,
        rank: int = 0,
        workers: int = 1,
        most_rows: int | None = None,
    ) -> None:
        self.dataset, self.split, self.batch_size, self.seed = dataset, split, batch_size, seed
        self.rank, self.workers = rank, workers
        self.rows = min(dataset.rows[split], most_rows or dataset.rows[split])
        self.epoch = 0

    @property
    def sampler(self) -> "BatchLoader":
        """Lightning announces each epoch to `loader.sampler.set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return -(-self.rows // self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        return self.batches(self.epoch, 0)

    def batches(self, epoch: int, skipped: int) -> Iterator[Batch]:
        """An epoch's batches after the first `skipped`, which are not read."""
        order = RowOrder([shard.rows for shard in self.dataset.shards[self.split]], self.seed, epoch)
        # Mapped pages count as the process's memory, so only the shard in use stays mapped.
        mapped = lru_cache(maxsize=1)(self._map)
        for first in range(skipped * self.batch_size, self.rows, self.batch_size):
            size = min(self.batch_size, self.rows - first)
            start, stop = worker_share(size, self.rank, self.workers)
            parts = [mapped(shard).take(rows) for shard, rows in order.locate(first + start, first + stop)]
            parts = parts or [mapped(int(order.shards[-1])).take(np.arange(0))]
            yield self._batch(parts, start, size)

    def _map(self, shard: int) -> Any:
        return self.dataset.map(self.split, shard)

    def _batch(self, parts: list[Any], start: int, size: int) -> Any:
        codes, numbers, target, row, weight = map(torch.from_numpy, parts[0] if len(parts) == 1 else Rows.joined(parts))
        return Batch(codes, numbers, target, row, weight, start, size)


class StepLoader:
    """The batches of a range of steps, across epochs. A step's number is all that says where it stands in the data."""

    def __init__(self, loader: BatchLoader, steps: range) -> None:
        self.loader, self.steps = loader, steps

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[Batch]:
        first, skipped = divmod(self.steps.start, len(self.loader))
        epochs = (self.loader.batches(epoch, skipped * (epoch == first)) for epoch in count(first))
        return islice(chain.from_iterable(epochs), len(self.steps))
