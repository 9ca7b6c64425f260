"""Read the sources that have Arrow's types in batches: Parquet and Arrow files, lake tables, and tables in memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl
import pyarrow as pa

from data_pipeline.errors import UnreadableColumn, unreadable
from data_pipeline.readers.formats.arrow_cells import Leaf, as_cells, leaves
from data_pipeline.readers.formats.file_reader import (
    BYTES_OF_A_CELL,
    SMALL_BYTES,
    FileReader,
    RowGroups,
    open_arrow,
    open_arrow_stream,
    open_parquet,
)
from data_pipeline.readers.formats.lake_tables import open_delta, open_iceberg
from data_pipeline.readers.layout import Expected
from data_pipeline.readers.record_batch import Block, CellWarnings, RecordBatch, dictionary_encode, repeats
from data_pipeline.readers.source_file import FileRange, SourceFile

Cells = tuple[dict[str, pl.Series], dict[str, np.ndarray]]
"""The `columns` and the `indices` of a record batch."""
BATCH_CELLS = 1 << 23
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
            schema = groups.schema.remove_metadata().serialize().to_pybytes()
            self.names, self.unreadable, self.types = _columns_of(schema)
            self.is_empty = groups.rows_in is not None and not any(map(groups.rows_in, range(groups.count)))
            if self.source.kind == "parquet" and groups.rows_in and self.source.size < SMALL_BYTES:
                rows = sum(map(groups.rows_in, range(groups.count)))
                self.form = (hash(schema),)
                self.cells = max(rows * max(groups.values_in_row, len(self.names)), self.source.size // BYTES_OF_A_CELL)

    def blocks(self, wanted: list[int], within: FileRange | None, warnings: CellWarnings) -> Iterator[Block]:
        with OPENERS[self.source.kind](self.source) as groups:
            columns = leaves(groups.schema)
            batch_rows = _batch_rows(columns, groups.values_in_row)
            first_line = within.first_line if within else 1
            chosen = range(within.start, within.stop) if within else range(groups.count)
            needed = _needed(groups.schema, [columns[i] for i in wanted])
            for table in _regroup(groups.read(chosen, batch_rows, needed), batch_rows):
                cells, indices = self._wanted_cells(groups.schema, table, wanted)
                lines = np.arange(first_line, first_line + table.num_rows)
                yield Block(cells, indices, lines, bytes_read=0 if within else groups.bytes_read())
                first_line += table.num_rows

    def joined(self, readers: Sequence[Self], wanted: list[int]) -> Block | None:
        with OPENERS[self.source.kind](self.source) as groups:
            schema = groups.schema
        columns = leaves(schema)
        needed = _needed(schema, [columns[i] for i in wanted])
        tables = []
        for reader in readers:
            with OPENERS[reader.source.kind](reader.source) as groups:
                tables.append(pa.Table.from_batches(groups.read(range(groups.count), BATCH_CELLS, needed)))
        try:
            cells, indices = self._wanted_cells(schema, pa.concat_tables(tables).combine_chunks(), wanted)
        except (UnreadableColumn, pa.ArrowException):  # read alone, a file at fault is named
            return None
        return Block.of_files(cells, [1] * len(tables), [table.num_rows for table in tables])._replace(indices=indices)

    def _wanted_cells(self, schema: pa.Schema, table: pa.Table, wanted: list[int]) -> Cells:
        """The cells of the wanted columns, from a table with all columns of the schema or the `_needed` ones."""
        columns = leaves(schema)
        found = {}
        for i in wanted:
            position, *fields = columns[i].path
            if table.num_columns < len(schema):
                position = table.schema.get_field_index(schema.field(position).name)
            found[str(i)] = columns[i]._replace(path=(position, *fields))
        return _cells(self.source, found, table)


@lru_cache(maxsize=16)
def _columns_of(serialized_schema: bytes) -> tuple[list[str], dict[str, str], dict[str, pa.DataType]]:
    """A reader's `names`, `unreadable` and `types`. The many files of a folder mostly share them."""
    columns = leaves(pa.ipc.read_schema(pa.py_buffer(serialized_schema)))
    names = ["" if leaf.name.startswith("__index_level_") else leaf.name for leaf in columns]
    unreadable_types = {leaf.name: str(leaf.type) for leaf in columns if not leaf.is_readable}
    return names, unreadable_types, {leaf.name: leaf.type for leaf in columns}


def _needed(schema: pa.Schema, wanted: list[Leaf]) -> list[str] | None:
    """The names of the columns that hold the leaves, in order. None if names do not tell the columns apart."""
    names = schema.names
    if len(set(names)) < len(names):
        return None
    return [names[position] for position in sorted({leaf.path[0] for leaf in wanted})] or names[:1]


def count_row_groups(file: SourceFile) -> int:
    with OPENERS[file.kind](file) as groups:
        return groups.count


def count_rows(file: SourceFile, start: int, stop: int) -> int:
    """Count the rows in the row groups from `start` up to `stop`."""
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
        cells, indices = _cells(IN_MEMORY, {leaf.name: leaf for leaf in columns}, some)
        yield RecordBatch([IN_MEMORY], cells, rows + 1, rows, indices)


def _batch_rows(columns: list[Leaf], values_in_row: int = 0) -> int:
    sizes = (getattr(leaf.type, "list_size", VALUES_OF_A_LIST if leaf.type.num_fields else 1) for leaf in columns)
    return max(1, BATCH_CELLS // max(1, values_in_row or sum(sizes)))


def _cells(file: SourceFile, columns: dict[str, Leaf], table: pa.Table) -> Cells:
    """A column whose values repeat is dictionary-encoded first, so that each becomes text only once."""
    cells = {}
    indices = {}
    for key, column in columns.items():
        try:
            if not column.is_readable:
                raise UnreadableColumn(str(column.type))
            values = column.of(table)
            if column.is_plain and repeats(values):
                entries, indices[key] = dictionary_encode(values.combine_chunks())
                values = pa.chunked_array([entries])
            cells[key] = as_cells(values).rechunk()
        except UnreadableColumn as error:
            raise unreadable(file.path, column.name, str(error)) from None
        except pl.exceptions.PolarsError as error:
            raise unreadable(file.path, column.name, f"{column.type} ({str(error).splitlines()[0]})") from None
    return cells, indices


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
