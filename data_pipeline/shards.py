"""Write a split as Arrow shards, shuffled across all of them, in bounded memory."""

import hashlib
from pathlib import Path

import numpy as np
import pyarrow as pa

from data_pipeline.dataset import Rows, Shard
from data_pipeline.randomness import permute
from data_pipeline.schema import Schema
from data_pipeline.storage import sync

SHARD_BYTES = 1 << 26


class ShardWriter:
    """A row's final place is known as it arrives, so it is appended to its shard's spill file and sorted there."""

    def __init__(self, folder: Path, split: str, rows: int, schema: Schema, seed: int | None) -> None:
        """seed: None keeps the order in which rows arrive."""
        self.folder, self.split, self.rows, self.seed = folder, split, rows, seed
        self.record = np.dtype(
            [
                ("place", np.int64),
                ("row", np.int64),
                ("target", np.float64),
                ("codes", np.int32, (len(schema.features),)),
                ("numbers", np.float32, (len(schema.numeric),)),
            ]
        )
        self.shards = -(-rows * self.record.itemsize // SHARD_BYTES)
        self.shard_rows = -(-rows // max(1, self.shards))
        self.written = 0

    def add(self, rows: Rows) -> None:
        places = self.written + np.arange(len(rows.row))
        self.written += len(places)
        if not len(places) or self.written > self.rows:
            return
        if self.seed is not None:
            places = permute(places, self.rows, self.seed, "shuffle", self.split)
        order = np.argsort(places)
        records = np.empty(len(places), dtype=self.record)
        records["place"] = places[order]
        for name, values in rows._asdict().items():
            records[name] = values[order]
        shards, starts = np.unique(records["place"] // self.shard_rows, return_index=True)
        for shard, part in zip(shards, np.split(records, starts[1:]), strict=True):
            with self._spill(shard).open("ab") as file:
                file.write(part.tobytes())

    def finish(self) -> list[Shard]:
        return [self._seal(shard) for shard in range(self.shards) if self._spill(shard).exists()]

    def _spill(self, shard: int) -> Path:
        return self.folder / f"{self.split}-{shard:05}.spill"

    def _seal(self, shard: int) -> Shard:
        spill = self._spill(shard)
        records = np.fromfile(spill, dtype=self.record)
        order = np.argsort(records["place"])
        columns = {}
        for name in Rows._fields:
            values = records[name][order]
            if values.ndim == 1:
                columns[name] = pa.array(values)
            elif values.shape[1]:
                columns[name] = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
        batch, path = pa.record_batch(columns), spill.with_suffix(".arrow")
        with path.open("wb") as file, pa.ipc.new_file(file, batch.schema) as writer:
            writer.write_batch(batch)
        sync(path)
        spill.unlink()
        with path.open("rb") as stored:
            digest = hashlib.file_digest(stored, "sha256").hexdigest()
        return Shard(path.name, len(records), path.stat().st_size, digest)
