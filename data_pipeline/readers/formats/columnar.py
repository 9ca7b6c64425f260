"""Read the sources that have Arrow's types in batches: Parquet and Arrow files, lake tables, and tables in memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa

from data_pipeline.core.errors import UnreadableColumn, unreadable
from data_pipeline.readers.cell_warnings import CellWarnings
from data_pipeline.readers.formats.cells import Leaf, as_cells, leaves
from data_pipeline.readers.formats.delta import open_delta
from data_pipeline.readers.formats.iceberg import open_iceberg
from data_pipeline.readers.formats.interface import FileReader
from data_pipeline.readers.formats.row_groups import RowGroups, open_arrow, open_arrow_stream, open_parquet
from data_pipeline.readers.layout import Expected
from data_pipeline.readers.record_batch import Block, RecordBatch
from data_pipeline.readers.source_file import FileRange, SourceFile

BATCH_CELLS = 1 << 21
VALUES_OF_A_LIST = 64
"""What a list counts as in a batch's cells, where the source does not say."""
IN_MEMORY = SourceFile(Path("X"), "arrow", 0, 0.0, {})
OPENERS: dict[str, Callable[[SourceFile], AbstractContextManager[RowGroups]]] = {
    "parquet": open_parquet,
    "arrow": open_arrow,
    "arrow stream": open_arrow_stream,
    "delta": open_delta,
    "iceberg": open_iceberg,
}


class ColumnarReader(FileReader):
    """The row index that pandas stores counts as a column without a name."""

    def find_columns(self, expected: Expected) -> None:
        with OPENERS[self.source.kind](self.source) as groups:
            columns = leaves(groups.schema)
            self.is_empty = groups.rows_in is not None and not any(map(groups.rows_in, range(groups.count)))
        self.names = ["" if leaf.name.startswith("__index_level_") else leaf.name for leaf in columns]
        self.unreadable = {leaf.name: str(leaf.type) for leaf in columns if not leaf.is_readable}
        self.zones = {leaf.name: leaf.type.tz for leaf in columns if getattr(leaf.type, "tz", None)}

    def blocks(self, wanted: list[int], within: FileRange | None, warnings: CellWarnings) -> Iterator[Block]:
        with OPENERS[self.source.kind](self.source) as groups:
            columns = leaves(groups.schema)
            batch_rows = _batch_rows(columns, groups.values_in_row)
            first_line = within.first_line if within else 1
            chosen = range(within.start, within.stop) if within else range(groups.count)
            for table in _regroup(groups.read(chosen, batch_rows), batch_rows):
                cells = {str(i): _cells(self.source, columns[i], table) for i in wanted}
                lines = np.arange(first_line, first_line + table.num_rows)
                yield Block(cells, {}, lines, bytes_read=0 if within else groups.bytes_read())
                first_line += table.num_rows


def count_row_groups(file: SourceFile) -> int:
    with OPENERS[file.kind](file) as groups:
        return groups.count


def count_rows(file: SourceFile, start: int, stop: int) -> int:
    """In the row groups from `start` up to `stop`."""
    with OPENERS[file.kind](file) as groups:
        assert groups.rows_in is not None
        return sum(map(groups.rows_in, range(start, stop)))


def batches_in_memory(arrays: Sequence[pa.Array | pa.ChunkedArray], names: Sequence[str]) -> Iterator[RecordBatch]:
    """Arrow columns as the record batches that a file of them would give."""
    table = pa.table(list(arrays), names=list(names))
    columns = [Leaf(field.name, (i,), field.type) for i, field in enumerate(table.schema)]
    batch_rows = _batch_rows(columns)
    for start in range(0, table.num_rows, batch_rows):
        some = table.slice(start, batch_rows)
        rows = np.arange(start, start + some.num_rows)
        cells = {leaf.name: _cells(IN_MEMORY, leaf, some) for leaf in columns}
        yield RecordBatch(IN_MEMORY, cells, lines=rows + 1, rows=rows)


def _batch_rows(columns: list[Leaf], values_in_row: int = 0) -> int:
    sizes = (getattr(leaf.type, "list_size", VALUES_OF_A_LIST if leaf.type.num_fields else 1) for leaf in columns)
    return max(1, BATCH_CELLS // max(1, values_in_row or sum(sizes)))


def _cells(file: SourceFile, column: Leaf, table: pa.Table) -> pl.Series:
    try:
        if not column.is_readable:
            raise UnreadableColumn(str(column.type))
        return as_cells(column.of(table)).rechunk()
    except UnreadableColumn as error:
        raise unreadable(file.path, column.name, str(error)) from None
    except pl.exceptions.PolarsError as error:
        raise unreadable(file.path, column.name, f"{column.type} ({str(error).splitlines()[0]})") from None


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
