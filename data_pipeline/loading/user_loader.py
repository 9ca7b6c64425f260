"""Batches of users, in the same order and shares as a table's rows."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from data_pipeline.dataset.item_lists import Lists
from data_pipeline.loading.loader import BatchLoader


class Users(NamedTuple):
    """One worker's users of a global batch. Training rows have no `item` and no `negatives`."""

    user: np.ndarray
    history: Lists
    item: np.ndarray | None = None
    """The held-out one."""
    negatives: Lists | None = None
    start: int = 0
    size: int = 0


class UserLoader(BatchLoader):
    """Gives `Users` from a log's shards."""

    def _map(self, shard: int) -> Any:
        return self.dataset.read(self.split, shard)

    def _batch(self, by_shard: list[Any], start: int, size: int) -> Any:
        rows = pa.Table.from_batches(by_shard)
        users = Users(rows["user"].to_numpy(), Lists.of(rows["history"]), start=start, size=size)
        if "item" not in rows.column_names:
            return users
        return users._replace(item=rows["item"].to_numpy().astype(np.int64), negatives=Lists.of(rows["negatives"]))
