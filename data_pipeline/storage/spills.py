"""Working files of keyed Arrow tables. A reader fetches the tables of one key, and no other bytes."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa

from data_pipeline.storage.atomic import replacing
from data_pipeline.storage.locations import is_url, read_range

ByteRange = tuple[str, int, int]
"""A file's name, and where in it a table starts and stops."""


class SpillWriter:
    """Writes one new file for each call, and remembers where each table lies."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder = folder
        self.name = name
        self.files = 0
        self.written: list[tuple[int, ByteRange]] = []
        """Each table's key and its bytes."""

    def write(self, tables: Iterable[tuple[int, pa.Table]]) -> None:
        name = f"{self.name}-{self.files}.spill"
        with replacing(self.folder / name) as partial, pa.OSFile(os.fsencode(partial), "wb") as file:
            for key, table in tables:
                start = file.tell()
                with pa.ipc.new_stream(file, table.schema) as writer:
                    writer.write_table(table)
                self.written.append((key, (name, start, file.tell())))
        self.files += 1


def spill(folder: Path, name: str, tables: Iterable[pa.Table]) -> list[ByteRange]:
    """Write tables that need no keys into one file."""
    writer = SpillWriter(folder, name)
    writer.write(enumerate(tables))
    return [where for _, where in writer.written]


def by_key(written: Iterable[tuple[int, ByteRange]]) -> dict[int, list[ByteRange]]:
    """The byte ranges of each key, with the keys in order."""
    groups = defaultdict(list)
    for key, byte_range in written:
        groups[key].append(byte_range)
    return dict(sorted(groups.items()))


def read_spilled(folder: Path, ranges: Iterable[ByteRange]) -> Iterator[pa.Table]:
    for name, start, stop in ranges:
        if is_url(folder):
            data = read_range(folder / name, start, stop)
        else:
            with pa.memory_map(os.fsencode(folder / name)) as file:
                file.seek(start)
                data = file.read_buffer(stop - start)
        yield pa.ipc.open_stream(data).read_all()
