"""The record batches that the survey has read, kept on disk for the later steps, so that a source is parsed once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa

from data_pipeline.preparation.journal import Advance
from data_pipeline.readers.record_batch import RecordBatch
from data_pipeline.readers.source_file import SourceFile
from data_pipeline.storage.locations import remove
from data_pipeline.storage.spills import ByteRange, SpillWriter, read_spilled

KeptBatch = tuple[int, ByteRange, ByteRange]
"""The index of a batch's first file, where its entries lie, and where all lies that has a value for each row."""


def keep_batch(batch: RecordBatch, files: Sequence[SourceFile], writer: SpillWriter) -> KeptBatch:
    # Columns differ in their number of entries, so each is stored as one list, in a table of one row.
    arrays = [column.to_arrow(compat_level=pl.CompatLevel.oldest()) for column in batch.columns.values()]
    lists = [pa.LargeListArray.from_arrays([0, len(array)], array) for array in arrays]
    entries = pa.table(lists, names=list(batch.columns))
    file_of_row = batch.file_indices().astype(np.min_scalar_type(len(batch.files)))
    of_rows = [file_of_row, batch.lines, batch.rows, *batch.indices.values()]
    by_row = pa.table(of_rows, names=["", "", "", *batch.indices])
    writer.write(enumerate([entries, by_row]))
    (_, entries_range), (_, by_row_range) = writer.written[-2:]
    return files.index(batch.files[0]), entries_range, by_row_range


@dataclass(frozen=True)
class KeptInput:
    """The labelled rows that one task of the survey has read, or a part of them."""

    folder: Path
    number: int
    table: int
    """Its table's key in `Inputs.tables`."""
    files: Sequence[SourceFile]
    bytes: int
    """In the source, for progress bars."""
    first_row: int
    """The number in its table of the first row that the task has read."""
    first_position: int
    """How many labelled rows of its table precede these."""
    labelled_rows: int
    batches: Sequence[KeptBatch]

    def read(self, advance: Advance) -> Iterator[RecordBatch]:
        for file_index, entries_range, by_row_range in self.batches:
            entries, by_row = read_spilled(self.folder, [entries_range, by_row_range])
            lists = zip(entries.column_names, entries.columns, strict=True)
            columns = {name: pl.Series(column.chunk(0).values) for name, column in lists}
            file_of_row, lines, rows, *index_arrays = map(np.asarray, by_row.columns)
            indices = dict(zip(by_row.column_names[3:], index_arrays, strict=True))
            files = self.files[file_index : file_index + int(file_of_row[-1]) + 1]
            yield RecordBatch(files, columns, lines, rows + self.first_row, indices, file_of_row)
            advance(self.bytes // len(self.batches))

    def remove(self) -> None:
        for _, (file_name, _, _), _ in self.batches:
            remove(self.folder / file_name)
