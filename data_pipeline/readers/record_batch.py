"""A record batch, which is some consecutive rows as the readers give them, and the warnings about its cells."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from data_pipeline.progress import warn
from data_pipeline.readers.source_file import OF_LINES, SourceFile

SAMPLED_ROWS = 2048
MAX_DISTINCT = 0.9 * SAMPLED_ROWS
LONGEST_SHOWN = 80
"""Characters of a cell in a message."""


def repeats(values: pa.Array | pa.ChunkedArray) -> bool:
    """Whether dictionary encoding would gain anything, to judge by a column's first values."""
    return len(values) > MAX_DISTINCT > len(values[:SAMPLED_ROWS].unique())


def dictionary_encode(values: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The distinct values in the order in which they first come, then any null, and each row's index into those."""
    encoded = values.dictionary_encode()  # asked to encode a null among string views, PyArrow gives ""
    entries = encoded.dictionary
    indices = pl.Series(encoded.indices).fill_null(len(entries)).to_numpy()
    if values.null_count:
        entries = pa.concat_arrays([entries, pa.nulls(1, entries.type)])
    return entries, indices.astype(np.min_scalar_type(len(entries)))


def narrow_arrow(column: pl.Series) -> pa.Array:
    """A column for a spill. As views, some strings would carry the buffers of all."""
    array = column.to_arrow(compat_level=pl.CompatLevel.oldest())
    return array.cast(pa.string()) if column.dtype == pl.String and array.nbytes < 1 << 31 else array


class Block(NamedTuple):
    """What a parser gives, before columns are matched by name. They are called '0', '1' and so on."""

    columns: dict[str, pl.Series]
    indices: dict[str, np.ndarray]
    lines: np.ndarray
    """The columns, indices and lines are as in `RecordBatch`."""
    bytes_read: int = 0
    """About how far the reader has come in the file."""
    file_of_row: np.ndarray | None = None
    """Each row's file, in a block of several files."""

    def of_files(self, first_lines: Sequence[int], rows: Sequence[int]) -> "Block":
        """The block with the lines of whole files, one after the other, in which no row spans lines."""
        file_of_row = np.arange(len(rows)).repeat(rows)
        shifts = np.array(first_lines) - (np.cumsum(rows) - rows)
        return self._replace(lines=np.arange(len(file_of_row)) + shifts[file_of_row], file_of_row=file_of_row)


@dataclass(frozen=True)
class RecordBatch:
    """Consecutive rows. Each column is String, Float32 or Float64, and an empty cell is null. A list is JSON.

    A column is a series of *entries*. A plain column has one entry for each row. A dictionary-encoded column has one
    for each distinct value, so that each value is parsed and looked up only once.
    """

    files: Sequence[SourceFile]
    """One, unless small files have been joined."""
    columns: dict[str, pl.Series]
    """Each column's entries."""
    lines: np.ndarray
    """Each row's line in a text file, or its number in another kind."""
    rows: np.ndarray
    """Each row's number in the whole table, from 0."""
    indices: dict[str, np.ndarray] = field(default_factory=dict)
    """The entry that each row holds, for the dictionary-encoded columns. Some row holds every entry."""
    file_of_row: np.ndarray | None = None
    """Each row's index into `files`, if there are several."""

    def __len__(self) -> int:
        return len(self.rows)

    def by_row(self, name: str, values: np.ndarray) -> np.ndarray:
        """Turn one value for each of the column's entries into one for each row."""
        return values.take(self.indices[name]) if name in self.indices else values

    def counts(self, name: str, among: np.ndarray | None = None) -> np.ndarray:
        """How many rows hold each entry. among: a mask of the rows that count."""
        weights = 1 if among is None else among.astype(np.int64)
        counts = np.zeros(len(self.columns[name]), np.int64)
        if name not in self.indices:
            return counts + weights
        np.add.at(counts, self.indices[name], weights)
        return counts

    def dictionary_decoded(self) -> "RecordBatch":
        """The batch with an entry for each row in every column."""
        decoded = {name: self.columns[name].gather(indices) for name, indices in self.indices.items()}
        return replace(self, columns=self.columns | decoded, indices={})

    def dictionary_encoded(self) -> "RecordBatch":
        """The batch with dictionary encoding for each column whose values repeat."""
        columns = dict(self.columns)
        indices = dict(self.indices)
        for name, column in self.columns.items():
            if name not in indices and repeats(values := column.to_arrow(compat_level=pl.CompatLevel.newest())):
                entries, indices[name] = dictionary_encode(values)
                columns[name] = pl.Series(entries)
        return replace(self, columns=columns, indices=indices)

    def filter(self, keep: np.ndarray) -> "RecordBatch":
        """The rows at which `keep` is true."""
        rows = np.flatnonzero(keep)
        positions = pl.Series(rows.astype(np.uint32))
        columns = {}
        indices = {}
        for name, column in self.columns.items():
            if name not in self.indices:
                columns[name] = column.gather(positions)
                continue
            kept = self.indices[name].take(rows)
            is_used = np.bincount(kept, minlength=len(column)) > 0
            renumbered = (is_used.cumsum() - 1).astype(kept.dtype)
            columns[name] = column if is_used.all() else column.filter(pl.Series(is_used))
            indices[name] = renumbered.take(kept)
        file_of_row = None if self.file_of_row is None else self.file_of_row[rows]
        return RecordBatch(self.files, columns, self.lines[rows], self.rows[rows], indices, file_of_row)

    def blank(self) -> np.ndarray:
        """Whether each row has nothing in it."""
        empty = [self.by_row(name, column.is_null().to_numpy()) for name, column in self.columns.items()]
        return np.logical_and.reduce(empty)

    def file_indices(self) -> np.ndarray:
        """Each row's index into `files`."""
        return np.zeros(len(self), np.int64) if self.file_of_row is None else self.file_of_row

    def location(self, row: int) -> str:
        """The file and the line of a row, for a message."""
        file = self.files[self.file_indices()[row]]
        unit = "line" if file.kind in OF_LINES else "row"
        return f"{file.path}, {unit} {self.lines[row]}"

    def first_row(self, name: str, where: pl.Series) -> int:
        """The first row whose entry of the column has true in `where`."""
        return int(self.by_row(name, where.fill_null(False).to_numpy()).argmax())

    def describe_cell(self, name: str, where: pl.Series) -> str:
        """The start of a message about the first cell of a column at which `where` is true."""
        row = self.first_row(name, where)
        entry = int(self.indices[name][row]) if name in self.indices else row
        value = self.columns[name][entry]
        if isinstance(value, str) and len(value) > LONGEST_SHOWN:
            value = f"{value[:LONGEST_SHOWN]}..."
        return f"{self.location(row)}: column {name!r} holds {'nothing' if value is None else repr(value)}"

    def text(self, name: str) -> pl.Series:
        """A column's entries as text. Whole floats lose their '.0', which only a gap among integers gave them."""
        column = self.columns[name]
        if column.dtype == pl.String:
            return column
        return column.cast(pl.Float64).cast(pl.String).str.strip_suffix(".0")

    def row_text(self, name: str) -> pl.Series:
        """The column's `text`, with a value for each row."""
        text = self.text(name)
        return text.gather(self.indices[name]) if name in self.indices else text


class CellWarning(NamedTuple):
    """One kind of doubtful cell in one column."""

    column: str | None
    kind: str
    message: str
    """The message about the first such cell."""
    rows: int
    """How many rows hold such a cell, or 0 where they are not counted."""
    least_share: float = 0.0
    """A smaller share of the rows is not worth a warning."""


class CellWarnings:
    """The first cell of each kind in each column, and the number of rows that hold such a cell."""

    def __init__(self) -> None:
        self.found: dict[tuple[str | None, str], CellWarning] = {}
        self.reported: set[tuple[str | None, str]] = set()
        self.encoded_rows = 0

    def add(self, batch: RecordBatch, column: str, where: np.ndarray, remark: str, least_share: float = 0.0) -> None:
        """Count the column's entries for which `where` is true. The remark follows the cell in the message."""
        if where.any():
            message = f"{batch.describe_cell(column, pl.Series(where))}, {remark}"
            rows = int(batch.counts(column)[where].sum())
            self.note(CellWarning(column, remark, message, rows, least_share))

    def note(self, warning: CellWarning) -> None:
        key = warning.column, warning.kind
        first = self.found.get(key)
        self.found[key] = first._replace(rows=first.rows + warning.rows) if first else warning

    def findings(self) -> tuple[int, list[CellWarning]]:
        """The state as plain JSON values."""
        return self.encoded_rows, list(self.found.values())

    def merge(self, findings: tuple[int, Iterable[Sequence]]) -> None:
        """Take in the `findings` of the rows that come next."""
        encoded_rows, warnings = findings
        self.encoded_rows += encoded_rows
        for fields in warnings:
            self.note(CellWarning(*fields))

    def report(self) -> None:
        """Warn of those that are not yet reported."""
        for key, warning in self.found.items():
            if key not in self.reported and warning.rows >= warning.least_share * self.encoded_rows:
                count = f" That is so in {warning.rows:,} row(s)." if warning.rows else ""
                warn(warning.message + count, warning.column)
        self.reported.update(self.found)
