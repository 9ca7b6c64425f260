"""Read Parquet and Arrow files in batches, as the strings and floats that a text file would give."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from data_pipeline.core.errors import UnreadableColumn, damage
from data_pipeline.readers.record_batch import Block, RecordBatch
from data_pipeline.readers.sources import FileRange, SourceFile
from data_pipeline.storage.locations import open_bytes

BATCH_CELLS = 1 << 21
IN_MEMORY = SourceFile(Path("X"), "arrow", 0, 0.0, {})


@contextmanager
def _open(file: SourceFile) -> Iterator[tuple[pa.Schema, Any, pa.NativeFile]]:
    """The schema, PyArrow's reader for the kind of file, and the file."""
    try:
        with open_bytes(file.path) as raw:
            if file.kind == "parquet":
                # In nanoseconds, Spark's dates after the year 2262 would wrap around.
                parquet = pq.ParquetFile(raw, buffer_size=1 << 16, pre_buffer=False, coerce_int96_timestamp_unit="us")
                yield parquet.schema_arrow, parquet, raw
            else:
                reader = pa.ipc.open_file(raw) if file.kind == "arrow" else pa.ipc.open_stream(raw)
                yield reader.schema, reader, raw
    except (pa.ArrowException, OSError) as error:
        raise damage(file.path, error) from None


def column_names(file: SourceFile) -> list[str]:
    """The names of the columns. The row index that pandas stores counts as unnamed."""
    with _open(file) as (schema, _, _):
        return ["" if name.startswith("__index_level_") else name.strip() for name in schema.names]


def count_row_groups(file: SourceFile) -> int:
    """An Arrow file's own batches count as its row groups."""
    with _open(file) as (_, reader, _):
        return reader.num_row_groups if file.kind == "parquet" else reader.num_record_batches


def count_rows(file: SourceFile, start: int, stop: int) -> int:
    """In the row groups from `start` up to `stop`."""
    with _open(file) as (_, reader, _):
        group = reader.metadata.row_group if file.kind == "parquet" else reader.get_batch
        return sum(group(i).num_rows for i in range(start, stop))


def read_columnar(file: SourceFile, wanted: list[int], within: FileRange | None) -> Iterator[Block]:
    """The columns at the wanted positions, of the file or of a range of it."""
    with _open(file) as (schema, reader, raw):
        batch_rows = max(1, BATCH_CELLS // len(schema))
        first_line = within.first_line if within else 1
        groups = range(within.start, within.stop) if within else None
        if file.kind == "parquet":
            batches = reader.iter_batches(batch_rows, groups)
        elif file.kind == "arrow":
            batches = map(reader.get_batch, groups or range(reader.num_record_batches))
        else:
            batches = iter(reader)
        for table in _regroup(batches, batch_rows):
            frame = pl.DataFrame([plain_column(file, schema.names[i], table.column(i)).alias(str(i)) for i in wanted])
            lines = np.arange(first_line, first_line + table.num_rows)
            yield Block(frame.to_dict(), {}, lines, bytes_read=0 if within else raw.tell())
            first_line += table.num_rows


def batches_in_memory(columns: Sequence[pa.Array | pa.ChunkedArray], names: Sequence[str]) -> Iterator[RecordBatch]:
    """Arrow columns as the record batches that a file of them would give."""
    batch_rows = max(1, BATCH_CELLS // len(columns))
    total_rows = len(columns[0])
    for start in range(0, total_rows, batch_rows):
        rows = np.arange(start, min(total_rows, start + batch_rows))
        cells = {
            name: plain_column(IN_MEMORY, name, column.slice(start, batch_rows))
            for name, column in zip(names, columns, strict=True)
        }
        yield RecordBatch(IN_MEMORY, cells, lines=rows + 1, rows=rows)


def _regroup(batches: Iterator[pa.RecordBatch], rows: int) -> Iterator[pa.Table]:
    """Tables of about so many rows, whatever the size of the file's own batches."""
    held = []
    held_rows = 0
    for batch in batches:
        for start in range(0, batch.num_rows, rows):
            held.append(batch.slice(start, rows))
            held_rows += held[-1].num_rows
            if held_rows >= rows:
                yield pa.Table.from_batches(held)
                held = []
                held_rows = 0
    if held:
        yield pa.Table.from_batches(held)


def plain_column(file: SourceFile, name: str, column: pa.ChunkedArray) -> pl.Series:
    """Floats stay floats, and durations become seconds. Every other type becomes text."""
    series = pl.Series(column)
    if series.dtype.is_float():
        floats = series if series.dtype == pl.Float32 else series.cast(pl.Float64)
        return floats.fill_nan(None)
    if isinstance(series.dtype, pl.Decimal) and series.dtype.scale == 3:
        # As text, 1.234 could be taken for a number with a separator of thousands.
        return series.cast(pl.String).str.replace(r"^-?[1-9][0-9]{0,2}\.[0-9]{3}$", "${0}0")
    if series.dtype == pl.Duration:
        return series.dt.total_microseconds() / 1e6
    try:
        text = series.cast(pl.String)
    except pl.exceptions.PolarsError:
        text = None
    if text is None or series.dtype.is_nested():
        raise UnreadableColumn(f"{file.path}: column {name!r} holds {series.dtype}. Convert it to numbers or text.")
    return text if series.dtype.is_numeric() else text.str.strip_chars().str.normalize("NFC").replace("", None)
