"""A source of Arrow batches, and the two that are plain files: Parquet and Arrow."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from data_pipeline.errors import damage
from data_pipeline.readers.source_file import SourceFile
from data_pipeline.storage.locations import open_bytes

SMALL_BYTES = 1 << 20
"""A smaller file is not worth sharing among threads."""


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
    """On average, with each of a list's values, if that is known."""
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
