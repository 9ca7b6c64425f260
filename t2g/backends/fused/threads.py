"""The threads that run the kernels, each with arrays of its own."""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

import numpy as np

from t2g.backends.fused.rows import Groups

CACHE_LINE = 64
Result = TypeVar("Result")


def aligned_zeros(size: int, dtype: Any) -> np.ndarray:
    """They start on a cache line."""
    unaligned = np.zeros(size + CACHE_LINE, dtype)
    return unaligned[-unaligned.ctypes.data % CACHE_LINE // unaligned.itemsize :][:size]


class Workspace:
    """One thread's arrays, kept from step to step, since fresh memory costs more than the work on it."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}

    def array(self, name: str, size: int, dtype: Any = np.float32) -> np.ndarray:
        """It starts on a cache line, and holds zeros when it is first made."""
        if name not in self.arrays or len(self.arrays[name]) < size:
            self.arrays[name] = aligned_zeros(size + size // 8, dtype)
        return self.arrays[name][:size]

    def groups(self, entries: int, width: int) -> Groups:
        """With room for the worst case, of which little is ever touched."""
        return Groups(
            hash_table=self.array("hash_table", 1 << (3 * entries // 2).bit_length(), np.int32),
            slots=self.array("slots", entries, np.int32),
            singles=self.array("singles", 3 * entries // 2 + 1, np.int32),
            repeated=self.array("repeated", entries // 2, np.int32),
            sums=self.array("sums", entries // 2 * width, np.float64),
        )


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(256, "t2g-kernel")


class KernelThreads:
    """Runs a job on several threads."""

    def __init__(self, count: int) -> None:
        self.workspaces = defaultdict[str, list[Workspace]](list)
        self.count = count

    def run(self, job: str, most_threads: int, work: Callable[[Workspace, int, int], Result]) -> list[Result]:
        """work: takes its workspace, its thread's number and the count of threads. The caller is thread 0."""
        threads = max(1, min(self.count, most_threads))
        spaces = self.workspaces[job]
        while len(spaces) < threads:
            spaces.append(Workspace())
        others = [_pool().submit(work, spaces[thread], thread, threads) for thread in range(1, threads)]
        first = work(spaces[0], 0, threads)
        return [first, *(other.result() for other in others)]
