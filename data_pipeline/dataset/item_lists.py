"""A list of item codes for each user, and the drawing of items that are not in it. Needs no Polars."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from data_pipeline.core.randomness import uniform

UNKNOWN = -1
"""The code of a user or an item that the log does not have."""
NEGATIVES = 99


class Lists(NamedTuple):
    """Lists of codes, stored one after the other.

    Its methods work on all lists at once. For that they pack a list's index and a value into one integer key.
    """

    offsets: np.ndarray
    """(lists + 1,) int64, from 0."""
    values: np.ndarray
    """int64."""

    @classmethod
    def of(cls, column: pa.Array | pa.ChunkedArray) -> "Lists":
        column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        return cls.of_sizes(column.value_lengths().fill_null(0).to_numpy(), column.flatten().to_numpy())

    @classmethod
    def of_sizes(cls, sizes: np.ndarray, values: np.ndarray) -> "Lists":
        return cls(np.r_[0, np.cumsum(sizes, dtype=np.int64)], values.astype(np.int64))

    @classmethod
    def of_pairs(cls, owners: np.ndarray, values: np.ndarray, lists: int) -> "Lists":
        """Each list ascends, and has no repeats and no UNKNOWN."""
        keys = np.sort((owners.astype(np.int64) << 32 | values)[values != UNKNOWN])
        keys = keys[np.diff(keys, prepend=-1) > 0]  # np.unique would hash them, which takes 30 times as long
        return cls.of_sizes(np.bincount(keys >> 32, minlength=lists), keys & 0xFFFFFFFF)

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def owners(self) -> np.ndarray:
        """The list of each value."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    def take(self, index: np.ndarray) -> "Lists":
        sizes = self.offsets[index + 1] - self.offsets[index]
        positions = np.repeat(self.offsets[index + 1] - np.cumsum(sizes), sizes) + np.arange(sizes.sum())
        return Lists.of_sizes(sizes, self.values[positions])

    def union(self, other: "Lists") -> "Lists":
        return Lists.of_pairs(np.r_[self.owners, other.owners], np.r_[self.values, other.values], len(self.sizes))

    def without(self, other: "Lists") -> "Lists":
        """other: its lists ascend."""
        own = self.owners << 32 | self.values
        others = np.r_[other.owners << 32 | other.values, 1 << 62]  # the last key ends every search
        kept = others[np.searchsorted(others, own)] != own
        return Lists.of_sizes(np.bincount(self.owners[kept], minlength=len(self.sizes)), self.values[kept])

    def arrow(self) -> pa.Array:
        return pa.ListArray.from_arrays(self.offsets.astype(np.int32), self.values.astype(np.int32))


def draw_negatives(seen: Lists, items: int, keys: np.ndarray, *key: int | str) -> Lists:
    """For each ascending list, 99 distinct items that it lacks, or all of those if they are fewer. keys: one a list."""
    unseen = items - seen.sizes
    ranks = np.full((len(unseen), NEGATIVES), -1)
    for turn in range(NEGATIVES):  # Floyd's sampling, for all lists at once
        last = unseen - NEGATIVES + turn
        drawn = (uniform(keys, *key, turn) * (last + 1)).astype(np.int64)
        taken = (ranks[:, :turn] == drawn[:, None]).any(axis=1)
        ranks[:, turn] = np.where(taken | (last < 0), last, drawn)
    owners, _ = np.nonzero(ranks >= 0)
    ranks = ranks[ranks >= 0]
    # A seen item comes before the unseen one of rank r if at most r unseen items precede it.
    gaps = seen.values - np.arange(len(seen.values)) + seen.offsets[seen.owners]
    skipped = np.searchsorted(seen.owners << 32 | gaps, owners << 32 | ranks, side="right") - seen.offsets[owners]
    return Lists.of_sizes(np.bincount(owners, minlength=len(unseen)), ranks + skipped)
