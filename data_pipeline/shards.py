"""Write rows as Arrow shards, shuffled across all shards of their split, in bounded memory."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from data_pipeline.cache import checksum
from data_pipeline.dataset import SPLITS, Rows, Shard
from data_pipeline.randomness import permute
from data_pipeline.schema import Schema
from data_pipeline.spills import Extent, SpillWriter, read_spilled
from data_pipeline.splits import TEST
from data_pipeline.storage import replacing

SHARD_BYTES = 1 << 26


def shard_rows(rows: int, schema: Schema) -> int:
    """The rows in each shard of a split, but for the last."""
    row_bytes = 24 + 4 * (len(schema.features) + len(schema.numeric))
    return -(-rows // max(1, -(-rows * row_bytes // SHARD_BYTES)))


def shard_of(key: int) -> tuple[str, int]:
    """The split and the number of the shard that a key of `Scatterer` stands for."""
    return SPLITS[key % len(SPLITS)], key // len(SPLITS)


class Scatterer:
    """A row's final place is known as it arrives, so it is spilled under its shard's key and sorted there later."""

    def __init__(self, writer: SpillWriter, sizes: Sequence[int], before: Sequence[int], schema: Schema, seed: int):
        """sizes: the rows of each split. before: how many of those come before this part."""
        self.writer, self.sizes, self.placed, self.schema, self.seed = writer, sizes, list(before), schema, seed
        self.held: defaultdict[int, list[pa.Table]] = defaultdict(list)
        self.bytes = 0

    def add(self, split: int, rows: Rows) -> None:
        places = self.placed[split] + np.arange(len(rows.row))
        self.placed[split] += len(places)
        if not len(places) or self.placed[split] > self.sizes[split]:
            return
        if split != TEST:
            places = permute(places, self.sizes[split], self.seed, "shuffle", SPLITS[split])
        order = np.argsort(places)
        columns = {name: _column(values) for name, values in rows.take(order)._asdict().items() if values.size}
        table = pa.table(columns | {"place": places[order]})
        shards, counts = np.unique(places // shard_rows(self.sizes[split], self.schema), return_counts=True)
        for shard, count, end in zip(shards.tolist(), counts, counts.cumsum(), strict=True):
            self.held[shard * len(SPLITS) + split].append(table.slice(end - count, count))
        self.bytes += table.nbytes
        if self.bytes > SHARD_BYTES:
            self.spill()

    def spill(self) -> None:
        self.writer.write((key, pa.concat_tables(tables)) for key, tables in self.held.items())
        self.held, self.bytes = defaultdict(list), 0


def _column(values: np.ndarray) -> pa.Array:
    return pa.array(values) if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])


def seal(scratch: Path, extents: Sequence[Extent], key: int, out: Path) -> Shard:
    table = pa.concat_tables(read_spilled(scratch, extents)).sort_by("place").drop_columns("place").combine_chunks()
    return write_shard(out, *shard_of(key), table)


def write_shard(out: Path, split: str, number: int, table: pa.Table) -> Shard:
    name = f"{split}-{number:05}.arrow"
    with replacing(out / name) as partial:
        with partial.open("wb") as file, pa.ipc.new_file(file, table.schema) as writer:
            writer.write_table(table)
        return Shard(name, table.num_rows, partial.stat().st_size, checksum(partial))
