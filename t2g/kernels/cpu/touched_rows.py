"""The embedding rows that a batch reads, the exact sums of their gradients, and the threads that hold those."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from data_pipeline.dataset.order import TILE
from data_pipeline.dataset.schema import MISSING, RARE
from t2g.kernels.cpu.buffers import kernel, subroutine
from t2g.kernels.cpu.vectors import prefetch, read

SINGLE = -1
"""The slot of an entry whose row has come once so far."""
CACHE_LINE = 64
Result = TypeVar("Result")
_POOL = ThreadPoolExecutor(256, "t2g-kernel")


class Entries(NamedTuple):
    """What `lay_out` has to know of a row's entries."""

    starts: Any
    sizes: Any
    """The size of each entry's column in the embedding table."""
    kept_codes: Any
    numeric: Any
    """The entry of each number, or -1 for one that the nodes do not take."""
    node_of: Any
    nodes: int


class TouchedRows(NamedTuple):
    """The embedding rows of some entries, sorted into those that come once and those that are repeated."""

    hash_table: Any
    """The hash table's size is a power of two above the number of entries."""
    slots: Any
    """The place of each entry's row in `repeated`, or the complement of its place in `singles`."""
    singles: Any
    """The rows that come once, with room for what `append_exactly` adds."""
    repeated: Any
    sums: Any
    """The float64 sums of the repeated rows' gradients."""


