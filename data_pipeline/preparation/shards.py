"""Write rows as Arrow shards, shuffled across all shards of their split, in bounded memory. Needs no Polars."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from data_pipeline.dataset.folder import GROUP_COLUMN, SPLITS, Rows, Shard, as_array
from data_pipeline.dataset.schema import Schema
from data_pipeline.preparation.splitters import TEST
from data_pipeline.randomness import permute
from data_pipeline.storage.atomic import replacing
from data_pipeline.storage.cache import checksum
from data_pipeline.storage.spills import ByteRange, SpillWriter, read_spilled

SHARD_BYTES = 1 << 26


def shard_rows(rows: int, schema: Schema) -> int:
    """The rows in each shard of a split, but for the last."""
    row_bytes = 24 + 8 * bool(schema.target.group) + 4 * (len(schema.feature_of) + len(schema.numeric))
    shards = max(1, -(-rows * row_bytes // SHARD_BYTES))
    return -(-rows // shards)


def shard_of(key: int) -> tuple[str, int]:
    """The split and the number of the shard that a key of `Scatterer` stands for."""
    number, split = divmod(key, len(SPLITS))
    return SPLITS[split], number


class Scatterer:
    """Spills rows under the keys of their shards. A row's position in its shard is known at once, and goes with it."""

    def __init__(
        self, writer: SpillWriter, totals: Sequence[int], rows_before: Sequence[int], schema: Schema, seed: int
    ) -> None:
        """`totals` are the rows of each split, and `rows_before` those of them that precede this scatterer's."""
        self.writer = writer
        self.totals = totals
        self.rows_before = list(rows_before)
        self.schema = schema
        self.seed = seed
        self.held: defaultdict[int, list[pa.Table]] = defaultdict(list)
        self.held_bytes = 0

    def add(self, splits: np.ndarray, rows: Rows, groups: np.ndarray | None = None) -> None:
        keys, positions = self._destinations(splits)
        order = np.argsort(keys.astype(np.min_scalar_type(keys.max())), kind="stable")  # small types sort by radix
        table = pa.table(as_columns(rows.take(order)) | {"position": positions[order].astype(np.int32)})
        if groups is not None:
            table = table.append_column(GROUP_COLUMN, pa.array(groups[order]))
        counts = np.bincount(keys)
        starts = counts.cumsum() - counts
        for key in np.flatnonzero(counts).tolist():
            self.held[key].append(table.slice(starts[key], counts[key]))
        self.held_bytes += table.nbytes
        if self.held_bytes > SHARD_BYTES // 2:
            self.spill()

    def spill(self) -> None:
        self.writer.write((key, pa.concat_tables(tables)) for key, tables in self.held.items())
        self.held.clear()
        self.held_bytes = 0

    def _destinations(self, splits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The key of each row's shard, and its position there. Test rows keep the order of the source."""
        keys = np.empty(len(splits), np.int64)
        positions = np.empty(len(splits), np.int64)
        for split in np.flatnonzero(np.bincount(splits)).tolist():
            rows = np.flatnonzero(splits == split)
            in_split = self.rows_before[split] + np.arange(len(rows))
            self.rows_before[split] += len(rows)
            if split != TEST:
                in_split = permute(in_split, self.totals[split], self.seed, "shuffle", SPLITS[split])
            shards, positions[rows] = np.divmod(in_split, shard_rows(self.totals[split], self.schema))
            keys[rows] = shards * len(SPLITS) + split
        return keys, positions


def as_columns(rows: Rows) -> dict[str, pa.Array]:
    """The columns of a shard."""
    return {name: _as_column(values) for name, values in rows._asdict().items() if values.size}


def _as_column(values: np.ndarray) -> pa.Array:
    return pa.array(values) if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])


def gather_shard(scratch: Path, ranges: Sequence[ByteRange]) -> pa.Table:
    """The rows that were spilled under one key, each at its position."""
    table = pa.concat_tables(read_spilled(scratch, ranges))
    positions = [chunk.to_numpy().astype(np.intp) for chunk in table["position"].chunks]
    columns = {}
    for name in table.drop_columns("position").column_names:
        chunks = list(map(as_array, table[name].chunks))
        whole = np.empty((table.num_rows, *chunks[0].shape[1:]), chunks[0].dtype)
        for chunk_positions, chunk in zip(positions, chunks, strict=True):
            whole[chunk_positions] = chunk
        columns[name] = _as_column(whole)
    return pa.table(columns)


def write_shard(out: Path, split: str, number: int, table: pa.Table) -> Shard:
    name = f"{split}-{number:05}.arrow"
    with replacing(out / name) as partial:
        with partial.open("wb") as file, pa.ipc.new_file(file, table.schema) as writer:
            writer.write_table(table)
        return Shard(name, table.num_rows, partial.stat().st_size, checksum(partial))
