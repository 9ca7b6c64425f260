"""Some rows of one file, in which a column may hold each of its values once. Values are then read once, too."""

from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl
import pyarrow as pa

from data_pipeline.readers.sources import SourceFile

SAMPLED = 2048
"""A column whose first so many values nearly all differ gains nothing from holding them once."""


def distinct(values: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The values in the order in which they first come, then any null, and each row's place in those."""
    coded = values.dictionary_encode()  # asked to encode a null among string views, PyArrow gives ""
    entries, places = coded.dictionary, coded.indices.fill_null(len(coded.dictionary)).to_numpy()
    if values.null_count:
        entries = pa.concat_arrays([entries, pa.nulls(1, entries.type)])
    return entries, places.astype(np.min_scalar_type(len(entries)))


@dataclass(frozen=True)
class RecordBatch:
    """Each column is String, Float32 or Float64, and an empty cell is null."""

    file: SourceFile
    columns: dict[str, pl.Series]
    """Each one's entries: a value for each row, or those that `places` refers to."""
    lines: np.ndarray
    """Each row's line in a text file, or its number in another kind."""
    rows: np.ndarray
    """Each row's number in the whole table, from 0."""
    places: dict[str, np.ndarray] = field(default_factory=dict)
    """For some columns, the entry that each row holds. Some row holds every entry."""

    def __len__(self) -> int:
        return len(self.rows)

    def by_row(self, name: str, values: np.ndarray) -> np.ndarray:
        """values: one for each of the column's entries."""
        return values.take(self.places[name]) if name in self.places else values

    def counts(self, name: str, among: np.ndarray | None = None) -> np.ndarray:
        """The rows that hold each entry. among: a mask of the rows that count."""
        if name not in self.places:
            return np.ones(len(self), np.int64) if among is None else among.astype(np.int64)
        places, size = self.places[name], len(self.columns[name])
        everywhere = np.bincount(places, minlength=size)
        return everywhere if among is None else everywhere - np.bincount(places.compress(~among), minlength=size)

    def expanded(self) -> "RecordBatch":
        """With an entry for each row."""
        return replace(
            self, columns=self.columns | {x: self.columns[x].gather(own) for x, own in self.places.items()}, places={}
        )

    def condensed(self) -> "RecordBatch":
        columns, places = dict(self.columns), dict(self.places)
        for name, column in self.columns.items():
            if name not in places and column.head(SAMPLED).n_unique() < 0.9 * SAMPLED < len(column):
                values, places[name] = distinct(column.to_arrow(compat_level=pl.CompatLevel.newest()))
                columns[name] = pl.Series(values)
        return replace(self, columns=columns, places=places)

    def filter(self, keep: np.ndarray) -> "RecordBatch":
        mask, columns, places = pl.Series(keep), {}, {}
        for name, column in self.columns.items():
            if name in self.places:
                held = self.counts(name, keep) > 0
                columns[name], places[name] = (
                    column.filter(pl.Series(held)),
                    (held.cumsum() - 1).astype(np.uint32)[self.places[name][keep]],
                )
            else:
                columns[name] = column.filter(mask)
        return RecordBatch(self.file, columns, self.lines[keep], self.rows[keep], places)

    def blank(self) -> np.ndarray:
        """Whether each row has nothing in it."""
        return np.logical_and.reduce([self.by_row(name, x.is_null().to_numpy()) for name, x in self.columns.items()])

    def place(self, row: int) -> str:
        return f"{self.file.path}, {'line' if self.file.kind == 'text' else 'row'} {self.lines[row]}"

    def first_row(self, name: str, where: pl.Series) -> int:
        """where: true or false for each of the column's entries."""
        return int(self.by_row(name, where.fill_null(False).to_numpy()).argmax())

    def cell(self, name: str, where: pl.Series) -> str:
        """The start of a message about the first cell of a column at which `where` is true."""
        row = self.first_row(name, where)
        value = self.columns[name][int(self.places[name][row]) if name in self.places else row]
        return f"{self.place(row)}: column {name!r} holds {'nothing' if value is None else repr(value)}"

    def text(self, name: str) -> pl.Series:
        """A column's entries as text. Whole floats lose their '.0', which only a gap among integers gave them."""
        column = self.columns[name]
        return column if column.dtype == pl.String else column.cast(pl.Float64).cast(pl.String).str.strip_suffix(".0")

    def row_text(self, name: str) -> pl.Series:
        return self.text(name).gather(self.places[name]) if name in self.places else self.text(name)
