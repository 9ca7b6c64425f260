"""A log's users and items, as its encoder holds them, and all that each user is known to have chosen."""

from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa

from data_pipeline.dataset.folder import Dataset, read_mapped
from data_pipeline.dataset.item_lists import Lists
from data_pipeline.dataset.schema import ENCODER_FILE, Schema
from data_pipeline.storage.atomic import read_record, replacing, write_record
from data_pipeline.storage.cache import checksum

EDGES_PER_ITEM = 16
"""The most candidate neighbours that an item has."""
HISTORIES_FILE = "histories.arrow"
CHECKSUM_VERSION = 1
CHECKSUM_FILE = "histories.json"
"""Holds the checksum of the histories. A run from before schema version 2 lacks it."""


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
        """For each of the `edges`, how many users chose both items."""
        return Lists.of(self._items["shared"])

    @cached_property
    def _histories(self) -> pa.ChunkedArray:
        path = self.folder / CHECKSUM_FILE
        sha256 = read_record(path, "checksum", CHECKSUM_VERSION).get("sha256") if path.exists() else None
        return read_mapped(self.folder / HISTORIES_FILE, sha256)["history"]

    def histories(self, users: np.ndarray) -> Lists:
        """Only a run folder has them. An UNKNOWN user's is empty."""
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
    """So that the run can predict without its dataset."""
    schema = pa.schema({"history": pa.list_(pa.int32())})
    with replacing(run / HISTORIES_FILE) as partial:
        with partial.open("wb") as file, pa.ipc.new_file(file, schema) as writer:
            for index in range(len(dataset.shards["train"])):
                shard = dataset.read("train", index)
                histories = Lists.of(shard["history"]).union(Lists.of(shard["later"]))
                writer.write_table(pa.table([histories.arrow()], schema=schema))
        write_record(run / CHECKSUM_FILE, "checksum", CHECKSUM_VERSION, {"sha256": checksum(partial)})
