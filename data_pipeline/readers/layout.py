"""Find the separator, the header and any title lines from the start of a text file."""

import csv
import io
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from data_pipeline.dataset.schema import MISSING_NUMBERS
from data_pipeline.errors import InputError
from data_pipeline.options import ReadOptions
from data_pipeline.progress import log

SAMPLE_ROWS = 200
LONGEST_ROW = 1 << 25
"""A row's limit in characters. The csv module's own limit would refuse cells that Polars reads."""
csv.field_size_limit(max(csv.field_size_limit(), 4 * LONGEST_ROW))
MOVIELENS_SEPARATOR = "::"
STAND_IN = "\x1f"
"""Parsers take one character, so MovieLens's separator is replaced with this one."""
SEPARATORS = ("\x01", "\t", ";", "|", ",", MOVIELENS_SEPARATOR)
"""The first is Hive's. A tie goes to the earlier one, since a comma is the likeliest to stand inside a value."""


@dataclass(frozen=True)
class Expected:
    """What is known of a file's columns before it is opened."""

    names: tuple[str, ...] = ()
    """Names that mark a row as the header."""
    positional: tuple[str, ...] = ()
    """The columns of a file without a header, in order."""
    optional: str | None = None
    """The positional column that a file without a header may lack."""
    bare: bool = False
    """A first row with none of the names is data, unless it plainly is a header."""


@dataclass(frozen=True)
class FileLayout:
    """How a text file is written."""

    separator: str
    names: list[str]
    has_header: bool
    first_line: int
    """The line on which the data begins, counted from 1."""


@dataclass(frozen=True)
class _Record:
    """A row of the sample, which may span lines."""

    first_line: int
    last_line: int
    cells: list[str]


def find_layout(path: Path, text: str, options: ReadOptions, expected: Expected) -> FileLayout:
    """Find a file's layout from the text of its first lines."""
    separator, records = _find_separator(path, text, options.separator)
    if not records:
        raise InputError(f"{path} is empty.")
    width = _usual_width(records)
    start, has_header = _find_top(records, width, separator, options, expected)
    top = records[start]
    if start:
        log.warning(f"{path}: took the first {records[start - 1].last_line} line(s) for a title.")
    if not has_header:
        return FileLayout(separator, _positional_names(path, top, width, expected), False, top.first_line)
    names = top.cells
    if len(names) == width - 1 and not any(any(record.cells[width - 1 :]) for record in records[start:]):
        names = [*names, ""]  # the rows end in a separator, and the header does not
    return FileLayout(separator, names, True, top.last_line + 1)


def _find_separator(path: Path, text: str, given: str | None) -> tuple[str, list[_Record]]:
    """The separator that gives the most rows of one width, and the sample as it reads with that."""
    if given is not None:
        separator = "\t" if given.lower() in ("tab", r"\t") else given
        if separator != MOVIELENS_SEPARATOR and (len(separator.encode()) != 1 or separator in '"\r\n'):
            raise InputError(f"--separator takes one ASCII character, '::' or 'tab', not {given!r}.")
        return separator, _sample(text, separator)
    candidates = (MOVIELENS_SEPARATOR, *SEPARATORS) if ".dat" in map(str.lower, path.suffixes) else SEPARATORS
    samples = {candidate: _sample(text, candidate) for candidate in candidates if candidate in text + ","}
    best = max(samples, key=lambda candidate: _regularity(samples[candidate]))
    separator = best if _regularity(samples[best]) else ","
    return separator, samples[separator]


def _find_top(
    records: list[_Record], width: int, separator: str, options: ReadOptions, expected: Expected
) -> tuple[int, bool]:
    """The index of the first record below any title, and whether that record is a header."""
    named = None if options.header == "no" else _named_header(records, width, expected)
    if named is not None:
        return named, True
    bare = expected.bare or separator == MOVIELENS_SEPARATOR

    def is_header(start: int) -> bool:
        if options.header != "auto":
            return options.header == "yes"
        return _looks_like_header(records[start:], unsure=not expected.positional, bare=bare)

    below_title = next((i for i, record in enumerate(records) if not _is_title(record.cells, width)), 0)
    if is_header(below_title):
        return below_title, True
    start = next((i for i, record in enumerate(records) if len(record.cells) > 1), 0) if width > 1 else 0
    return start, is_header(start)


