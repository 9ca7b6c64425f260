"""A sharded table on disk, as one file of float32 for each worker, and prediction straight from those files."""

import mmap
import zlib
from collections.abc import Iterator
from functools import cached_property
from math import prod
from pathlib import Path
from secrets import token_hex
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_pipeline.dataset.order import TILE
from data_pipeline.dataset.records import rows_by_key
from data_pipeline.errors import InputError
from data_pipeline.storage.archives import SUFFIX, TableFile, verify_file
from data_pipeline.storage.atomic import make_folder, replacing
from data_pipeline.storage.locations import download, is_url
from t2g.embeddings.store import ROWS_AT_ONCE, Ownership
from t2g.model.embedding import ColumnEmbedding

MAPPED_BYTES = 1 << 26
"""Pages are given back after each stretch of this size, so that they do not add up in the process's memory."""
RESIDENT_ROWS = 1 << 19
SLOTS = 1 << 21


def write_share(run: Path, folder: str, rank: int, values: Tensor) -> TableFile:
    """Write a worker's rows under a name that no other file has had."""
    name = f"{folder}/{rank:04}-{token_hex(6)}{SUFFIX}"
    make_folder(run / folder)
    checksum = 0
    with replacing(run / name) as partial, partial.open("wb") as file:
        for rows in values.detach().split(ROWS_AT_ONCE):
            content = rows.cpu().numpy().astype("<f4", copy=False)
            checksum = zlib.crc32(content.data, checksum)
            file.write(content.data)
    return {"file": name, "bytes": values.nbytes, "crc32": checksum}


class StoredTable:
    """Reads any rows of a stored table. A file in S3 is downloaded when its first row is read."""

    def __init__(self, run: Path, record: dict[str, Any]) -> None:
        """record: the whole table's `shape`, and by rank the `files` that `write_share` has returned."""
        self.run = run
        self.shape: tuple[int, ...] = tuple(record["shape"])
        self.files: list[TableFile] = record["files"]
        self.ownership = Ownership(self.shape[0], len(self.files))
        self.row_bytes = 4 * prod(self.shape[1:])
        self._maps: dict[int, mmap.mmap] = {}

    def open_and_verify(self) -> None:
        """The table stays readable from here on, even if a running job replaces its files."""
        for rank, entry in enumerate(self.files):
            if fault := verify_file(self._local_path(rank), entry):
                raise InputError(f"{self.run / entry['file']} {fault}. Copy the whole run folder.")
            self._map(rank)

    def __getitem__(self, rows: Tensor) -> Tensor:
        values = np.empty((len(rows), *self.shape[1:]), np.float32)
        places = self.ownership.places(rows).numpy()
        owners = self.ownership.owners(rows).numpy()
        stretches = places // (MAPPED_BYTES // self.row_bytes) * len(self.files) + owners
        for _, wanted in rows_by_key(stretches):
            mapped = self._map(int(owners[wanted[0]]))
            values[wanted] = np.frombuffer(mapped, "<f4").reshape(-1, *self.shape[1:]).take(places[wanted], axis=0)
            mapped.madvise(mmap.MADV_DONTNEED)
        return torch.from_numpy(values)

    def whole(self) -> Tensor:
        table = torch.empty(self.shape)
        for rank in range(len(self.files)):
            for rows in self.ownership.owned_by(rank):
                table[rows] = self[rows]
        return table

    def _map(self, rank: int) -> mmap.mmap:
        if rank not in self._maps:
            with self._local_path(rank).open("rb") as file:
                self._maps[rank] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return self._maps[rank]

    def _local_path(self, rank: int) -> Path:
        path = self.run / self.files[rank]["file"]
        if not is_url(path) or not path.exists():
            return path
        local = Path(self._downloads.name) / path.name
        if not local.exists():
            download(path, local)
        return local

    @cached_property
    def _downloads(self) -> TemporaryDirectory[str]:
        return TemporaryDirectory(prefix="t2g-")


class MappedTable:
    """A `RowSource` that reads a stored table. Each column's first codes are its commonest, so they stay in memory."""

    def __init__(self, embedding: ColumnEmbedding, stored: StoredTable) -> None:
        self.embedding = embedding
        self.stored = stored
        starts = embedding.table_starts
        counts = np.minimum(np.diff(starts), RESIDENT_ROWS // (len(starts) - 1))
        resident = np.concatenate([start + np.arange(count) for start, count in zip(starts, counts, strict=False)])
        capacity = TILE * max(1, SLOTS // (TILE * len(embedding.node_of)))
        self.window = embedding.look_through_window(self, resident, capacity)
        embedding.table[self.window.resident_places] = stored[self.window.resident]

    def held_rows(self, codes: Tensor, numbers: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        lengths = self.window.split(len(codes))
        for own_codes, own_numbers in zip(codes.split(lengths), numbers.split(lengths), strict=True):
            wanted, slots = self.window.locate(own_codes, [len(own_codes)])
            is_wanted = wanted >= 0
            self.embedding.table.data[slots[is_wanted]] = self.stored[wanted[is_wanted].cpu()].to(slots.device)
            yield self.window.own_codes(own_codes, slots), own_numbers
