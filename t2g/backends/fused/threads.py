"""The threads that run the kernels, each with arrays of its own."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from t2g.backends.fused import rows as table_rows

CACHE_LINE = 64
Result = TypeVar("Result")


class RowGroups(NamedTuple):
    """Some entries' rows of the table, sorted into those that come once and those that are repeated."""

    slots: np.ndarray
    """For each entry, as `rows.group` gives them."""
    rows: np.ndarray
    """The rows that come once, followed by space for what `rows.append_exactly` adds."""
    singles: int
    """How many rows come once."""
    repeated: np.ndarray
    sums: np.ndarray
    """Float64 zeros for the gradients of the repeated rows, flat."""


class Workspace:
    """One thread's arrays, kept from step to step, since fresh memory costs more than the work on it."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}

    def array(self, name: str, size: int, dtype: Any = np.float32) -> np.ndarray:
        """It starts on a cache line, and holds zeros when it is first made."""
        if name not in self.arrays or len(self.arrays[name]) < size:
            unaligned = np.zeros(size + size // 8 + CACHE_LINE, dtype)
            skipped = -unaligned.ctypes.data % CACHE_LINE // unaligned.itemsize
            self.arrays[name] = unaligned[skipped:]
        return self.arrays[name][:size]

    def group_rows(self, rows: np.ndarray, width: int, thread: int = 0, threads: int = 1) -> RowGroups:
        """With several threads, each gets its own share of the table's rows."""
        entries = len(rows)
        hash_table = self.array("hash_table", 1 << (3 * entries // 2).bit_length(), np.int32)
        slots = self.array("slots", entries, np.int32)
        singles = self.array("singles", 3 * entries // 2 + 1, np.int32)
        repeated = self.array("repeated", entries // 2, np.int32)
        single_count, repeated_count = table_rows.group(rows, thread, threads, hash_table, slots, singles, repeated)
        sums = self.array("sums", repeated_count * width, np.float64)
        sums.fill(0)
        return RowGroups(slots, singles, single_count, repeated[:repeated_count], sums)


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(256, "t2g-kernel")


class KernelThreads:
    """Runs a job on as many threads as torch would use."""

    def __init__(self) -> None:
        self.workspaces = defaultdict[str, list[Workspace]](list)
        self.count = torch.get_num_threads()

    @contextmanager
    def in_place_of_torch(self) -> Iterator[None]:
        """Keeps torch to one thread. Its others would spin on the kernels' cores after each small operation."""
        self.count = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(self.count)

    def run(self, job: str, most_threads: int, work: Callable[[Workspace, int, int], Result]) -> list[Result]:
        """work: takes its workspace, its thread's number and the count of threads. The caller is thread 0."""
        threads = max(1, min(self.count, most_threads))
        spaces = self.workspaces[job]
        while len(spaces) < threads:
            spaces.append(Workspace())
        others = [_pool().submit(work, spaces[thread], thread, threads) for thread in range(1, threads)]
        first = work(spaces[0], 0, threads)
        return [first, *(other.result() for other in others)]
