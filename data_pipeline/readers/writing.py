"""Stream Arrow tables into a new CSV, TSV, Parquet or Arrow file."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv as pcsv
import pyarrow.parquet as pq

from data_pipeline.errors import InputError
from data_pipeline.readers.source_file import COMPRESSIONS
from data_pipeline.storage.atomic import new_file, replacing
from data_pipeline.storage.formulas import guarded

SEPARATORS = {".csv": ",", ".tsv": "\t", ".txt": "\t"}


def text_suffix(path: Path) -> str | None:
    """'.csv', '.tsv' or '.txt', compressed or not; None for Parquet and Arrow."""
    suffix = path.suffix.lower()
    inner = path.with_suffix("").suffix.lower() if suffix in COMPRESSIONS else suffix
    if inner not in SEPARATORS and suffix not in (".parquet", ".arrow"):
        raise InputError(
            f"{path}: end the name in .csv, .tsv or .txt (with .gz or .zst if wanted), .parquet or .arrow."
        )
    return inner if inner in SEPARATORS else None


def write_tables(
    path: Path, tables: Iterable[pa.Table], *, header: bool = True, quote: bool = True, replace: bool = False
) -> int:
    """Write at least one table, whole or not at all, and return the rows. `quote=False` suits plain text."""
    suffix = text_suffix(path)
    staged = replacing(path) if replace else new_file(path)
    rows = 0
    writer = None
    with staged as partial, ExitStack() as stack:
        file = stack.enter_context(partial.open("wb"))
        sink = stack.enter_context(pa.output_stream(file, compression=COMPRESSIONS.get(path.suffix.lower())))
        for table in tables:
            if suffix and quote:
                names = guarded(pa.array(table.column_names)).to_pylist()
                table = pa.table(list(map(guarded, table.columns)), names)
            if writer is None:
                writer = stack.enter_context(_open_writer(path, sink, table.schema, header, quote))
            writer.write_table(table)
            rows += table.num_rows
    return rows


def _open_writer(path: Path, sink: pa.NativeFile, schema: pa.Schema, header: bool, quote: bool) -> Any:
    suffix = text_suffix(path)
    if suffix is None:
        is_parquet = path.suffix.lower() == ".parquet"
        return pq.ParquetWriter(sink, schema) if is_parquet else pa.ipc.new_file(sink, schema)
    style = "needed" if quote else "none"
    has_plain_names = all(name.isidentifier() for name in schema.names)
    options = pcsv.WriteOptions(
        include_header=header,
        delimiter=SEPARATORS[suffix],
        quoting_style=style,
        quoting_header="none" if has_plain_names else style,
    )
    return pcsv.CSVWriter(sink, schema, write_options=options)
