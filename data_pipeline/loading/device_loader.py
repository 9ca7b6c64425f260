"""The batches of many steps at a time, made ready on a device while it works on the steps before them."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from itertools import groupby, islice
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from data_pipeline.core.prefetch import prefetched
from data_pipeline.loading.loader import Batches, BatchLoader, BatchPlace
from data_pipeline.loading.transfer import staging, upload

COPYING_THREADS = 6
PREFETCHED_CALLS = 2
RESIDENT_SHARE = 1 / 3
"""Of a device's free memory, shards may take this much."""

Columns = list[Tensor]
"""The fields of `Rows`, on the device."""


def stays_resident(loader: BatchLoader, device: torch.device, steps: int) -> bool:
    """Whether to keep whole shards on the device. They have to fit, and cost no more copying than own rows would."""
    if device.type != "cuda":
        return False
    free_bytes, _ = torch.cuda.mem_get_info(device)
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
        self._shards: dict[int, Future[Columns]] = {}
        self._order = lru_cache(maxsize=1)(loader.order)

    def batches(self, calls: Iterable[range]) -> Generator[Batches]:
        """calls: the steps of each `Batches`, counted across epochs."""
        for places, by_shard in prefetched(self._copied(calls)):
            codes, numbers, target, row, weight = map(self._joined, zip(*by_shard, strict=True))
            yield Batches(codes, numbers, target, row, weight, places)

    def _joined(self, by_shard: tuple[Tensor, ...]) -> Tensor:
        if self.stream:
            for tensor in by_shard:
                tensor.record_stream(torch.cuda.current_stream(self.device))  # the side stream allocated it
        return torch.cat(by_shard)

    def _copied(self, calls: Iterable[range]) -> Generator[tuple[tuple[BatchPlace, ...], list[Columns]]]:
        pool = ThreadPoolExecutor(COPYING_THREADS, "t2g-loader")
        requests = (self._request(pool, steps) for steps in calls)
        waiting: deque[tuple[tuple[BatchPlace, ...], list[Future[Columns]]]] = deque()
        try:
            while True:
                waiting.extend(islice(requests, PREFETCHED_CALLS - len(waiting)))
                if not waiting:
                    return
                places, by_shard = waiting.popleft()
                yield places, [future.result() for future in by_shard]
        finally:
            pool.shutdown(cancel_futures=True)

    def _request(self, pool: ThreadPoolExecutor, steps: range) -> tuple[tuple[BatchPlace, ...], list[Future[Columns]]]:
        places = []
        located: list[tuple[int, np.ndarray]] = []
        for step in steps:
            epoch, index = divmod(step, len(self.loader))
            place, own_rows = self.loader.locate(self._order(epoch), index)
            places.append(place)
            located += own_rows
        by_shard = []
        for shard, runs in groupby(located, key=itemgetter(0)):
            rows = np.concatenate([run for _, run in runs])
            if self.resident and shard not in self._shards:
                self._shards[shard] = pool.submit(self._upload_shard, shard)
            by_shard.append(pool.submit(self._cut_rows if self.resident else self._upload_rows, shard, rows))
        return tuple(places), by_shard

    @contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        """The work is done when the block ends."""
        if self.stream is None:
            yield
            return
        with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
            yield
            self.stream.record_event().synchronize()

    def _upload_shard(self, shard: int) -> Columns:
        with self._on_side_stream():
            return [upload(values, self.device) for values in self.loader.dataset.map(self.loader.split, shard)]

    def _cut_rows(self, shard: int, rows: np.ndarray) -> Columns:
        columns = self._shards[shard].result()
        with self._on_side_stream():
            index = upload(rows, self.device)
            return [values.index_select(0, index) for values in columns]

    def _upload_rows(self, shard: int, rows: np.ndarray) -> Columns:
        columns = []
        with self._on_side_stream():
            for values in self.loader.dataset.map(self.loader.split, shard):
                staged = staging((len(rows), *values.shape[1:]), values.dtype, self.device)
                values.take(rows, axis=0, out=staged.numpy(), mode="clip")  # any other mode copies twice
                columns.append(staged.to(self.device, non_blocking=True))
        return columns
