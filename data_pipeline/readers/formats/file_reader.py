"""One open file of a source, whatever its format, with its columns found by name."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import polars as pl
import pyarrow as pa

from data_pipeline.errors import InputError, listing, suggestion, unreadable
from data_pipeline.options import ReadOptions
from data_pipeline.readers.layout import Expected, FileLayout
from data_pipeline.readers.record_batch import Block, CellWarnings, RecordBatch
from data_pipeline.readers.source_file import FileRange, SourceFile

BYTES_OF_A_CELL = 8
TOTALS = re.compile(r"(?i)(grand |sub)?totals?:?")


def match_name(name: str, names: Collection[str]) -> str | None:
    """The one of `names` that is `name`, exactly or else in another letter case."""
    if name in names:
        return name
    key = unicodedata.normalize("NFC", name).strip().casefold()
    matches = [known for known in names if unicodedata.normalize("NFC", known).casefold() == key]
    return matches[0] if len(matches) == 1 else None


class FileReader(ABC):
    """Finds the columns of one file when it is made. It keeps nothing open, since a cluster sends it with a task."""

    layout: FileLayout | None = None
    """The layout, in a format whose header has to be found."""
    is_empty = False
    """Whether the file is known to have no rows."""
    form: Any = None
    """A key that is equal for small files that `joined` can read together, and None for one that it cannot take."""
    cells = 0
    """About how many a file with a form holds. A long text counts as one for each BYTES_OF_A_CELL."""

    def __init__(self, source: SourceFile, options: ReadOptions, expected: Expected) -> None:
        self.source = source
        self.path = source.path
        self.options = options
        self.aliases: dict[str, str] = {}
        """Other names under which its columns may be asked for."""
        self.lacking: set[str] = set()
        """Columns of the table that this file does not have. They are missing in its rows."""
        self.unreadable: dict[str, str] = {}
        """The columns that cannot be read, each with its type."""
        self.types: dict[str, pa.DataType] = {}
        """The columns' types, in a format that has types."""
        self.own_names = self.find_columns(expected)
        from_path = [key for key in source.partition if match_name(key, self.own_names) is None]
        self.names = [name for name in self.own_names if name] + from_path
        """The columns that can be asked for."""
        self.has_header = self.layout is None or self.layout.has_header
        repeated = [name for name, count in Counter(self.names).items() if count > 1]
        if repeated:
            line = f", line {self.layout.first_line - 1}" if self.layout else ""
            raise InputError(f"{self.path}{line}: duplicate column name {listing(repeated)}. Give each its own name.")

    @abstractmethod
    def find_columns(self, expected: Expected) -> list[str]:
        """The columns in the file itself, in order, with '' for one without a name. Sets the attributes that apply."""

    @abstractmethod
    def blocks(self, wanted: list[int], within: FileRange | None, warnings: CellWarnings) -> Iterator[Block]:
        """The columns at the wanted positions, of the file or of a range of it. With a layout, all columns."""

    def joined(self, files: Sequence[Self], wanted: list[int]) -> Block | None:
        """Small files of this one's form as one block, or None if they have to be read one by one."""
        return None

    def find(self, name: str) -> str:
        """The file's spelling of a column's name."""
        found = match_name(self.aliases.get(name, name), self.names)
        if found is not None:
            return found
        if not self.has_header:
            raise InputError(
                f"{self.path} has no column {name!r}. It seems to have no header, so its columns are "
                f"{self.names[0]!r} to {self.names[-1]!r}. Name them with --columns, or pass --header yes."
            )
        hint = " If another character separates the fields, pass --separator." if len(self.names) == 1 else ""
        raise InputError(f"{self.path} has no column {name!r}. {suggestion(name, self.names)}{hint}")

    def read(
        self, names: Sequence[str], within: FileRange | None, first_row: int, warnings: CellWarnings
    ) -> Iterator[tuple[RecordBatch, int]]:
        """Record batches, which may be empty, and the bytes read so far. first_row: counted in the whole table."""
        places = self._places(names)
        for block in self.blocks(_own_positions(places), within, warnings):
            yield self._select([self.source], block, first_row, places), block.bytes_read
            first_row += len(block.lines)

    def read_joined(self, files: Sequence[Self], names: Sequence[str], first_row: int) -> RecordBatch | None:
        """The record batch of `joined`, if that gives a block."""
        places = self._places(names)
        block = self.joined(files, _own_positions(places))
        return block and self._select([file.source for file in files], block, first_row, places)

    def _places(self, names: Sequence[str]) -> dict[str, int | str | None]:
        """Each column's position in the file, or the key of its folder, or None if it is lacking."""
        spellings = {name: None if name in self.lacking else self.find(name) for name in names}
        for spelling in self.unreadable.keys() & spellings.values():
            raise unreadable(self.path, spelling, self.unreadable[spelling])
        positions: dict[str | None, int] = {name: i for i, name in enumerate(self.own_names)}
        return {name: positions.get(spelling, spelling) for name, spelling in spellings.items()}

    def _select(
        self, files: list[SourceFile], block: Block, first_row: int, places: dict[str, int | str | None]
    ) -> RecordBatch:
        """The columns that were asked for, under the names by which they were asked for."""
        rows = np.arange(first_row, first_row + len(block.lines))
        whole = RecordBatch(files, block.columns, block.lines, rows, block.indices, block.file_of_row)
        if self.layout and len(rows):
            self._refuse_other_rows(whole)
        columns = {}
        indices = {}
        for name, place in places.items():
            if isinstance(place, int):
                columns[name] = block.columns[str(place)]
                if str(place) in block.indices:
                    indices[name] = block.indices[str(place)]
            else:
                of_files = pl.Series([file.partition[place] if place else None for file in files], dtype=pl.String)
                columns[name] = of_files.gather(whole.file_indices())
        return replace(whole, columns=columns, indices=indices)

    def _refuse_other_rows(self, batch: RecordBatch) -> None:
        """Stop at a repeated header or a row of totals, which would turn columns of numbers into text."""

        def holds(column: str, text: str) -> np.ndarray:
            return batch.by_row(column, batch.columns[column].eq_missing(text).to_numpy())

        named = [(str(i), name) for i, name in enumerate(self.own_names) if name and not name.isdigit()][:4]
        if self.has_header and len(named) > 1:
            is_header = np.logical_and.reduce([holds(column, name) for column, name in named])
            if is_header.any():
                location = batch.location(int(is_header.argmax()))
                raise InputError(f"{location}: the header is repeated. Remove that line.")
        file_of_row = batch.file_indices()
        last_rows = np.flatnonzero(np.diff(file_of_row, append=-1)).tolist()
        for row, last in zip(last_rows, batch.row_text("0").gather(last_rows).fill_null(""), strict=True):
            if TOTALS.fullmatch(last):
                alike = holds("0", last)[file_of_row == file_of_row[row]]
                if alike.sum() == 1 < len(alike):
                    raise InputError(f"{batch.location(row)}: {last!r} starts a row of totals. Remove it.")


def _own_positions(places: dict[str, int | str | None]) -> list[int]:
    return sorted({place for place in places.values() if isinstance(place, int)})
