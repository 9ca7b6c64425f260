"""Split lines of text into rows where Polars cannot: blank lines, values that span lines, and unusual quotes."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from data_pipeline.errors import InputError
from data_pipeline.readers.layout import FileLayout
from data_pipeline.readers.record_batch import CellWarning, CellWarnings

SEPARATORS_BEYOND_CHANCE = 6
"""A quoted value that holds so many separators, each just where a row would have one, is no value."""
BACKSLASH_QUOTE = '\\"'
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


def with_doubled_quotes(line: str) -> str:
    """Double each quote within quotes that Spark has written after a backslash."""

    def requoted(field: re.Match[str]) -> str:
        return '"' + re.sub(r'\\(["\\])', r"\1", field[1]).replace('"', '""') + '"'

    return BACKSLASH_QUOTED.sub(requoted, line)


class IrregularRows:
    """The rows of a block of whole lines, each with the number of its first line."""

    def __init__(
        self, path: Path, block: str, first_line: int, layout: FileLayout, warnings: CellWarnings, is_last: bool
    ) -> None:
        """`is_last` says that no text follows the block."""
        self.path = path
        self.lines = block.split("\n")[:-1]
        self.first_line = first_line
        self.is_last = is_last
        self.separator = layout.separator
        self.names = layout.names
        self.width = len(layout.names)
        self.warnings = warnings
        self.unfinished = ""
        """After the iteration, the lines of a last row that the next block continues."""

    def __iter__(self) -> Iterator[tuple[list[str], int]]:
        index = 0
        while index < len(self.lines):
            record = self._record(index)
            if record.is_open and not self.is_last:
                self.unfinished = "\n".join(self.lines[index:]) + "\n"
                return
            if len(record.cells) == self.width:
                yield record.cells, self.first_line + index
            elif record.fault or len(record.cells) > 1 or "".join(record.cells).strip():
                raise InputError(f"{self._location(index)}: {self._cause(index, record)}")
            index += record.lines

    def _location(self, index: int) -> str:
        return f"{self.path}, line {self.first_line + index}"

    def _parse(self, lines: Iterator[str]) -> Record:
        reader = csv.reader((f"{x}\n" for x in lines), delimiter=self.separator, skipinitialspace=True, strict=True)
        try:
            return Record(next(reader) or [""], reader.line_num)
        except csv.Error as error:
            return Record([], reader.line_num, str(error))

    def _following(self, index: int) -> Iterator[str]:
        return (self.lines[i] for i in range(index, len(self.lines)))

    def _is_full(self, line: str) -> bool:
        """Whether the line is a whole row if its quotes are plain text."""
        return self.width > 1 and line.count(self.separator) == self.width - 1

    def _record(self, index: int) -> Record:
        line = self.lines[index]
        if '"' not in line and self.separator != " ":
            return Record(line.split(self.separator), 1)
        readings = [line, with_doubled_quotes(line)] if BACKSLASH_QUOTE in line else [line]
        for text in readings:
            alone = self._parse(iter([text]))
            if len(alone.cells) == self.width:
                return alone
        # Many programs write tab-separated text without quoting, and hardly any value holds tabs.
        tabbed = self.separator == "\t" and self._is_full(line)
        if tabbed and self._is_full(next(filter(str.strip, self._following(index + 1)), "")):
            return self._with_plain_quotes(index)
        record = self._parse(self._following(index))
        if len(record.cells) == self.width:
            return self._spanning(index, record)
        if record.is_open and not self.is_last:
            return record
        quotes_a_word = bool(record.fault) and record.lines == 1 and not record.is_open and line.count('"') % 2 == 0
        if tabbed or (quotes_a_word and self._is_full(line)):
            return self._with_plain_quotes(index)
        return record

    def _spanning(self, index: int, record: Record) -> Record:
        """A row of several lines, unless two stray quotes enclose rows."""
        full = [self._is_full(line) for line in self.lines[index : index + record.lines] if line.strip()]
        if all(full) and (len(full) - 1) * (self.width - 1) >= SEPARATORS_BEYOND_CHANCE:
            return self._with_plain_quotes(index)
        if 2 * sum(full) > len(full):
            self._note(index, next(i for i, cell in enumerate(record.cells) if "\n" in cell), SPANNING)
        return record

    def _with_plain_quotes(self, index: int) -> Record:
        cells = self.lines[index].split(self.separator)
        self._note(index, next((i for i, cell in enumerate(cells) if cell.lstrip().startswith('"')), 0), STRAY)
        return Record(cells, 1)

    def _note(self, index: int, field: int, remark: str) -> None:
        column = self.names[field]
        self.warnings.note(CellWarning(column, remark, f"{self._location(index)}: column {column!r} holds {remark}", 1))

    def _cause(self, index: int, record: Record) -> str:
        if record.is_open:
            cause = "a quote is never closed. Is the file cut off?"
        elif record.fault:
            cause = f"a quote is misplaced or open ({record.fault})."
        else:
            is_short = len(record.cells) < self.width
            hint = "Is the file cut off?" if is_short else "Is a separator inside a value not quoted?"
            cause = f"this row has {len(record.cells)} fields where {self.width} are expected. {hint}"
        if any(BACKSLASH_QUOTE in line for line in self.lines[index : index + record.lines]):
            cause += " Quotes after a backslash are read only in a row of one line. Save the file with doubled quotes."
        return cause
