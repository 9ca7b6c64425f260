"""Work that is done ahead of its use: the next item of a stream, and the next shards from S3."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from typing import TypeVar

from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.order import Lanes, RowOrder
from data_pipeline.errors import InputError

Item = TypeVar("Item")
SHARDS_FOR_EACH_LANE = 3
"""The cache holds the one in use, the one before and the next."""
LOOKS_FOR_EACH_SHARD = 4


def prefetched(items: Generator[Item, None, None]) -> Generator[Item, None, None]:
    """Yield the items while a thread fetches the next one. No item may be None."""
    with closing(items), ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item


def results_in_order(futures: Iterator[Future[Item]], ahead: int) -> Iterator[Item]:
    """Yield each result. Taking a future from the iterator submits it, and at most `ahead` are waiting."""
    waiting = deque(islice(futures, ahead))
    while waiting:
        yield waiting.popleft().result()
        waiting.extend(islice(futures, 1))


class ReadAhead:
    """Keeps the downloads one shard ahead in each of a worker's lanes. For a local dataset it does nothing."""

    def __init__(
        self,
        dataset: Dataset,
        split: str,
        lanes: Lanes,
        own_lanes: list[int],
        order_of: Callable[[int], RowOrder],
        steps: int,
    ) -> None:
        self.dataset = dataset
        self.split = split
        self.lanes = lanes
        self.own_lanes = own_lanes
        self.order_of = order_of
        self.steps = steps
        lane_count = len(lanes.overlapping(0, lanes.batch_size))
        self.is_on = _has_room(dataset, split, lane_count)
        longest_shard = max((shard.rows for shard in dataset.shards[split]), default=0)
        self.steps_ahead = 1 + longest_shard * lane_count // lanes.batch_size
        self.covered = range(0)
        """The steps before which no new look is due."""

    def before(self, step: int) -> None:
        """Prefetch the shards of this step and the coming ones. step: counted across epochs."""
        if self.is_on and step not in self.covered:
            self.covered = range(step, step + 1 + self.steps_ahead // LOOKS_FOR_EACH_SHARD)
            self.dataset.prefetch(self.split, self._shards(step, step + 1))  # which goes first in the queue
            self.dataset.prefetch(self.split, self._shards(step, min(step + self.steps_ahead, self.steps)))

    def _shards(self, first_step: int, end_step: int) -> Iterator[int]:
        steps_per_epoch = -(-self.lanes.rows // self.lanes.batch_size)
        for epoch in range(first_step // steps_per_epoch, -(-end_step // steps_per_epoch)):
            order = self.order_of(epoch)
            first = max(0, first_step - epoch * steps_per_epoch)
            end = min(steps_per_epoch, end_step - epoch * steps_per_epoch)
            for lane in self.own_lanes:
                yield from order.shards_within(self.lanes.position(lane, first), self.lanes.position(lane, end))


def _has_room(dataset: Dataset, split: str, lanes: int) -> bool:
    """One lane can do without room to read ahead. Several would evict each other's shards at every step."""
    if not dataset.cache:
        return False
    largest_first = sorted((shard.bytes for shard in dataset.shards[split]), reverse=True)
    needed = sum(largest_first[: SHARDS_FOR_EACH_LANE * lanes])
    if needed > dataset.cache.limit and lanes > 1:
        raise InputError(
            f"with --interleave {lanes}, --cache-gigabytes must be at least {needed / 1e9 * 1.05:.2g}. "
            "Raise it, or begin a run with a lower --interleave."
        )
    return needed <= dataset.cache.limit
