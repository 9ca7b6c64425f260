"""The batches of many steps at a time, made ready on a device while it works on the steps before them."""

import os
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from data_pipeline.dataset.loader import Batches, BatchLoader, BatchPlace, upload
from data_pipeline.dataset.prefetch import results_in_order
from data_pipeline.dataset.records import code_fields, taken, unpacked

COPYING_THREADS = 6
PREFETCHED_CALLS = 2
RESIDENT_SHARE = 1 / 3
"""Shards may take this share of a device's free memory."""
GPU_SHARE = "T2G_GPU_SHARE"
"""The variable by which a trial knows how much of its GPU is its own."""

Columns = list[Tensor]
"""The fields of `Rows`, on the device."""


class Request(NamedTuple):
    """The rows of several steps, on their way to the device."""

    places: tuple[BatchPlace, ...]
    by_shard: list[Future[Columns]]
    order: Tensor | None
    """Where each row lies once the shards' rows are joined. None if they are then in order already."""


def stays_resident(loader: BatchLoader, device: torch.device, steps: int) -> bool:
    """Whether to keep whole shards on the device. They have to fit, and cost no more copying than own rows would."""
    if device.type != "cuda":
        return False
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    free_bytes = min(free_bytes, int(total_bytes * float(os.environ.get(GPU_SHARE, 1))))
    shard_bytes = sum(shard.bytes for shard in loader.dataset.shards[loader.split])
    epochs = -(-steps // len(loader))
    return shard_bytes <= RESIDENT_SHARE * free_bytes and epochs >= loader.workers


class DeviceLoader:
    """Gives the rows that `loader` gives. Threads copy them on a side stream, so the host's own thread never waits."""

    def __init__(self, loader: BatchLoader, device: torch.device, resident: bool) -> None:
        """resident: a shard goes to the device once, whole, and batches are cut there."""
        self.loader = loader
        self.device = device
        self.resident = resident
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._shards: dict[int, Future[tuple[Tensor, np.dtype]]] = {}
        self._order = lru_cache(maxsize=1)(loader.order)

    def batches(self, calls: Iterable[range]) -> Generator[Batches]:
        """Yield the `Batches` of each call on the device. calls: the steps of each, counted across epochs."""
        with ThreadPoolExecutor(COPYING_THREADS, "t2g-loader") as pool, ThreadPoolExecutor(1) as planner:
            requests = (planner.submit(self._request, pool, steps) for steps in calls)
            for places, copies, order in results_in_order(requests, 1 + PREFETCHED_CALLS):
                by_shard = [copy.result() for copy in copies]
                columns = [self._joined(parts) for parts in zip(*by_shard, strict=True)]
                if order is not None:
                    columns = [values.index_select(0, self._adopt(order)) for values in columns]
                codes, numbers, target, row, weight = columns
                yield Batches(codes, numbers, target, row, weight, places)

    def _joined(self, parts: Iterable[Tensor]) -> Tensor:
        adopted = list(map(self._adopt, parts))
        return adopted[0] if len(adopted) == 1 else torch.cat(adopted)

    def _adopt(self, tensor: Tensor) -> Tensor:
        if self.stream:
            tensor.record_stream(torch.cuda.current_stream(self.device))  # the side stream allocated it
        return tensor

    def _request(self, pool: ThreadPoolExecutor, steps: range) -> Request:
        """One copy for each shard, however often the steps come back to it."""
        places = []
        located: list[tuple[int, np.ndarray]] = []
        for step in steps:
            epoch, index = divmod(step, len(self.loader))
            place, own_rows = self.loader.locate(self._order(epoch), index)
            places.append(place)
            located += own_rows
        runs_of: dict[int, list[int]] = defaultdict(list)
        for run, (shard, _) in enumerate(located):
            runs_of[shard].append(run)
        by_shard = []
        for shard, runs in runs_of.items():
            rows = np.concatenate([located[run][1] for run in runs])
            if self.resident and shard not in self._shards:
                self._shards[shard] = pool.submit(self._upload_shard, shard)
            by_shard.append(pool.submit(self._cut_rows if self.resident else self._upload_rows, shard, rows))
        copied_runs = [run for runs in runs_of.values() for run in runs]
        order = self._upload_order(copied_runs, [len(rows) for _, rows in located])
        return Request(tuple(places), by_shard, order)

    def _upload_order(self, copied_runs: list[int], lengths: list[int]) -> Tensor | None:
        if copied_runs == sorted(copied_runs):
            return None
        copied_starts = np.empty(len(lengths), np.int64)
        copied_starts[copied_runs] = np.cumsum([0, *(lengths[run] for run in copied_runs[:-1])])
        shifts = copied_starts - np.cumsum([0, *lengths[:-1]])
        with self._on_side_stream():
            return upload(np.arange(sum(lengths)) + np.repeat(shifts, lengths), self.device)

    @contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        """The work is done when the block ends."""
        if self.stream is None:
            yield
            return
        with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
            yield
            self.stream.record_event().synchronize()

    def _records(self, shard: int) -> np.ndarray:
        return self.loader.dataset.stored.records(self.loader.split, shard)

    def _upload_shard(self, shard: int) -> tuple[Tensor, np.dtype]:
        records = self._records(shard)
        with self._on_side_stream():
            return self._upload(records), records.dtype

    def _cut_rows(self, shard: int, rows: np.ndarray) -> Columns:
        records, kind = self._shards[shard].result()
        with self._on_side_stream():
            return unpacked_on_device(records.index_select(0, upload(rows, self.device)), kind)

    def _upload_rows(self, shard: int, rows: np.ndarray) -> Columns:
        records = taken(self._records(shard), rows)
        if self.stream is None:
            return list(map(torch.from_numpy, unpacked(records)))
        with self._on_side_stream():
            return unpacked_on_device(self._upload(records), records.dtype)

    def _upload(self, records: np.ndarray) -> Tensor:
        return upload(records.view(np.uint8).reshape(len(records), records.itemsize), self.device)


def unpacked_on_device(records: Tensor, kind: np.dtype) -> Columns:
    """Do as `records.unpacked`, for their bytes, (rows, bytes). Only the narrow form has to cross to a GPU."""
    fields: Any = kind.fields

    def widened(names: Sequence[str]) -> Tensor:
        """Each unsigned integer is read with the bytes that follow it, which are then masked off."""
        places = np.array([fields[name][1] for name in names])[:, None] + np.arange(4)
        masks = np.array([256 ** kind[name].itemsize - 1 for name in names], np.uint32).view(np.int32)
        words = records.index_select(1, upload(places.ravel(), records.device)).view(torch.int32)
        return words & upload(masks, records.device)

    def copied(name: str, dtype: torch.dtype) -> Tensor:
        values = records.new_empty(len(records), *kind[name].shape, dtype=dtype)
        values.view(-1).view(torch.uint8)[:] = records.narrow(1, fields[name][1], kind[name].itemsize).flatten()
        return values

    target = widened(["target"])[:, 0].double() if kind["target"].kind == "u" else copied("target", torch.float64)
    codes = widened(code_fields(kind).names or ())
    return [
        codes,
        copied("numbers", torch.float32),
        target,
        copied("row", torch.int64),
        copied("weight", torch.float32),
    ]
