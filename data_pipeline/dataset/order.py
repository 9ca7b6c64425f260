"""Which rows a step takes, and which of those a worker takes: pure functions of a few integers."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from data_pipeline.randomness import permutation

TILE = 32
"""Workers share a batch in whole tiles of this many rows, so a tile's arithmetic is the same wherever it runs."""
LONGEST_BLOCK = 256
MIDDLING_ROWS = 1 << 15
CPU_BATCH = 4096
GPU_BATCH = 8192
"""A GPU's batch is 256 tiles, about two for each multiprocessor of an H100."""
STEPS_OF_MANY_GPUS = 1000
"""Accuracy follows the number of steps, so a batch grows past one GPU's only while an epoch keeps so many."""
LARGEST_BATCH = 1 << 20
VALIDATION_ROWS = 1 << 18
"""Validation during training scores at most this many validation rows, a fixed random sample."""
INTERLEAVE = 16
MIN_INTERLEAVED_SHARDS = 4


def default_interleave(shards: int, remote: bool) -> int:
    """Interleave only remote shards, which are fetched whole. On a disk, a worker reads its own pages of any shard."""
    return INTERLEAVE if remote and shards >= MIN_INTERLEAVED_SHARDS else 1


def default_batch_size(rows: int, gpus: int = 0) -> int:
    """A power of two that leaves an epoch at least 400 steps, but at least 256 and at most what the devices need.

    A middling table takes 512, which is as accurate there and a third faster.
    """
    affordable = max(GPU_BATCH, _power_of_two(rows // STEPS_OF_MANY_GPUS))
    largest = min(LARGEST_BATCH, GPU_BATCH * gpus, affordable) if gpus else CPU_BATCH
    return min(largest, max(512 if rows >= MIDDLING_ROWS else 256, _power_of_two(rows // 400)))


def _power_of_two(most: int) -> int:
    return 1 << max(0, most.bit_length() - 1)


def worker_share(batch_rows: int, rank: int, workers: int) -> tuple[int, int]:
    """The start and stop of a worker's rows within a global batch. They may be equal."""
    tiles = -(-batch_rows // TILE)
    first_tile = -(-tiles * rank // workers)
    end_tile = -(-tiles * (rank + 1) // workers)
    return min(batch_rows, TILE * first_tile), min(batch_rows, TILE * end_tile)


class Lanes:
    """Cuts an epoch's order into row ranges, called lanes, and gives each batch the next rows of every one.

    Lane i fills the part of a batch that worker i of as many workers takes. A node's workers therefore stay within
    their own lanes, and need only the shards there. With one lane, a batch is one row range.
    """

    def __init__(self, rows: int, batch_size: int, count: int) -> None:
        self.rows = rows
        self.batch_size = batch_size
        self.full_batches, rest = divmod(rows, batch_size)
        self.in_full_batch = [worker_share(batch_size, lane, count) for lane in range(count)]
        self.in_last_batch = [worker_share(rest, lane, count) for lane in range(count)]

    def size(self, batch: int) -> int:
        return min(self.batch_size, self.rows - batch * self.batch_size)

    def row_ranges(self, batch: int, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Where the rows from `start` to `stop` of a batch lie in the epoch's order."""
        parts = self.in_full_batch if batch < self.full_batches else self.in_last_batch
        for lane, (left, right) in enumerate(parts):
            if max(left, start) < min(right, stop):
                offset = self.position(lane, batch) - left
                yield offset + max(left, start), offset + min(right, stop)

    def position(self, lane: int, batch: int) -> int:
        """Where a lane stands before this batch. After the last batch, that is its end."""
        left, right = self.in_full_batch[lane]
        last_left, last_right = self.in_last_batch[lane]
        if batch > self.full_batches:
            return self.full_batches * right + last_right
        return self.full_batches * left + last_left + batch * (right - left)

    def overlapping(self, start: int, stop: int) -> list[int]:
        """The lanes that fill this part of a full batch."""
        return [lane for lane, (left, right) in enumerate(self.in_full_batch) if max(left, start) < min(right, stop)]


class RowOrder:
    """The order of one epoch. With no seed, the stored order.

    Shards were shuffled together when they were written. An epoch shuffles the shards, and short blocks of rows
    within each: a worker then reads only the pages that hold its rows, from one shard at a time in each lane.
    """

    def __init__(self, shard_rows: Sequence[int], seed: int | None, epoch: int, lanes: int = 1) -> None:
        self.shard_rows = shard_rows
        self.seed = seed
        self.epoch = epoch
        count = len(shard_rows)
        self.shards = np.arange(count) if seed is None else permutation(count, seed, "shards", epoch)
        self.starts = np.cumsum([0, *(shard_rows[shard] for shard in self.shards.tolist())])
        self.block = int(np.clip(self.starts[-1] >> 14, 1, LONGEST_BLOCK))
        self._blocks = lru_cache(maxsize=lanes + 1)(self._shuffle_blocks)

    def locate(self, start: int, stop: int) -> Iterator[tuple[int, np.ndarray]]:
        """A row range of the epoch, as shards and rows within them."""
        while start < stop:
            slot = int(np.searchsorted(self.starts, start, side="right")) - 1
            first = self.starts[slot]
            end = min(stop, self.starts[slot + 1])
            shard = int(self.shards[slot])
            yield shard, self._within(shard, np.arange(start - first, end - first))
            start = end

    def shards_within(self, start: int, stop: int) -> list[int]:
        """The shards that hold a row range of the epoch."""
        first, last = np.searchsorted(self.starts, [start, stop - 1], side="right") - 1
        return self.shards[first : last + 1].tolist() if start < stop else []

    def _within(self, shard: int, positions: np.ndarray) -> np.ndarray:
        """The rows at these positions in a shard's order."""
        if self.seed is None:
            return positions
        blocks, short_end = self._blocks(shard)
        lacking = len(blocks) * self.block - self.shard_rows[shard]
        slots, offsets = np.divmod(positions + lacking * (positions >= short_end), self.block)
        return blocks[slots] * self.block + offsets

    def _shuffle_blocks(self, shard: int) -> tuple[np.ndarray, int]:
        """The order of a shard's blocks, and the position at which its last one, which may be short, ends."""
        assert self.seed is not None
        size = self.shard_rows[shard]
        count = -(-size // self.block)
        blocks = permutation(count, self.seed, "blocks", self.epoch, shard).astype(np.int64)
        last_blocks_rows = size - (count - 1) * self.block
        return blocks, int(blocks.argmax()) * self.block + last_blocks_rows
