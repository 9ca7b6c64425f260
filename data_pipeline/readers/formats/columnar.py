"""Read the sources that have Arrow's types in batches: Parquet and Arrow files, lake tables, and tables in memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from data_pipeline.errors import UnreadableColumn, damage, unreadable
from data_pipeline.readers.formats.arrow_cells import Leaf, as_cells, leaves
from data_pipeline.readers.formats.file_reader import BYTES_OF_A_CELL, FileReader
from data_pipeline.readers.formats.lake_tables import opened_delta, opened_iceberg
from data_pipeline.readers.layout import Expected
from data_pipeline.readers.record_batch import Block, CellWarnings, RecordBatch, dictionary_encode, repeats
from data_pipeline.readers.source_file import FileRange, SourceFile
from data_pipeline.storage.locations import open_bytes

BATCH_CELLS = 1 << 23
VALUES_OF_A_LIST = 64
"""What a list counts as in a batch's cells, where the source does not say."""
IN_MEMORY = SourceFile(Path("X"), "arrow", 0, 0.0, {})
SMALL_BYTES = 1 << 20
"""A smaller file is not worth sharing among threads."""


@dataclass(frozen=True)
class RowGroups:
    """An open source whose rows lie in groups that can be read apart. A stream is one group."""

    schema: pa.Schema
    read: Callable[[range, int, list[str]], Iterator[pa.RecordBatch]]
    """Takes the groups, the rows that a batch should have at most, and the columns that it needs at least."""
    count: int = 1
    rows_in: Callable[[int], int] | None = None
    """The rows in a group, where they can be counted without reading them."""
    values_in_row: int = 0
    """The values in an average row, with each of a list's, if that is known."""
    bytes_read: Callable[[], int] = int


@contextmanager
def row_groups(file: SourceFile) -> Iterator[RowGroups]:
    if file.kind == "delta":
        assert file.table is not None
        with opened_delta(file.path, file.table.version) as table:
            from deltalake import QueryBuilder

            # The library applies deletion vectors and renamed columns. Several partitions would reorder the rows.
            query = QueryBuilder({"datafusion.execution.target_partitions": "1"}).register("source", table)
            reader = pa.RecordBatchReader.from_stream(query.execute("select * from source"))
            yield RowGroups(reader.schema, lambda *_: iter(reader))
    elif file.kind == "iceberg":
        with opened_iceberg(file.path) as (scan, tasks):
            yield _of_iceberg(scan, tasks)
    else:
        try:
            with open_bytes(file.path) as raw:
                yield _of_parquet(file, raw) if file.kind == "parquet" else _of_arrow(file, raw)
        except (pa.ArrowException, OSError) as error:
            raise damage(file.path, error) from None


def _of_parquet(file: SourceFile, raw: pa.NativeFile) -> RowGroups:
    # In nanoseconds, Spark's dates after the year 2262 would wrap around.
    parquet = pq.ParquetFile(raw, buffer_size=1 << 16, pre_buffer=False, coerce_int96_timestamp_unit="us")
    values_in_row = 0
    if parquet.num_row_groups:
        first = parquet.metadata.row_group(0)
        values_in_row = sum(first.column(i).num_values for i in range(first.num_columns)) // max(1, first.num_rows)
    return RowGroups(
        schema=parquet.schema_arrow,
        read=lambda groups, rows, columns: parquet.iter_batches(rows, groups, columns, file.size >= SMALL_BYTES),
        count=parquet.num_row_groups,
        rows_in=lambda group: parquet.metadata.row_group(group).num_rows,
        values_in_row=values_in_row,
        bytes_read=raw.tell,
    )


def _of_arrow(file: SourceFile, raw: pa.NativeFile) -> RowGroups:
    """Unless the file is a stream, its own batches count as its row groups."""
    if file.kind == "arrow stream":
        stream = pa.ipc.open_stream(raw)
        return RowGroups(stream.schema, lambda *_: iter(stream), bytes_read=raw.tell)
    reader = pa.ipc.open_file(raw)
    return RowGroups(
        schema=reader.schema,
        read=lambda groups, *_: map(reader.get_batch, groups),
        count=reader.num_record_batches,
        rows_in=lambda group: reader.get_batch(group).num_rows,
        bytes_read=raw.tell,
    )


def _of_iceberg(scan: Any, tasks: list[Any]) -> RowGroups:
    from pyiceberg.io.pyarrow import ArrowScan, schema_to_pyarrow

    schema = schema_to_pyarrow(scan.projection())
    reader = ArrowScan(scan.table_metadata, scan.io, scan.projection(), scan.row_filter)

    def read(groups: range, rows: int, columns: list[str]) -> Iterator[pa.RecordBatch]:
        for group in groups:  # one at a time, since the library holds all the files that it is given
            for batch in reader.to_record_batches([tasks[group]]):
                yield batch.cast(schema)

    return RowGroups(schema, read, len(tasks), rows_in=lambda group: tasks[group].file.record_count)


