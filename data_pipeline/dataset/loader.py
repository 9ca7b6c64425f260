"""One worker's batches of a table's rows or of a log's users, and their way to a device."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from heapq import nlargest
from itertools import chain, count, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from data_pipeline.dataset.catalogue import Lists
from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.order import Lanes, RowOrder, worker_share
from data_pipeline.dataset.records import GROUP, gathered, unpacked
from data_pipeline.errors import InputError

ROWS_BETWEEN_UNMAPPINGS = 1 << 16
SHARDS_FOR_EACH_LANE = 3
"""The cache holds the one in use, the one before and the next."""
LOOKS_FOR_EACH_SHARD = 4


def send(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """The values on the device. On a CPU they are not copied."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if tensor.is_cpu and device.type == "cuda" else tensor


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    """A copy on the device. For a GPU it passes through pinned memory, since any other copy waits for the device."""
    kind = torch.from_numpy(np.empty(0, values.dtype)).dtype
    staged = torch.empty(values.shape, dtype=kind, pin_memory=device.type == "cuda")
    np.copyto(staged.numpy(), values)
    return staged.to(device, non_blocking=True)


class BatchPlace(NamedTuple):
    """Where one worker's rows lie in a global batch."""

    start: int
    rows: int
    size: int
    """The rows of the global batch."""


class Batch(NamedTuple):
    """One worker's rows of a global batch. The tensors are those of `Rows`, and may have no rows."""

    codes: Tensor
    numbers: Tensor
    target: Tensor
    row: Tensor
    weight: Tensor
    start: int
    """The position of the first row within the global batch."""
    size: int
    """The rows of the global batch."""
    group: Tensor | None = None
    """A hash of each row's group, for the held-out rows of a dataset that has groups."""

    @property
    def place(self) -> BatchPlace:
        return BatchPlace(self.start, len(self.target), self.size)


@dataclass(frozen=True)
class Batches:
    """One worker's batches of consecutive steps. Each tensor holds their rows one after the other."""

    codes: Tensor
    numbers: Tensor
    target: Tensor
    row: Tensor
    weight: Tensor
    places: tuple[BatchPlace, ...]

    @classmethod
    def of(cls, batch: Batch) -> "Batches":
        return cls(batch.codes, batch.numbers, batch.target, batch.row, batch.weight, (batch.place,))

    def _columns(self) -> list[Tensor]:
        return [self.codes, self.numbers, self.target, self.row, self.weight]

    def to(self, device: torch.device, non_blocking: bool = False) -> "Batches":
        """Lightning moves any batch that has this method."""
        codes, numbers, target, row, weight = (each.to(device, non_blocking=non_blocking) for each in self._columns())
        return Batches(codes, numbers, target, row, weight, self.places)

    def split(self, steps: int) -> Iterator["Batches"]:
        """Views of so many steps at most."""
        first_row = 0
        for first in range(0, len(self.places), steps):
            places = self.places[first : first + steps]
            rows = slice(first_row, first_row + sum(place.rows for place in places))
            codes, numbers, target, row, weight = (each[rows] for each in self._columns())
            yield Batches(codes, numbers, target, row, weight, places)
            first_row = rows.stop

    def __iter__(self) -> Iterator[Batch]:
        for one in self.split(1):
            (place,) = one.places
            yield Batch(one.codes, one.numbers, one.target, one.row, one.weight, place.start, place.size)


