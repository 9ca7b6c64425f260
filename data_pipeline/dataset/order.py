"""Which rows a step takes, and which of those a worker takes: pure functions of a few integers."""

from collections.abc import Iterator, Sequence

import numpy as np

from data_pipeline.core.randomness import permutation

TILE = 32
"""Workers share a batch in whole tiles of this many rows, so a tile's arithmetic is the same wherever it runs."""
LONGEST_BLOCK = 256
CPU_BATCH = 4096
GPU_BATCH = 8192
"""For each GPU: 256 tiles, about two for each multiprocessor of an H100."""
LARGEST_BATCH = 1 << 20
VALIDATION_ROWS = 1 << 18
"""Validation during training scores at most this many validation rows, a fixed random sample."""


def default_batch_size(rows: int, gpus: int = 0) -> int:
    """A power of two that leaves an epoch at least 400 steps, but at least 256 and at most what the devices need."""
    largest = min(LARGEST_BATCH, GPU_BATCH * gpus) if gpus else CPU_BATCH
    fitting = 1 << max(0, (rows // 400).bit_length() - 1)
    return min(largest, max(256, fitting))


def worker_share(batch_rows: int, rank: int, workers: int) -> tuple[int, int]:
    """The start and stop of a worker's rows within a global batch. They may be equal."""
    tiles = -(-batch_rows // TILE)
    first_tile = -(-tiles * rank // workers)
    end_tile = -(-tiles * (rank + 1) // workers)
    return min(batch_rows, TILE * first_tile), min(batch_rows, TILE * end_tile)


class RowOrder:
    """The order of one epoch. With no seed, the stored order.

    Shards were shuffled together when they were written. An epoch shuffles the shards, and short blocks of rows
    within each: a worker then reads only the pages that hold its rows, from one shard at a time.
    """

    def __init__(self, shard_rows: Sequence[int], seed: int | None, epoch: int) -> None:
        self.shard_rows = shard_rows
        self.seed = seed
        self.epoch = epoch
        count = len(shard_rows)
        self.shards = np.arange(count) if seed is None else permutation(count, seed, "shards", epoch)
        self.starts = np.cumsum([0, *(shard_rows[shard] for shard in self.shards.tolist())])
        self.block = int(np.clip(self.starts[-1] >> 14, 1, LONGEST_BLOCK))
        self._cached: tuple[int, np.ndarray] | None = None

    def locate(self, start: int, stop: int) -> Iterator[tuple[int, np.ndarray]]:
        """A row range of the epoch, as shards and rows within them."""
        while start < stop:
            slot = int(np.searchsorted(self.starts, start, side="right")) - 1
            first = self.starts[slot]
            end = min(stop, self.starts[slot + 1])
            shard = int(self.shards[slot])
            yield shard, self._within(shard)[start - first : end - first]
            start = end

    def _within(self, shard: int) -> np.ndarray:
        """The order of one shard's rows. Only the last one asked for is kept."""
        if self._cached is None or self._cached[0] != shard:
            size = self.shard_rows[shard]
            rows = np.arange(size)
            if self.seed is not None:
                blocks = permutation(-(-size // self.block), self.seed, "blocks", self.epoch, shard)
                rows = (blocks[:, None] * self.block + np.arange(self.block)).ravel()
                rows = rows[rows < size]
            self._cached = shard, rows
        return self._cached[1]