class ColumnarReader(FileReader):
    """The row index that pandas stores counts as a column without a name."""

    def find_columns(self, expected: Expected) -> list[str]:
        with row_groups(self.source) as groups:
            schema = groups.schema.remove_metadata().serialize().to_pybytes()
            names, self.holders, self.unreadable, self.types = _columns_of(schema)
            self.is_empty = groups.rows_in is not None and not any(map(groups.rows_in, range(groups.count)))
            if self.source.kind == "parquet" and groups.rows_in and self.source.size < SMALL_BYTES:
                rows = sum(map(groups.rows_in, range(groups.count)))
                self.form = (hash(schema),)
                self.cells = max(rows * max(groups.values_in_row, len(names)), self.source.size // BYTES_OF_A_CELL)
        return names

    def blocks(self, wanted: list[int], within: FileRange | None, warnings: CellWarnings) -> Iterator[Block]:
        with row_groups(self.source) as groups:
            batch_rows = _batch_rows(leaves(groups.schema), groups.values_in_row)
            first_line = within.first_line if within else 1
            chosen = range(within.start, within.stop) if within else range(groups.count)
            for table in _regroup(groups.read(chosen, batch_rows, self._needed(wanted)), batch_rows):
                yield self._block(table, wanted, first_line)._replace(bytes_read=0 if within else groups.bytes_read())
                first_line += table.num_rows

    def joined(self, files: Sequence[Self], wanted: list[int]) -> Block | None:
        tables = []
        for file in files:
            with row_groups(file.source) as groups:
                batches = groups.read(range(groups.count), BATCH_CELLS, self._needed(wanted))
                tables.append(pa.Table.from_batches(batches))
        try:
            block = self._block(pa.concat_tables(tables).combine_chunks(), wanted, 1)
        except (UnreadableColumn, pa.ArrowException):  # read alone, a file at fault is named
            return None
        return block.of_files([1] * len(tables), [table.num_rows for table in tables])

    def _needed(self, wanted: list[int]) -> list[str]:
        """The file's columns that hold the wanted leaves. Without any, one is read to count the rows."""
        return list(dict.fromkeys(self.holders[i] for i in wanted)) or self.holders[:1]

    def _block(self, table: pa.Table, wanted: list[int], first_line: int) -> Block:
        by_name = {leaf.name: leaf for leaf in leaves(table.schema)}
        return _as_block(self.path, {str(i): by_name[self.own_names[i]] for i in wanted}, table, first_line)


@lru_cache(maxsize=16)
def _columns_of(serialized_schema: bytes) -> tuple[list[str], list[str], dict[str, str], dict[str, pa.DataType]]:
    """The leaves' names, the columns that hold them, and `unreadable` and `types`. A folder's files share these."""
    schema = pa.ipc.read_schema(pa.py_buffer(serialized_schema))
    columns = leaves(schema)
    names = ["" if leaf.name.startswith("__index_level_") else leaf.name for leaf in columns]
    holders = [schema.field(leaf.path[0]).name for leaf in columns]
    unreadable_types = {leaf.name: str(leaf.type) for leaf in columns if not leaf.is_readable}
    return names, holders, unreadable_types, {leaf.name: leaf.type for leaf in columns}


def batches_in_memory(arrays: Sequence[pa.Array | pa.ChunkedArray], names: Sequence[str]) -> Iterator[RecordBatch]:
    """Arrow columns as the record batches that a file of them would give."""
    table = pa.table(list(arrays), names=list(names))
    columns = {field.name: Leaf(field.name, (i,), field.type) for i, field in enumerate(table.schema)}
    batch_rows = _batch_rows(columns.values())
    for start in range(0, table.num_rows, batch_rows):
        block = _as_block(IN_MEMORY.path, columns, table.slice(start, batch_rows), start + 1)
        yield RecordBatch([IN_MEMORY], block.columns, block.lines, block.lines - 1, block.indices)


def _batch_rows(columns: Iterable[Leaf], values_in_row: int = 0) -> int:
    sizes = (getattr(leaf.type, "list_size", VALUES_OF_A_LIST if leaf.type.num_fields else 1) for leaf in columns)
    return max(1, BATCH_CELLS // max(1, values_in_row or sum(sizes)))


def _as_block(path: Path, columns: dict[str, Leaf], table: pa.Table, first_line: int) -> Block:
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
            raise unreadable(path, column.name, str(error)) from None
        except pl.exceptions.PolarsError as error:
            raise unreadable(path, column.name, f"{column.type} ({str(error).splitlines()[0]})") from None
    return Block(cells, indices, np.arange(first_line, first_line + table.num_rows))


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
