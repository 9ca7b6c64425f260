"""CSV, TSV and other delimited text."""

from collections.abc import Iterator, Sequence
from typing import Self

from data_pipeline.readers.cell_warnings import CellWarnings
from data_pipeline.readers.formats.interface import BYTES_OF_A_CELL, FileReader
from data_pipeline.readers.layout import Expected, find_layout
from data_pipeline.readers.record_batch import Block
from data_pipeline.readers.source_file import FileRange
from data_pipeline.readers.text import START_CHARACTERS, read_joined, read_start, read_text


class DelimitedReader(FileReader):
    def find_columns(self, expected: Expected) -> None:
        path = self.source.path
        start = read_start(path, self.options.encoding)
        self.layout = find_layout(path, start, self.options, expected)
        self.names = self.layout.names
        if len(start) < START_CHARACTERS and len(self.layout.separator) == 1:
            self.form = (self.layout.separator, self.layout.has_header)
            self.cells = max(start.count("\n") * len(self.names), len(start) // BYTES_OF_A_CELL)

    def blocks(self, wanted: list[int], within: FileRange | None, warnings: CellWarnings) -> Iterator[Block]:
        assert self.layout is not None
        return read_text(self.source.path, self.layout, self.options.encoding, within, warnings)

    def joined(self, readers: Sequence[Self], wanted: list[int]) -> Block | None:
        layouts = [reader.layout for reader in readers if reader.layout]
        return read_joined([reader.source.path for reader in readers], layouts, self.options.encoding)