@subroutine
def uniform(index: int, key: Any) -> float:
    """One draw of `data_pipeline.randomness.uniform`, for the kernels."""
    value = np.uint64(index) * np.uint64(0x9E3779B97F4A7C15) + key
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64((value ^ (value >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53


@subroutine
def _weigh_values(node_of: Any, first: int, starts: Any, rows: Any, numbers: Any, at: int) -> None:
    """The weights of the lists' values in the row at `at`. first: their first entry."""
    while first < len(node_of):
        end = first + 1
        while end < len(node_of) and node_of[end] == node_of[first]:
            end += 1
        unused = starts[first] + MISSING
        used = 0
        for entry in range(at + first, at + end):
            used += rows[entry] != unused
        for entry in range(at + first, at + end):
            numbers[entry] = 0 if rows[entry] == unused else 1 / np.sqrt(used)
        first = end


@kernel
def lay_out(codes: Any, given: Any, entries: Entries, tiles: Any, dropout: Any, rows: Any, numbers: Any) -> None:
    """Fill `rows` and `numbers`, (tiles, 32, e), from those tiles of `codes` (n, e) and the numbers `given` (n, k).

    dropout: the chance that each row of the table counts as RARE, or none; the key of the draws; the batch's start.
    """
    starts, sizes, kept, numeric, node_of, nodes = entries
    chances, key, batch_start = dropout
    count, e = codes.shape
    if e != len(node_of) or (count and given.shape != (count, len(numeric))):
        raise ValueError("the codes and numbers do not have the model's columns.")
    numbers[:] = 0
    for t in range(len(tiles)):
        for r in range(TILE):
            row = tiles[t] * TILE + r
            own_rows = rows[(t * TILE + r) * e :]
            if row >= count:
                for i in range(e):
                    own_rows[i] = starts[i]
                continue
            is_outside = False
            for i in range(e):
                code = codes[row, i] if codes[row, i] < kept[i] else RARE
                is_outside |= (code < 0) | (code >= sizes[i])
                own_rows[i] = starts[i] + code
            if is_outside:
                raise IndexError("a code lies outside its column's vocabulary.")
            for place in range(len(numeric)):
                if numeric[place] >= 0:
                    numbers[(t * TILE + r) * e + numeric[place]] = given[row, place]
            for i in range(e if len(chances) else 0):
                prefetch(chances, own_rows[i])
        for r in range(TILE):
            own_rows = rows[(t * TILE + r) * e :]
            first_draw = (batch_start + tiles[t] * TILE + r) * e
            for i in range(e if len(chances) else 0):
                is_dropped = uniform(first_draw + i, key) < read(chances, own_rows[i])
                own_rows[i] = starts[i] + RARE if is_dropped else own_rows[i]
            _weigh_values(node_of, nodes, starts, rows, numbers, (t * TILE + r) * e)


@kernel
def group(rows: Any, groups: TouchedRows, width: int) -> tuple[int, int]:
    """Fill in the groups, with zeros for the sums. Returns the numbers of single and of repeated rows."""
    hash_table, slots, singles, repeated, sums = groups
    hash_table[:] = -1
    mask = len(hash_table) - 1
    repeated_count = 0
    for entry in range(len(rows)):
        row = np.intp(rows[entry])
        place = (row * 0x9E3779B1 >> 12) & mask
        while hash_table[place] >= 0 and rows[hash_table[place]] != row:
            place = (place + 1) & mask
        first_entry = hash_table[place]
        if first_entry < 0:
            hash_table[place] = entry
            slots[entry] = SINGLE
            continue
        if slots[first_entry] < 0:
            slots[first_entry] = repeated_count
            repeated[repeated_count] = row
            repeated_count += 1
        slots[entry] = slots[first_entry]

    # This loop has no branch, since a processor could not predict one.
    single_count = 0
    for entry in range(len(rows)):
        is_single = slots[entry] == SINGLE
        singles[single_count] = rows[entry]
        slots[entry] = ~single_count if is_single else slots[entry]
        single_count += is_single
    sums[: repeated_count * width] = 0
    return single_count, repeated_count


@kernel
def append_exactly(repeated: Any, sums: Any, rows: Any, values: Any, count: int) -> int:
    """Add each float64 sum to the first `count` entries, as the one to three float32 entries that add up to it.

    It then takes half the bytes, and still does not depend on who had which rows. Returns the new count.
    """
    width = values.shape[1]
    for i in range(len(repeated)):
        for _ in range(3):
            rows[count] = repeated[i]
            remainders = 0
            for e in range(width):
                values[count, e] = sums[i * width + e]
                sums[i * width + e] -= values[count, e]
                remainders += sums[i * width + e] != 0
            count += 1
            if not remainders:
                break
    return count


def aligned_zeros(size: int, dtype: Any) -> np.ndarray:
    """Zeros that start on a cache line."""
    unaligned = np.zeros(size + CACHE_LINE, dtype)
    return unaligned[-unaligned.ctypes.data % CACHE_LINE // unaligned.itemsize :][:size]


class Workspace:
    """One thread's arrays, kept from step to step, since fresh memory costs more than the work on it."""

    def __init__(self, thread: int) -> None:
        self.thread = thread
        self.threads = 1
        """How many threads share the present work."""
        self.arrays: dict[str, np.ndarray] = {}

    def array(self, name: str, size: int, dtype: Any = np.float32) -> np.ndarray:
        """A reusable array that starts on a cache line, and holds zeros when it is first made."""
        if name not in self.arrays or len(self.arrays[name]) < size:
            self.arrays[name] = aligned_zeros(size + size // 8, dtype)
        return self.arrays[name][:size]

    def groups(self, entries: int, width: int) -> TouchedRows:
        """Arrays for grouping the entries, with room for the worst case, of which little is ever touched."""
        return TouchedRows(
            hash_table=self.array("hash_table", 1 << (3 * entries // 2).bit_length(), np.int32),
            slots=self.array("slots", entries, np.int32),
            singles=self.array("singles", 3 * entries // 2 + 1, np.int32),
            repeated=self.array("repeated", entries // 2, np.int32),
            sums=self.array("sums", entries // 2 * width, np.float64),
        )


class KernelThreads:
    """Up to `count` threads, each with its workspace."""

    def __init__(self) -> None:
        self.workspaces: list[Workspace] = []
        self.count = torch.get_num_threads()

    def run(self, most_threads: int, work: Callable[[Workspace], Result]) -> list[Result]:
        """Call `work` on each thread, with that thread's workspace. The caller is thread 0."""
        threads = max(1, min(self.count, most_threads))
        self.workspaces += map(Workspace, range(len(self.workspaces), threads))
        for space in self.workspaces:
            space.threads = threads
        others = [_POOL.submit(work, space) for space in self.workspaces[1:threads]]
        first = work(self.workspaces[0])
        return [first, *(other.result() for other in others)]
