"""One sheet of a workbook, through calamine. Its title and header are found as those of a text file are."""

import csv
import io
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from itertools import islice
from typing import Any

import numpy as np
import polars as pl

from data_pipeline.core.errors import InputError, listing, suggestion
from data_pipeline.core.lazy import import_extra
from data_pipeline.core.warning import warn
from data_pipeline.readers.cell_warnings import CellWarnings
from data_pipeline.readers.formats.cells import tidy_text
from data_pipeline.readers.formats.interface import FileReader
from data_pipeline.readers.layout import SAMPLE_ROWS, Expected, find_layout
from data_pipeline.readers.record_batch import Block
from data_pipeline.readers.source_file import FileRange

BLOCK_CELLS = 1 << 19


class WorkbookReader(FileReader):
    """The sheet is held in memory whole. The format allows it 1,048,576 rows."""

    def find_columns(self, expected: Expected) -> None:
        sheet, others = self._open()
        if others and not self.options.sheet:
            warn(f"{self.source.path}: read the sheet {sheet.name!r}, and not {listing(others)}. See --sheet.")
        start = io.StringIO()
        rows = islice(_rows(sheet), SAMPLE_ROWS)
        csv.writer(start).writerows([" ".join(cell.splitlines()) for cell in row] for row in rows)
        self.layout = find_layout(self.source.path, start.getvalue(), replace(self.options, separator=","), expected)
        self.names = self.layout.names

    def blocks(self, wanted: list[int], within: FileRange | None, warnings: CellWarnings) -> Iterator[Block]:
        assert self.layout is not None
        sheet, _ = self._open()
        line = self.layout.first_line
        rows = islice(_rows(sheet), line - 1, None)
        while some := list(islice(rows, max(1, BLOCK_CELLS // len(self.names)))):
            columns = {str(i): tidy_text(pl.Series(cells)) for i, cells in enumerate(zip(*some, strict=True))}
            yield Block(columns, {}, np.arange(line, line + len(some)))
            line += len(some)

    def _open(self) -> tuple[Any, list[str]]:
        """The sheet that the user names or else the first, and the names of the others."""
        path = self.source.path
        calamine = import_extra("python_calamine", "excel", f"{path} is a workbook")
        try:
            with path.open("rb") as file:
                book = calamine.CalamineWorkbook.from_filelike(file)
            name = self.options.sheet or book.sheet_names[0]
            if name not in book.sheet_names:
                raise InputError(f"{path} has no sheet {name!r}. {suggestion(name, book.sheet_names)}")
            return book.get_sheet_by_name(name), [other for other in book.sheet_names if other != name]
        except calamine.CalamineError as error:
            raise InputError(f"{path} is an archive that cannot be read as a workbook ({error}). Unpack it.") from None


def _rows(sheet: Any) -> Iterator[list[str]]:
    return ([_as_text(cell) for cell in row] for row in (sheet.iter_rows() if sheet.height else ()))


def _as_text(cell: Any) -> str:
    """As a Parquet file's value of that type is read."""
    if isinstance(cell, timedelta):
        cell = cell.total_seconds()
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0")
    return str(cell).lower() if isinstance(cell, bool) else str(cell)
