"""The pieces that the first pass has read, kept for the later ones, so that a source is parsed once."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from data_pipeline.readers.record_batch import RecordBatch
from data_pipeline.readers.sources import SourceFile
from data_pipeline.storage.spills import SpillWriter, read_spilled


def keep(piece: RecordBatch, files: Sequence[SourceFile], writer: SpillWriter) -> list[Any]:
    """Returns what `fetch` needs, as plain JSON values."""
    entries = (x.to_arrow(compat_level=pl.CompatLevel.oldest()) for x in piece.columns.values())
    lists = [pa.LargeListArray.from_arrays([0, len(each)], each) for each in entries]
    by_row = pa.table([piece.lines, piece.rows, *piece.places.values()], names=["", "", *piece.places])
    writer.write(enumerate([pa.table(lists, names=list(piece.columns)), by_row]))
    return [files.index(piece.file), *(extent for _, extent in writer.extents[-2:])]


def fetch(kept: Sequence[Any], files: Sequence[SourceFile], folder: Path, first_row: int) -> Iterator[RecordBatch]:
    for file, *extents in kept:
        entries, by_row = read_spilled(folder, extents)
        columns = {
            name: pl.Series(x.chunk(0).values) for name, x in zip(entries.column_names, entries.columns, strict=True)
        }
        lines, rows, *places = (np.asarray(column) for column in by_row.columns)
        yield RecordBatch(
            files[file], columns, lines, rows + first_row, dict(zip(by_row.column_names[2:], places, strict=True))
        )