class BatchLoader:
    """A loader in which every worker gets the same number of batches, and every row goes to exactly one worker."""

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
        interleave: int = 1,
        steps: int | None = None,
    ) -> None:
        """interleave: the number of `Lanes`. steps: all that will be taken, so that no later shard is fetched."""
        self.dataset = dataset
        self.split = split
        self.batch_size = batch_size
        self.seed = seed
        self.rank = rank
        self.workers = workers
        self.rows = min(dataset.rows[split], most_rows or dataset.rows[split])
        self.interleave = interleave
        self.lanes = Lanes(self.rows, batch_size, interleave)
        self.read_ahead = ReadAhead(self, steps or len(self))
        self.epoch = 0
        self._served = {"epoch": 0, "batches": 0}
        self._resume_at: dict[int, int] = {}
        """The batches to skip, by the epoch in which a checkpoint was saved."""

    @property
    def sampler(self) -> "BatchLoader":
        """Lightning announces each epoch to `loader.sampler.set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return -(-self.rows // self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        """The epoch is read with the first batch, since a Trainer that resumes announces it only after `iter`."""
        skipped = self._resume_at.pop(self.epoch, 0)
        for served, batch in enumerate(self.batches(self.epoch, skipped), skipped + 1):
            self._served = {"epoch": self.epoch, "batches": served}
            yield batch

    def state_dict(self) -> dict[str, int]:
        """Lightning keeps this in its checkpoints, so that `fit(ckpt_path=...)` can resume within an epoch."""
        return self._served

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._served = state
        self._resume_at = {state["epoch"]: state["batches"]}

    def batches(self, epoch: int, skipped: int) -> Iterator[Batch]:
        """An epoch's batches after the first `skipped`, which are not read."""
        order = self.order(epoch)
        # Mapped pages count as the process's memory, so only the shard in use in each lane stays mapped.
        mapped = lru_cache(maxsize=2 * self.interleave - 1)(self.map_shard)
        steps_between_unmappings = 1 + ROWS_BETWEEN_UNMAPPINGS * self.workers // self.batch_size
        for index in range(skipped, len(self)):
            if self.interleave > 1 and index % steps_between_unmappings == 0:
                mapped.cache_clear()  # or all lanes together would come to hold many whole shards
            place, own_rows = self.locate(order, index)
            yield self._batch([(mapped(shard), rows) for shard, rows in own_rows], place.start, place.size)

    def order(self, epoch: int) -> RowOrder:
        return RowOrder([shard.rows for shard in self.dataset.shards[self.split]], self.seed, epoch, self.interleave)

    def locate(self, order: RowOrder, index: int) -> tuple[BatchPlace, list[tuple[int, np.ndarray]]]:
        """This worker's rows of an epoch's batch, as stored shards and rows within them. There is at least one."""
        self.read_ahead.before(order.epoch * len(self) + index)
        size = self.lanes.size(index)
        start, stop = worker_share(size, self.rank, self.workers)
        own_rows = [each for rows in self.lanes.row_ranges(index, start, stop) for each in order.locate(*rows)]
        if not own_rows:  # an empty batch takes its shapes and types from a shard near this worker's own
            nearby = min(self.rows - 1, self.lanes.position(self.rank * self.interleave // self.workers, index))
            own_rows = [(shard, np.arange(0)) for shard in order.shards_within(nearby, nearby + 1)]
        own_rows = [(shard, self.dataset.stored_rows(self.split, shard, rows)) for shard, rows in own_rows]
        return BatchPlace(start, stop - start, size), own_rows

    def map_shard(self, shard: int) -> Any:
        return self.dataset.stored.records(self.split, shard)

    def _batch(self, by_shard: list[Any], start: int, size: int) -> Any:
        """by_shard: what `map_shard` gives for each shard, and the rows to take of it."""
        records = gathered(by_shard)
        codes, numbers, target, row, weight = map(torch.from_numpy, unpacked(records))
        has_groups = self.split != "train" and self.dataset.schema.target.group is not None
        groups = torch.from_numpy(records[GROUP].copy()) if has_groups else None
        return Batch(codes, numbers, target, row, weight, start, size, groups)


class ReadAhead:
    """Keeps the downloads one shard ahead in each of a worker's lanes. For a local dataset it does nothing."""

    def __init__(self, loader: BatchLoader, steps: int) -> None:
        self.loader = loader
        self.steps = steps
        lanes = len(loader.lanes.overlapping(0, loader.batch_size))
        shards = loader.dataset.shards[loader.split]
        needed = sum(nlargest(SHARDS_FOR_EACH_LANE * lanes, (shard.bytes for shard in shards)))
        cache = loader.dataset.cache
        self.is_on = cache is not None and needed <= cache.limit
        # One lane can do without room to read ahead. Several would evict each other's shards at every step.
        if cache and not self.is_on and lanes > 1:
            raise InputError(
                f"with --interleave {lanes}, --cache-gigabytes must be at least {needed / 1e9 * 1.05:.2g}. "
                "Raise it, or begin a run with a lower --interleave."
            )
        longest_shard = max((shard.rows for shard in shards), default=0)
        self.steps_ahead = 1 + longest_shard * lanes // loader.batch_size
        self.covered = range(0)
        """The steps before which no new look is due."""

    def before(self, step: int) -> None:
        """Prefetch the shards of this step, and then those of the coming ones. step: counted across epochs."""
        if self.is_on and step not in self.covered:
            self.covered = range(step, step + 1 + self.steps_ahead // LOOKS_FOR_EACH_SHARD)
            for end_step in (step + 1, min(step + self.steps_ahead, self.steps)):
                self.loader.dataset.prefetch(self.loader.split, self._shards(step, end_step))

    def _shards(self, first_step: int, end_step: int) -> Iterator[int]:
        loader = self.loader
        for epoch in range(first_step // len(loader), -(-end_step // len(loader))):
            order = loader.order(epoch)
            first = max(0, first_step - epoch * len(loader))
            end = min(len(loader), end_step - epoch * len(loader))
            for lane in loader.lanes.overlapping(*worker_share(loader.batch_size, loader.rank, loader.workers)):
                yield from order.shards_within(loader.lanes.position(lane, first), loader.lanes.position(lane, end))


class StepLoader:
    """The batches of a range of steps, across epochs. A step's number is all that says where it stands in the data."""

    def __init__(self, loader: BatchLoader, steps: range) -> None:
        self.loader = loader
        self.steps = steps

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[Batch]:
        first, skipped = divmod(self.steps.start, len(self.loader))
        epochs = (self.loader.batches(epoch, skipped if epoch == first else 0) for epoch in count(first))
        return islice(chain.from_iterable(epochs), len(self.steps))


class Users(NamedTuple):
    """One worker's users of a global batch. Training rows have no `item` and no `negatives`."""

    user: np.ndarray
    history: Lists
    item: np.ndarray | None = None
    """The held-out item."""
    negatives: Lists | None = None
    start: int = 0
    size: int = 0


class UserLoader(BatchLoader):
    """Gives `Users` from a log's shards."""

    def map_shard(self, shard: int) -> Any:
        return self.dataset.read(self.split, shard)

    def _batch(self, by_shard: list[Any], start: int, size: int) -> Any:
        rows = pa.Table.from_batches([batch.take(rows) for batch, rows in by_shard])
        users = Users(rows["user"].to_numpy(), Lists.of(rows["history"]), start=start, size=size)
        if "item" not in rows.column_names:
            return users
        return users._replace(item=rows["item"].to_numpy().astype(np.int64), negatives=Lists.of(rows["negatives"]))
