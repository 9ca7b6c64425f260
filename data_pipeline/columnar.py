"""Read Parquet and Arrow files in batches, as the strings and floats that a text file would give."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from data_pipeline.errors import InputError
from data_pipeline.sources import SourceFile

BATCH_CELLS = 1 << 21


@contextmanager
def _open(file: SourceFile) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch], pa.NativeFile]]:
    try:
        with pa.OSFile(str(file.path)) as raw:
            if file.kind == "parquet":
                parquet = pq.ParquetFile(raw, buffer_size=1 << 16, pre_buffer=False)
                schema = parquet.schema_arrow
                yield schema, parquet.iter_batches(max(1, BATCH_CELLS // max(1, len(schema)))), raw
            elif file.kind == "arrow":
                reader = pa.ipc.open_file(raw)
                yield reader.schema, map(reader.get_batch, range(reader.num_record_batches)), raw
            else:
                stream = pa.ipc.open_stream(raw)
                yield stream.schema, iter(stream), raw
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{file.path} is cut off or damaged: {error}") from None


def column_names(file: SourceFile) -> list[str]:
    """The names of the columns. The row index that pandas stores counts as unnamed."""
    with _open(file) as (schema, _, _):
        return ["" if name.startswith("__index_level_") else name.strip() for name in schema.names]


def read_columnar(file: SourceFile, wanted: list[int]) -> Iterator[tuple[pl.DataFrame, np.ndarray, int]]:
    """Frames of the wanted columns, named by position; the number of each row; and the bytes read so far."""
    with _open(file) as (schema, batches, raw):
        first = 1
        for table in _regroup(batches, max(1, BATCH_CELLS // len(schema))):
            frame = pl.DataFrame([_plain(file, schema.names[i], table.column(i)).alias(str(i)) for i in wanted])
            yield frame, np.arange(first, first + table.num_rows), raw.tell()
            first += table.num_rows


def _regroup(batches: Iterator[pa.RecordBatch], rows: int) -> Iterator[pa.Table]:
    held, count = [], 0
    for batch in batches:
        for start in range(0, batch.num_rows, rows):
            held.append(batch.slice(start, rows))
            count += held[-1].num_rows
            if count >= rows:
                yield pa.Table.from_batches(held)
                held, count = [], 0
    if held:
        yield pa.Table.from_batches(held)


def _plain(file: SourceFile, name: str, column: pa.ChunkedArray) -> pl.Series:
    series = pl.Series(column)
    if series.dtype.is_float():
        return series.cast(pl.Float64).fill_nan(None)
    if series.dtype == pl.Duration:
        return series.dt.total_microseconds() / 1e6
    try:
        text = series.cast(pl.String)
    except pl.exceptions.PolarsError:
        text = None
    if text is None or series.dtype.is_nested():
        raise InputError(f"{file.path}: column {name!r} holds {series.dtype}, not numbers or text. Use --ignore.")
    return text if series.dtype.is_numeric() else text.str.strip_chars().str.normalize("NFC").replace("", None)
