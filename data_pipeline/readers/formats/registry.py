"""The reader for each kind of source file."""

from data_pipeline.readers.formats.columnar import OPENERS, ColumnarReader
from data_pipeline.readers.formats.delimited import DelimitedReader
from data_pipeline.readers.formats.interface import FileReader
from data_pipeline.readers.formats.json_lines import JsonLinesReader
from data_pipeline.readers.formats.workbook import WorkbookReader

READERS: dict[str, type[FileReader]] = {
    "text": DelimitedReader,
    "json lines": JsonLinesReader,
    "workbook": WorkbookReader,
    **dict.fromkeys(OPENERS, ColumnarReader),
}
"""By `SourceFile.kind`."""
