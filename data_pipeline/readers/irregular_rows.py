"""Split lines of text into rows where Polars cannot: blank lines, values that span lines, and unusual quotes."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from data_pipeline.errors import InputError
from data_pipeline.readers.record_batch import CellWarning, CellWarnings

SEPARATORS_BEYOND_CHANCE = 6
"""A quoted value that holds so many separators, each just where a row would have one, is no value."""
BACKSLASH_QUOTED = re.compile(r'"((?:[^"\\]|\\.)*)"')
STRAY = "a quote that does not enclose a value. The line is read as one row, with its quotes as text."
SPANNING = "a quoted value over several lines that look like rows. If they are rows, remove the stray quotes."


class Record(NamedTuple):
    """One row as the csv module reads it, and the number of lines that it takes."""

    cells: list[str]
    lines: int
    fault: str = ""
    """The message of the csv module."""

    @property
    def is_open(self) -> bool:
        """Whether the text ended inside a quoted value."""
        return "unexpected end of data" in self.fault


def _with_doubled_quotes(field: re.Match[str]) -> str:
    """A field that Spark has written with a backslash before each quote, as the csv module would write it."""
    return '"' + re.sub(r'\\(["\\])', r"\1", field[1]).replace('"', '""') + '"'


@dataclass
class IrregularRows:
    """The rows of a block of whole lines. Each is its cells, and then the number of its first line."""

    path: Path
    lines: list[str]
    first_line: int
    separator: str
    names: list[str]
    warnings: CellWarnings
    is_last: bool
    """Whether no text follows the block."""
    taken: int = 0
    """The lines that the rows so far have taken. Any that are left at the end start a row of the next block."""

    def __iter__(self) -> Iterator[list[str | int]]:
        while self.taken < len(self.lines):
            record = self._record()
            if record.is_open and not self.is_last:
                return
            if len(record.cells) == len(self.names):
                yield [*record.cells, self.first_line + self.taken]
            elif record.fault or len(record.cells) > 1 or "".join(record.cells).strip():
                raise InputError(f"{self._location()}: {self._cause(record)}")
            self.taken += record.lines

    def _location(self) -> str:
        return f"{self.path}, line {self.first_line + self.taken}"

    def _parse(self, lines: Iterable[str]) -> Record:
        reader = csv.reader((f"{x}\n" for x in lines), delimiter=self.separator, skipinitialspace=True, strict=True)
        try:
            return Record(next(reader) or [""], reader.line_num)
        except csv.Error as error:
            return Record([], reader.line_num, str(error))

    def _lines_from(self, index: int) -> Iterator[str]:
        return (self.lines[i] for i in range(index, len(self.lines)))

    def _is_full(self, line: str) -> bool:
        """Whether the line is a whole row if its quotes are plain text."""
        return len(self.names) > 1 and line.count(self.separator) == len(self.names) - 1

    def _record(self) -> Record:
        """The row that starts at the next line."""
        line = self.lines[self.taken]
        if '"' not in line and self.separator != " ":
            return Record(line.split(self.separator), 1)
        readings = [line, BACKSLASH_QUOTED.sub(_with_doubled_quotes, line)] if '\\"' in line else [line]
        for text in readings:
            alone = self._parse([text])
            if len(alone.cells) == len(self.names):
                return alone
        # Many programs write tab-separated text without quoting, and hardly any value holds tabs.
        tabbed = self.separator == "\t" and self._is_full(line)
        if tabbed and self._is_full(next(filter(str.strip, self._lines_from(self.taken + 1)), "")):
            return self._with_plain_quotes(line)
        record = self._parse(self._lines_from(self.taken))
        if len(record.cells) == len(self.names):
            return self._spanning(record)
        if record.is_open and not self.is_last:
            return record
        quotes_a_word = bool(record.fault) and record.lines == 1 and not record.is_open and line.count('"') % 2 == 0
        return self._with_plain_quotes(line) if tabbed or (quotes_a_word and self._is_full(line)) else record

    def _spanning(self, record: Record) -> Record:
        """A row of several lines, unless two stray quotes enclose rows."""
        full = [self._is_full(line) for line in self.lines[self.taken : self.taken + record.lines] if line.strip()]
        if all(full) and (len(full) - 1) * (len(self.names) - 1) >= SEPARATORS_BEYOND_CHANCE:
            return self._with_plain_quotes(self.lines[self.taken])
        if 2 * sum(full) > len(full):
            self._note(next(i for i, cell in enumerate(record.cells) if "\n" in cell), SPANNING)
        return record

    def _with_plain_quotes(self, line: str) -> Record:
        cells = line.split(self.separator)
        self._note(next((i for i, cell in enumerate(cells) if cell.lstrip().startswith('"')), 0), STRAY)
        return Record(cells, 1)

    def _note(self, field: int, remark: str) -> None:
        column = self.names[field]
        self.warnings.note(CellWarning(column, remark, f"{self._location()}: column {column!r} holds {remark}", 1))

    def _cause(self, record: Record) -> str:
        if record.is_open:
            return "a quote is never closed. Is the file cut off?"
        if record.fault:
            return f"a quote is misplaced ({record.fault}). One after a backslash is read only in a row of one line."
        hint = "Is the file cut off?" if len(record.cells) < len(self.names) else "Is a separator in a value unquoted?"
        return f"this row has {len(record.cells)} fields where {len(self.names)} are expected. {hint}"
