"""Stream Arrow tables into a new CSV, TSV, Parquet or Arrow file."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import pyarrow as pa
import pyarrow.csv as pcsv
import pyarrow.parquet as pq

from data_pipeline.core.errors import InputError
from data_pipeline.readers.sources import COMPRESSIONS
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
    suffix, rows, writer = text_suffix(path), 0, None
    with (replacing if replace else new_file)(path) as partial, ExitStack() as stack:
        file = stack.enter_context(partial.open("wb"))
        sink = stack.enter_context(pa.output_stream(file, compression=COMPRESSIONS.get(path.suffix.lower())))
        for table in tables:
            table = _as_text(table) if suffix and quote else table
            if writer is None:
                if suffix:
                    style = "needed" if quote else "none"
                    plain = all(name.isidentifier() for name in table.column_names)
                    options = pcsv.WriteOptions(
                        include_header=header,
                        delimiter=SEPARATORS[suffix],
                        quoting_style=style,
                        quoting_header="none" if plain else style,
                    )
                    writer = pcsv.CSVWriter(sink, table.schema, write_options=options)
                else:
                    writer = (pq.ParquetWriter if path.suffix.lower() == ".parquet" else pa.ipc.new_file)(
                        sink, table.schema
                    )
                stack.enter_context(writer)
            writer.write_table(table)
            rows += table.num_rows
    return rows


def _as_text(table: pa.Table) -> pa.Table:
    names = guarded(pa.array(table.column_names)).to_pylist()
    return pa.table([guarded(column) for column in table.columns], names=names)
