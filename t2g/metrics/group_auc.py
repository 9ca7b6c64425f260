"""The AUC within each group of rows. Rows come in any order, and what outgrows memory waits in temporary files."""

from collections.abc import Iterator
from contextlib import closing
from io import SEEK_END
from tempfile import TemporaryFile
from typing import IO

import numpy as np
import torch

from t2g.metrics.totals import BINS, logit_bins

CELL = np.dtype([("group", "<u8"), ("score", "<f8"), ("negatives", "<f8"), ("positives", "<f8")])
"""The weight of each class among the rows of one group that have one score."""
MAX_CELLS = 2 * BINS
PARTITION_BITS = 5
BLOCKS = 20
"""Totals are kept apart for so many random blocks of groups, from which an interval can be had."""


def block_of(keys: np.ndarray) -> np.ndarray:
    """The block of each 64-bit hash."""
    return (keys.view(np.uint64) % BLOCKS).astype(np.intp)


class GroupAuc:
    """The AUC within groups. It is exact, except that a group with more than MAX_CELLS rows has its scores binned."""

    def __init__(self, depth: int = 0) -> None:
        """depth: how many times these rows have been partitioned."""
        self.depth = depth
        self.held = [np.empty(0, CELL)]
        self.held_cells = 0
        self.partitions: list[IO[bytes]] = []

    def add(self, groups: np.ndarray, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        """Add some rows. All arguments are (rows,), and groups are 64-bit hashes."""
        cells = np.empty(len(groups), CELL)
        cells["group"] = groups.view(np.uint64)
        cells["score"] = logits
        cells["negatives"] = weights * (1 - labels)
        cells["positives"] = weights * labels
        self._hold(cells)

    def totals(self) -> np.ndarray:
        """What `Totals.of_groups` holds, for each block: (BLOCKS, 3)."""
        if not self.partitions:
            return _totals(_merged(self.held))
        self._spill()
        return np.sum([self._partition_totals(file) for file in self.partitions], axis=0)

    def close(self) -> None:
        for file in self.partitions:
            file.close()

    def _hold(self, cells: np.ndarray) -> None:
        self.held.append(cells)
        self.held_cells += len(cells)
        if self.held_cells > MAX_CELLS:
            self._spill()

    def _spill(self) -> None:
        """Write the held cells to disk. All of a group's go to one partition, by the next few bits of its hash."""
        if not self.partitions:
            self.partitions = [TemporaryFile() for _ in range(1 << PARTITION_BITS)]  # noqa: SIM115
        cells = np.concatenate(self.held)
        destinations = (cells["group"] >> (self.depth * PARTITION_BITS)) % len(self.partitions)
        for number, file in enumerate(self.partitions):
            file.write(cells[destinations == number].tobytes())
        self.held = [np.empty(0, CELL)]
        self.held_cells = 0

    def _partition_totals(self, file: IO[bytes]) -> np.ndarray:
        """A partition that is still too large is partitioned again, until it is small or holds one group."""
        extremes = {int(end) for cells in _read(file) for end in (cells["group"].min(), cells["group"].max())}
        if len(extremes) <= 1:
            return _totals(_one_group(file))
        with closing(GroupAuc(self.depth + 1)) as inner:
            for cells in _read(file):
                inner._hold(cells)
            return inner.totals()


def _read(file: IO[bytes]) -> Iterator[np.ndarray]:
    file.seek(0)
    while content := file.read(MAX_CELLS * CELL.itemsize):
        yield np.frombuffer(content, CELL).copy()


def _one_group(file: IO[bytes]) -> np.ndarray:
    """The merged cells of a file that holds one group."""
    is_large = file.seek(0, SEEK_END) > MAX_CELLS * CELL.itemsize
    merged = np.empty(0, CELL)
    for cells in _read(file):
        if is_large:
            cells["score"] = logit_bins(torch.tensor(cells["score"])).numpy()
        merged = _merged([merged, cells])
    return merged


def _merged(several: list[np.ndarray]) -> np.ndarray:
    """One cell for each group and score, sorted by both."""
    cells = np.concatenate(several)
    cells = cells[np.lexsort((cells["score"], cells["group"]))]
    keys = cells[["group", "score"]]
    is_start = np.ones(len(cells), bool)
    is_start[1:] = keys[1:] != keys[:-1]
    starts = np.flatnonzero(is_start)
    merged = cells[starts]
    for name in ("negatives", "positives"):
        merged[name] = np.add.reduceat(cells[name], starts)
    return merged


def _totals(cells: np.ndarray) -> np.ndarray:
    """The totals of each block. cells: merged, with all those of each of their groups."""
    groups, starts, sizes = np.unique(cells["group"], return_index=True, return_counts=True)
    negatives_before = cells["negatives"].cumsum() - cells["negatives"]
    negatives_below = negatives_before - negatives_before[starts].repeat(sizes)
    ordered_pairs = np.add.reduceat(cells["positives"] * (negatives_below + cells["negatives"] / 2), starts)
    negatives = np.add.reduceat(cells["negatives"], starts)
    positives = np.add.reduceat(cells["positives"], starts)

    has_both = (negatives > 0) & (positives > 0)
    auc = ordered_pairs[has_both] / (negatives * positives)[has_both]
    weights = (negatives + positives)[has_both]
    blocks = block_of(groups[has_both])
    terms = (np.ones(len(auc)), weights, weights * auc)
    return np.column_stack([np.bincount(blocks, term, BLOCKS) for term in terms]).astype(float)
