"""Write rows as Arrow shards, shuffled across all shards of their split, in bounded memory."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from data_pipeline.core.randomness import permute
from data_pipeline.dataset.folder import SPLITS, Rows, Shard, as_array
from data_pipeline.dataset.schema import Schema
from data_pipeline.preparation.splits import TEST
from data_pipeline.storage.atomic import replacing
from data_pipeline.storage.cache import checksum
from data_pipeline.storage.spills import Extent, SpillWriter, read_spilled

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

    def add(self, splits: np.ndarray, rows: Rows) -> None:
        keys, places = np.empty((2, len(splits)), np.int64)
        for split in np.flatnonzero(np.bincount(splits)).tolist():
            own, start = np.flatnonzero(splits == split), self.placed[split]
            self.placed[split] += len(own)
            final = np.arange(start, start + len(own))
            final = final if split == TEST else permute(final, self.sizes[split], self.seed, "shuffle", SPLITS[split])
            shards, places[own] = np.divmod(final, shard_rows(self.sizes[split], self.schema))
            keys[own] = shards * len(SPLITS) + split
        order, counts = np.argsort(keys.astype(np.min_scalar_type(keys.max())), kind="stable"), np.bincount(keys)
        columns = as_columns(rows.take(order))
        table, ends = pa.table(columns | {"place": places[order].astype(np.int32)}), counts.cumsum()
        for key in np.flatnonzero(counts).tolist():
            self.held[key].append(table.slice(ends[key] - counts[key], counts[key]))
        self.bytes += table.nbytes
        if self.bytes > SHARD_BYTES // 2:
            self.spill()

    def spill(self) -> None:
        self.writer.write((key, pa.concat_tables(tables)) for key, tables in self.held.items())
        self.held, self.bytes = defaultdict(list), 0


def as_columns(rows: Rows) -> dict[str, pa.Array]:
    """The columns of a shard."""
    return {name: _column(values) for name, values in rows._asdict().items() if values.size}


def _column(values: np.ndarray) -> pa.Array:
    return pa.array(values) if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])


def seal(scratch: Path, extents: Sequence[Extent], key: int, out: Path) -> Shard:
    table = pa.concat_tables(read_spilled(scratch, extents))
    places, columns = [chunk.to_numpy().astype(np.intp) for chunk in table["place"].chunks], {}
    for name in table.column_names[:-1]:
        chunks = list(map(as_array, table[name].chunks))
        whole = np.empty((table.num_rows, *chunks[0].shape[1:]), chunks[0].dtype)
        for own, chunk in zip(places, chunks, strict=True):
            whole[own] = chunk
        columns[name] = _column(whole)
    return write_shard(out, *shard_of(key), pa.table(columns))


def write_shard(out: Path, split: str, number: int, table: pa.Table) -> Shard:
    name = f"{split}-{number:05}.arrow"
    with replacing(out / name) as partial:
        with partial.open("wb") as file, pa.ipc.new_file(file, table.schema) as writer:
            writer.write_table(table)
        return Shard(name, table.num_rows, partial.stat().st_size, checksum(partial))
