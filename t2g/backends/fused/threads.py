"""The threads that run the kernels, each with arrays of its own."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch

from t2g.backends.fused import rows as table_rows

Result = TypeVar("Result")


class Room:
    """One thread's arrays, kept from step to step: fresh memory costs more than the work on it."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}

    def __call__(self, name: str, size: int, dtype: Any = np.float32) -> np.ndarray:
        """It starts on a cache line, and holds zeros at first."""
        if name not in self.arrays or len(self.arrays[name]) < size:
            raw = np.zeros(size + size // 8 + 64, dtype)
            self.arrays[name] = raw[-raw.ctypes.data % 64 // raw.itemsize :]
        return self.arrays[name][:size]

    def group(self, rows: np.ndarray, width: int, turn: int = 0, turns: int = 1) -> tuple[Any, ...]:
        """Slots; room for any result's rows, with the singles first; their number; the repeated rows; their sums."""
        index = self("index", 1 << (3 * len(rows) // 2).bit_length(), np.int32)
        sizes = {"slots": len(rows), "singles": 3 * len(rows) // 2 + 1, "repeated": len(rows) // 2}
        slots, singles, repeated = (self(name, size, np.int32) for name, size in sizes.items())
        once, often = table_rows.group(rows, turn, turns, index, slots, singles, repeated)
        (sums := self("sums", often * width, np.float64)).fill(0)
        return slots, singles, once, repeated[:often], sums


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(256, "t2g-kernel")


class Team:
    def __init__(self) -> None:
        self.rooms = defaultdict[str, list[Room]](list)
        self.threads = torch.get_num_threads()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Keeps torch to one thread. Its others would spin on the team's cores after each small operation."""
        self.threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(self.threads)

    def run(self, job: str, most: int, work: Callable[[Room, int, int], Result]) -> list[Result]:
        """work: takes its room, its turn and the number of turns."""
        turns = max(1, min(self.threads, most))
        rooms = self.rooms[job]
        rooms += [Room() for _ in range(turns - len(rooms))]
        others = [_pool().submit(work, rooms[turn], turn, turns) for turn in range(1, turns)]
        return [work(rooms[0], 0, turns), *(each.result() for each in others)]
