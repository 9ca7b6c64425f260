"""One sheet of a workbook, through calamine. Its title and header are found as those of a text file are."""

import csv
import io
import re
import zlib
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from functools import reduce
from itertools import islice
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
import polars as pl

from data_pipeline.errors import InputError, import_extra, listing, suggestion
from data_pipeline.progress import warn
from data_pipeline.readers.formats.arrow_cells import tidy_text
from data_pipeline.readers.formats.file_reader import FileReader
from data_pipeline.readers.layout import SAMPLE_ROWS, Expected, FileLayout, find_layout
from data_pipeline.readers.record_batch import Block, CellWarnings
from data_pipeline.readers.source_file import FileRange

BLOCK_CELLS = 1 << 19
MAX_EMPTY_COLUMNS = 100
"""Cells beyond so many columns without any are no part of the table."""


class WorkbookReader(FileReader):
    """The sheet is held in memory whole. The format allows it 1,048,576 rows."""

    layout: FileLayout

    def find_columns(self, expected: Expected) -> list[str]:
        sheet, others, strays = self._open()
        if strays:
            warn(f"{self.path}: left out the cell(s) {listing(strays)}, which lie far to the right of a table.")
        if others and not self.options.sheet:
            warn(f"{self.path}: read the sheet {sheet.name!r}, and not {listing(others)}. See --sheet.")
        start = io.StringIO()
        rows = islice(_rows(sheet), SAMPLE_ROWS)
        csv.writer(start).writerows([" ".join(cell.splitlines()) for cell in row] for row in rows)
        self.layout = find_layout(self.path, start.getvalue(), replace(self.options, separator=","), expected)
        return self.layout.names

    def blocks(self, wanted: list[int], within: FileRange | None, warnings: CellWarnings) -> Iterator[Block]:
        sheet, *_ = self._open()
        line = self.layout.first_line
        rows = islice(_rows(sheet), line - 1, None)
        while some := list(islice(rows, max(1, BLOCK_CELLS // len(self.own_names)))):
            columns = {str(i): tidy_text(pl.Series(cells)) for i, cells in enumerate(zip(*some, strict=True))}
            yield Block(columns, {}, np.arange(line, line + len(some)))
            line += len(some)

    def _open(self) -> tuple[Any, list[str], list[str]]:
        """The sheet that the user names or else the first, the names of the others, and the cells left out."""
        path = self.path
        calamine = import_extra("python_calamine", "excel", f"{path} is a workbook")
        try:
            content, strays = _without_strays(io.BytesIO(path.read_bytes()))
            book = calamine.CalamineWorkbook.from_filelike(content)
            name = self.options.sheet or book.sheet_names[0]
            if name not in book.sheet_names:
                raise InputError(f"{path} has no sheet {name!r}. {suggestion(name, book.sheet_names)}")
            return book.get_sheet_by_name(name), [other for other in book.sheet_names if other != name], strays
        except (calamine.CalamineError, BadZipFile, zlib.error) as error:
            raise InputError(f"{path} is an archive that cannot be read as a workbook ({error}). Unpack it.") from None


def _without_strays(content: io.BytesIO) -> tuple[io.BytesIO, list[str]]:
    """Cut far cells from the sheets' XML, since calamine would hold every cell up to the farthest, in gigabytes."""
    if not content.getvalue().startswith(b"PK"):
        return content, []
    with ZipFile(content) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    strays = []
    pruned = io.BytesIO()
    with ZipFile(pruned, "w") as archive:
        for name, xml in parts.items():
            if far := _far_columns(xml):
                cell = re.compile(rb'<c r="((?:%b)[0-9]+)"[^>]*?(?:/>|>(.*?)</c>)' % b"|".join(far), re.DOTALL)
                strays += [place.decode() for place, value in cell.findall(xml) if value]
                xml = cell.sub(b"", xml)
            archive.writestr(name, xml)
    pruned.seek(0)
    return pruned, strays


def _far_columns(xml: bytes) -> list[bytes]:
    used = sorted(set(re.findall(rb'<c r="([A-Z]{2,3})[0-9]', xml)), key=lambda letters: (len(letters), letters))
    numbers = [reduce(lambda number, letter: 26 * number + letter - ord("@"), letters, 0) for letters in used]
    is_far = np.diff(numbers, prepend=26) > MAX_EMPTY_COLUMNS
    return used[is_far.argmax() :] if is_far.any() else []


def _rows(sheet: Any) -> Iterator[list[str]]:
    return ([_as_text(cell) for cell in row] for row in (sheet.iter_rows() if sheet.height else ()))


def _as_text(cell: Any) -> str:
    """The cell's text, as a Parquet file's value of that type would give it."""
    if isinstance(cell, timedelta):
        cell = cell.total_seconds()
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0")
    return str(cell).lower() if isinstance(cell, bool) else str(cell)
