"""A prepared log's items and users, and the lists of items that they have."""

from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from data_pipeline.dataset.folder import Dataset, read_mapped
from data_pipeline.dataset.schema import ENCODER_FILE, Schema
from data_pipeline.randomness import uniform
from data_pipeline.storage.atomic import read_record, replacing, write_record
from data_pipeline.storage.cache import checksum

UNKNOWN = -1
"""The code of a user or an item that the log does not have."""
NEGATIVES = 99
EDGES_PER_ITEM = 16
"""The most candidate neighbours that an item has."""
HISTORIES_FILE = "histories.arrow"
CHECKSUM_VERSION = 1
CHECKSUM_FILE = "histories.json"
"""The file of the histories' checksum. A run from before schema version 2 lacks it."""


class Lists(NamedTuple):
    """Lists of codes, stored one after the other.

    Its methods work on all lists at once. For that they pack a list's index and a value into one integer key.
    """

    offsets: np.ndarray
    """(lists + 1,) int64, from 0."""
    values: np.ndarray
    """The lists' codes, int64."""

    @classmethod
    def of(cls, column: pa.Array | pa.ChunkedArray) -> "Lists":
        column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        return cls.of_sizes(column.value_lengths().fill_null(0).to_numpy(), column.flatten().to_numpy())

    @classmethod
    def of_sizes(cls, sizes: np.ndarray, values: np.ndarray) -> "Lists":
        return cls(np.r_[0, np.cumsum(sizes, dtype=np.int64)], values.astype(np.int64))

    @classmethod
    def of_pairs(cls, owners: np.ndarray, values: np.ndarray, lists: int) -> "Lists":
        """Group values by their owners. Each list ascends, and has no repeats and no UNKNOWN."""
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
        """These lists without the values of `other`, whose lists ascend."""
        own = self.owners << 32 | self.values
        others = np.r_[other.owners << 32 | other.values, 1 << 62]  # the last key ends every search
        kept = others[np.searchsorted(others, own)] != own
        return Lists.of_sizes(np.bincount(self.owners[kept], minlength=len(self.sizes)), self.values[kept])

    def arrow(self) -> pa.Array:
        return pa.ListArray.from_arrays(self.offsets.astype(np.int32), self.values.astype(np.int32))


def draw_negatives(seen: Lists, items: int, keys: np.ndarray, *key: int | str) -> Lists:
    """Draw 99 distinct items that each ascending list lacks, or all of those if they are fewer. keys: one a list."""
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


class Catalogue:
    """The users and items of a dataset folder or a run folder. Their codes count from 0."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.schema = Schema.load(folder)
        table = read_mapped(folder / ENCODER_FILE, self.schema.encoder_sha256)
        user_count = self.schema.features[0].values
        self._items = table.slice(user_count)
        self.users = table.slice(0, user_count)["value"]
        self.items = self._items["value"]
        self.counts: np.ndarray = self._items["count"].to_numpy()
        """The training events of each item."""

    def edges(self) -> Lists:
        """Each item's candidate neighbours in the item graph, nearest first."""
        return Lists.of(self._items["links"])

    def shared_users(self) -> Lists:
        """The number of users who chose both items of each of the `edges`."""
        return Lists.of(self._items["shared"])

    @cached_property
    def _histories(self) -> pa.ChunkedArray:
        path = self.folder / CHECKSUM_FILE
        sha256 = read_record(path, "checksum", CHECKSUM_VERSION).get("sha256") if path.exists() else None
        return read_mapped(self.folder / HISTORIES_FILE, sha256)["history"]

    def histories(self, users: np.ndarray) -> Lists:
        """The users' histories, which only a run folder has. An UNKNOWN user's is empty."""
        chunks = self._histories.chunks
        owners = [np.arange(0)]
        values = [np.arange(0)]
        starts = np.cumsum([0, *map(len, chunks)])
        which = np.searchsorted(starts, users, side="right") - 1
        for chunk in np.unique(which[which >= 0]):  # a take across the chunks would copy them all
            own = np.flatnonzero(which == chunk)
            lists = Lists.of(chunks[chunk].take(users[own] - starts[chunk]))
            owners.append(own[lists.owners])
            values.append(lists.values)
        return Lists.of_pairs(np.concatenate(owners), np.concatenate(values), len(users))


def copy_histories(dataset: Dataset, run: Path) -> None:
    """Copy the users' histories into the run, so that it can predict without its dataset."""
    schema = pa.schema({"history": pa.list_(pa.int32())})
    with replacing(run / HISTORIES_FILE) as partial:
        with partial.open("wb") as file, pa.ipc.new_file(file, schema) as writer:
            for index in range(len(dataset.shards["train"])):
                shard = dataset.read("train", index)
                histories = Lists.of(shard["history"]).union(Lists.of(shard["later"]))
                writer.write_table(pa.table([histories.arrow()], schema=schema))
        write_record(run / CHECKSUM_FILE, "checksum", CHECKSUM_VERSION, {"sha256": checksum(partial)})
