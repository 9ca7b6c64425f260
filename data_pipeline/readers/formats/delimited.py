"""CSV, TSV and other delimited text."""

from collections.abc import Iterator

from data_pipeline.readers.cell_warnings import CellWarnings
from data_pipeline.readers.formats.interface import FileReader
from data_pipeline.readers.layout import Expected, find_layout
from data_pipeline.readers.record_batch import Block
from data_pipeline.readers.source_file import FileRange
from data_pipeline.readers.text import read_start, read_text


class DelimitedReader(FileReader):
    def find_columns(self, expected: Expected) -> None:
        path = self.source.path
        self.layout = find_layout(path, read_start(path, self.options.encoding), self.options, expected)
        self.names = self.layout.names

    def blocks(self, wanted: list[int], within: FileRange | None, warnings: CellWarnings) -> Iterator[Block]:
        assert self.layout is not None
        return read_text(self.source.path, self.layout, self.options.encoding, within, warnings)
