"""The interface of a format's reader, and files that consist of row groups."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from data_pipeline.errors import damage
from data_pipeline.options import ReadOptions
from data_pipeline.readers.layout import Expected, FileLayout
from data_pipeline.readers.record_batch import Block, CellWarnings
from data_pipeline.readers.source_file import FileRange, SourceFile
from data_pipeline.storage.locations import open_bytes

SMALL_BYTES = 1 << 20
"""A smaller file is not worth sharing among threads."""
BYTES_OF_A_CELL = 8


@dataclass(frozen=True)
class RowGroups:
    """An open source whose rows lie in groups that can be read apart. A stream is one group."""

    schema: pa.Schema
    read: Callable[[range, int, list[str] | None], Iterator[pa.RecordBatch]]
    """Takes the groups, the rows that a batch should have at most, and the columns that it needs, or None for all."""
    count: int = 1
    rows_in: Callable[[int], int] | None = None
    """The rows in a group, where they can be counted without reading them."""
    values_in_row: int = 0
    """The values in an average row, with each of a list's, if that is known."""
    bytes_read: Callable[[], int] = int


@contextmanager
def _opened(file: SourceFile) -> Iterator[pa.NativeFile]:
    try:
        with open_bytes(file.path) as raw:
            yield raw
    except (pa.ArrowException, OSError) as error:
        raise damage(file.path, error) from None


@contextmanager
def open_parquet(file: SourceFile) -> Iterator[RowGroups]:
    with _opened(file) as raw:
        # In nanoseconds, Spark's dates after the year 2262 would wrap around.
        parquet = pq.ParquetFile(raw, buffer_size=1 << 16, pre_buffer=False, coerce_int96_timestamp_unit="us")
        values_in_row = 0
        if parquet.num_row_groups:
            first = parquet.metadata.row_group(0)
            values_in_row = sum(first.column(i).num_values for i in range(first.num_columns)) // max(1, first.num_rows)
        yield RowGroups(
            schema=parquet.schema_arrow,
            read=lambda groups, rows, columns: parquet.iter_batches(rows, groups, columns, file.size >= SMALL_BYTES),
            count=parquet.num_row_groups,
            rows_in=lambda group: parquet.metadata.row_group(group).num_rows,
            values_in_row=values_in_row,
            bytes_read=raw.tell,
        )


@contextmanager
def open_arrow(file: SourceFile) -> Iterator[RowGroups]:
    """The file's own batches count as its row groups."""
    with _opened(file) as raw:
        reader = pa.ipc.open_file(raw)
        yield RowGroups(
            schema=reader.schema,
            read=lambda groups, *_: map(reader.get_batch, groups),
            count=reader.num_record_batches,
            rows_in=lambda group: reader.get_batch(group).num_rows,
            bytes_read=raw.tell,
        )


@contextmanager
def open_arrow_stream(file: SourceFile) -> Iterator[RowGroups]:
    with _opened(file) as raw:
        reader = pa.ipc.open_stream(raw)
        yield RowGroups(reader.schema, lambda *_: iter(reader), bytes_read=raw.tell)


class FileReader(ABC):
    """Finds the columns of one file when it is made. It keeps nothing open, since a cluster sends it with a task."""

    def __init__(self, source: SourceFile, options: ReadOptions, expected: Expected) -> None:
        self.source = source
        self.options = options
        self.names: list[str] = []
        """The columns in order. One without a name is ''."""
        self.layout: FileLayout | None = None
        """The layout, in a format whose header has to be found."""
        self.unreadable: dict[str, str] = {}
        """The columns that cannot be read, each with its type."""
        self.types: dict[str, pa.DataType] = {}
        """The columns' types, in a format that has types."""
        self.is_empty = False
        """Whether the file is known to have no rows."""
        self.form: Any = None
        """A key that is equal for files that `joined` can read together, and None for one that it cannot take."""
        self.cells = 0
        """About how many a file with a form holds. A long text counts as one for each BYTES_OF_A_CELL."""
        self.find_columns(expected)

    @abstractmethod
    def find_columns(self, expected: Expected) -> None:
        """Set `names`, and whichever of the attributes after it apply."""

    @abstractmethod
    def blocks(self, wanted: list[int], within: FileRange | None, warnings: CellWarnings) -> Iterator[Block]:
        """The columns at the wanted positions, of the file or of a range of it. With a layout, all columns."""

    def joined(self, readers: Sequence[Self], wanted: list[int]) -> Block | None:
        """Small files of this one's form as one block, or None if they have to be read one by one."""
        return None
