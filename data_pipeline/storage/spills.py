"""Working files of keyed Arrow batches. A reader fetches the batches of one key, and no other bytes."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa

from data_pipeline.storage.atomic import replacing
from data_pipeline.storage.locations import is_url, read_range

Extent = tuple[str, int, int]
"""A file's name, and where in it a batch starts and stops."""


class SpillWriter:
    def __init__(self, folder: Path, name: str, compression: str | None = None) -> None:
        self.folder, self.name, self.files = folder, name, 0
        self.options = pa.ipc.IpcWriteOptions(compression=compression)
        self.extents: list[tuple[int, Extent]] = []
        """Each batch's key and place."""

    def write(self, tables: Iterable[tuple[int, pa.Table]]) -> None:
        name = f"{self.name}-{self.files}.spill"
        with replacing(self.folder / name) as partial, partial.open("wb") as file:
            for key, table in tables:
                start = file.tell()
                with pa.ipc.new_stream(file, table.schema, options=self.options) as writer:
                    writer.write_table(table)
                self.extents.append((key, (name, start, file.tell())))
        self.files += 1


def read_spilled(folder: Path, extents: Iterable[Extent]) -> Iterator[pa.Table]:
    for name, start, stop in extents:
        if is_url(folder):
            data = read_range(folder / name, start, stop)
        else:
            with pa.memory_map(os.fsencode(folder / name)) as file:
                file.seek(start)
                data = file.read_buffer(stop - start)
        yield pa.ipc.open_stream(data).read_all()