def _is_title(cells: list[str], width: int) -> bool:
    """Whether it is too short or too empty for a header. A spreadsheet pads a title to the table's width."""
    has_unnamed_index = not cells[0] and len(cells) == width and cells[-1]
    return width > 1 and not has_unnamed_index and (2 * sum(map(bool, cells)) <= width or len(cells) < width - 1)


def as_csv(text: str, separator: str) -> tuple[str, str]:
    """Whole lines as a CSV parser takes them, and their separator. In MovieLens's files a quote is plain text."""
    if separator != MOVIELENS_SEPARATOR:
        return text, separator
    text = text.replace(separator, STAND_IN)
    if '"' in text:
        text = re.sub(f'[^{STAND_IN}\n"]*"[^{STAND_IN}\n]*', r'"\g<0>"', text.replace('"', '""'))
    return text, STAND_IN


def _sample(text: str, separator: str) -> list[_Record]:
    text, separator = as_csv(text, separator)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    records = []
    line = 0
    with suppress(csv.Error):  # reading the rows reports it, with its line
        for cells in islice(reader, SAMPLE_ROWS):
            if len(cells) > 1 or any(cell.strip() for cell in cells):
                records.append(_Record(line + 1, reader.line_num, [cell.strip() for cell in cells]))
            line = reader.line_num
    return records


def _usual_width(records: list[_Record]) -> int:
    counts = Counter(len(record.cells) for record in records)
    return max(counts, key=lambda width: (counts[width], width), default=1)


def _regularity(records: list[_Record]) -> int:
    """How many records have the usual number of fields, if that is more than one."""
    width = _usual_width(records)
    return sum(len(record.cells) == width for record in records) if width > 1 else 0


def _named_header(records: list[_Record], width: int, expected: Expected) -> int | None:
    """The record that holds the most expected names, if any holds one."""
    names = {name.casefold() for name in expected.names if not _is_number(name)}
    scores = [
        (len(names.intersection(cell.casefold() for cell in record.cells)), len(record.cells) >= width - 1)
        for record in records
    ]
    best = max(range(len(records)), key=scores.__getitem__)
    # Full rows of data above it mean that the name merely occurs as a value, and must not be cut off as a title.
    full_above = [record.cells for record in records[:best] if len(record.cells) == width]
    data_above = any(sum(map(bool, cells)) > 2 and any(map(_is_number, cells)) for cells in full_above)
    names_found, _ = scores[best]
    return best if names_found and not data_above else None


def _looks_like_header(records: list[_Record], unsure: bool, bare: bool) -> bool:
    """Whether the first record names the columns.

    unsure: nothing says what columns a file without a header would have. bare: as in `Expected`.
    """
    top = records[0].cells
    rows = [record.cells for record in records[1:]]
    columns = [[row[i] for row in rows if len(row) == len(top)] for i in range(len(top))]
    for cell, column in zip(top, columns, strict=True):
        values = [value for value in column if value.lower() not in MISSING_NUMBERS]
        is_word = cell.lower() not in MISSING_NUMBERS and not _is_number(cell)
        if is_word and values and all(map(_is_number, values)) and (unsure or len(values) > 20):
            return True
    if len(top) > 2 and top == [str(i) for i in range(len(top))]:
        return True  # pandas's default names
    repeated = sum(cell in column for cell, column in zip(top, columns, strict=True))
    return unsure and not bare and not any(map(_is_number, top)) and repeated * 2 < len(top)


def _is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return cell.lower() not in ("nan", "inf", "infinity")


def _positional_names(path: Path, top: _Record, width: int, expected: Expected) -> list[str]:
    if not expected.positional:
        return [f"column_{i + 1}" for i in range(width)]
    for names in (expected.positional, [name for name in expected.positional if name != expected.optional]):
        if len(names) == width:
            return list(names)
    raise InputError(
        f"{path}, line {top.first_line}: rows have {width} fields and no header, "
        f"but {len(expected.positional)} columns are expected."
    )
