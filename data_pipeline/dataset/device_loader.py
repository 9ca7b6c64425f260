"""The batches of many steps at a time, made ready on a device while it works on the steps before them."""

import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_pipeline.dataset.loader import Batches, BatchLoader, BatchPlace, upload
from data_pipeline.dataset.prefetch import results_in_order
from data_pipeline.dataset.records import code_fields, gathered, unpacked

COPYING_THREADS = 6
PREFETCHED_CALLS = 2
RESIDENT_SHARE = 1 / 3
"""Shards may take this share of a device's free memory."""
GPU_SHARE = "T2G_GPU_SHARE"
"""The variable by which a trial knows how much of its GPU is its own."""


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
        self._open = cache(self._upload_shard) if resident else loader.map_shard
        self._order = lru_cache(maxsize=1)(loader.order)

    def batches(self, calls: Iterable[range]) -> Generator[Batches]:
        """Yield the `Batches` of each call on the device. calls: the steps of each, counted across epochs."""
        with ThreadPoolExecutor(COPYING_THREADS, "t2g-loader") as pool, ThreadPoolExecutor(1) as planner:
            requests = (planner.submit(self._request, pool, steps) for steps in calls)
            for places, copying in results_in_order(requests, 1 + PREFETCHED_CALLS):
                codes, numbers, target, row, weight = map(self._adopt, copying.result())
                yield Batches(codes, numbers, target, row, weight, places)

    def _adopt(self, tensor: Tensor) -> Tensor:
        if self.stream:
            tensor.record_stream(torch.cuda.current_stream(self.device))  # the side stream allocated it
        return tensor

    def _request(self, pool: ThreadPoolExecutor, steps: range) -> tuple[tuple[BatchPlace, ...], Future[list[Tensor]]]:
        """Open the shards of these steps, and start to copy their rows."""
        places = []
        located = []
        for step in steps:
            epoch, index = divmod(step, len(self.loader))
            place, own_rows = self.loader.locate(self._order(epoch), index)
            places.append(place)
            located += own_rows
        needed = {shard for shard, _ in located}
        opened = dict(zip(needed, pool.map(self._open, needed), strict=True))
        by_shard = [(opened[shard], rows) for shard, rows in located]
        return tuple(places), pool.submit(self._cut_rows if self.resident else self._upload_rows, by_shard)

    @contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        """The work is done when the block ends."""
        if self.stream is None:
            yield
            return
        with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
            yield
            self.stream.record_event().synchronize()

    def _upload_shard(self, shard: int) -> tuple[Tensor, np.dtype]:
        records = self.loader.map_shard(shard)
        with self._on_side_stream():
            return self._upload(records), records.dtype

    def _cut_rows(self, by_shard: list[Any]) -> list[Tensor]:
        shards, rows = zip(*by_shard, strict=True)
        with self._on_side_stream():
            indices = upload(np.concatenate(rows), self.device).split(list(map(len, rows)))
            parts = [records.index_select(0, index) for (records, _), index in zip(shards, indices, strict=True)]
            return unpacked_on_device(torch.cat(parts), shards[0][1])

    def _upload_rows(self, by_shard: list[Any]) -> list[Tensor]:
        records = gathered(by_shard)
        if self.stream is None:
            return list(map(torch.from_numpy, unpacked(records)))
        with self._on_side_stream():
            return unpacked_on_device(self._upload(records), records.dtype)

    def _upload(self, records: np.ndarray) -> Tensor:
        return upload(records.view(np.uint8).reshape(len(records), records.itemsize), self.device)


def unpacked_on_device(records: Tensor, kind: np.dtype) -> list[Tensor]:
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
    numbers = copied("numbers", torch.float32)
    return [codes, numbers, target, copied("row", torch.int64), copied("weight", torch.float32)]
