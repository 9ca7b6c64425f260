"""Many files as one stream of record batches, with columns matched by name."""

from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from data_pipeline.errors import InputError
from data_pipeline.options import ReadOptions
from data_pipeline.progress import log, progress_bar, warn
from data_pipeline.readers.formats.columnar import ColumnarReader
from data_pipeline.readers.formats.file_reader import FileReader, match_name
from data_pipeline.readers.formats.json_lines import JsonLinesReader
from data_pipeline.readers.formats.workbook import WorkbookReader
from data_pipeline.readers.layout import Expected
from data_pipeline.readers.record_batch import CellWarnings, RecordBatch
from data_pipeline.readers.source_file import FileRange, TableVersion
from data_pipeline.readers.sources import find_files
from data_pipeline.readers.text import DelimitedReader
from data_pipeline.storage.locations import ask_each

READERS: dict[str, type[FileReader]] = {
    "text": DelimitedReader,
    "json lines": JsonLinesReader,
    "workbook": WorkbookReader,
    **dict.fromkeys(("parquet", "arrow", "arrow stream", "delta", "iceberg"), ColumnarReader),
}
"""The reader for each `SourceFile.kind`."""
CRITEO_COLUMNS = ("label", *(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27)))
MAX_JOINED_CELLS = 1 << 21
"""A record batch costs about a millisecond for each column, however short. So small files are joined up to this."""


class FileSplit(NamedTuple):
    """A part of a source file that can be read on its own."""

    file: FileReader
    within: FileRange | None
    """The split's range, or None for the whole file."""
    bytes: int

    @classmethod
    def whole(cls, file: FileReader) -> "FileSplit":
        return cls(file, None, file.source.size)


class Table:
    """The rows of several files, whose columns may differ in their order, their letter case and their presence."""

    def __init__(self, sources: Sequence[str | Path], options: ReadOptions, expected: Expected) -> None:
        if options.format == "criteo":
            expected = Expected(CRITEO_COLUMNS, CRITEO_COLUMNS, "label")
        elif options.columns:
            expected = replace(expected, names=options.columns, positional=options.columns)
        found = find_files(sources)
        files = ask_each(lambda file: READERS[file.kind](file, options, expected), found, found[-1].path)
        self.files = [file for file in files if not file.is_empty] or files[:1]
        is_one_file = len(files) == 1 and not files[0].source.table
        self.name = str(files[0].path) if is_one_file else " ".join(map(str, sources))
        for version in self.versions:
            log.info(f"{version.table}: reading version {version.version} of this {version.format} table.")
        self.warnings = CellWarnings()
        """The warnings are reported when the last record batch has been read."""
        self.copied_types: dict[str, pa.DataType] = {}
        """The types of the columns that are copied beside predictions, once `file_splits.find_types` has run."""

    @property
    def versions(self) -> list[TableVersion]:
        """The versions of the lake tables among the sources."""
        return list(dict.fromkeys(file.source.table for file in self.files if file.source.table))

    @cached_property
    def names(self) -> list[str]:
        """The columns of all files, each as the first that has it spells it."""
        first = self.files[0]
        names = dict.fromkeys(first.names)
        for file in self.files[1:]:
            if file.has_header:
                names |= dict.fromkeys(name for name in file.names if match_name(name, names) is None)
        return list(names)

    @property
    def incidental(self) -> set[str]:
        """The `key=value` folders that the user has spelt out and that all files share, such as run=3."""
        first = self.files[0]
        return {
            key
            for key in first.source.outer_keys.difference(first.own_names)
            if all(file.source.partition.get(key, "") == first.source.partition[key] for file in self.files)
        }

    @property
    def unreadable(self) -> dict[str, str]:
        """The columns that cannot be read in some file, each with its type there."""
        return {self.find(name): kind for file in self.files for name, kind in file.unreadable.items() if name}

    @property
    def zones(self) -> dict[str, str]:
        """The zone that each column's type names, in the first file in which it names one."""
        types = [(name, kind) for file in self.files[::-1] for name, kind in file.types.items() if name]
        return {self.find(name): kind.tz for name, kind in types if getattr(kind, "tz", None)}

    def find(self, name: str) -> str:
        """The table's spelling of a column's name."""
        return match_name(name, self.names) or self.files[0].find(name)

    def require(self, names: Sequence[str], in_every_file: Collection[str] = ()) -> None:
        """Raise an error unless the table has these columns. One that only some files have is missing in the others."""
        for file in self.files:
            own_names = set(file.names)
            file.lacking = {name for name in names if match_name(name, own_names) is None}
            is_unrelated = not file.has_header or file.lacking.issuperset(names)
            for name in filter(file.lacking.__contains__, names):
                # JSON Lines leaves out the key of a missing value, so a short file may lack a column altogether.
                is_known = file.source.kind == "json lines" or match_name(name, self.names)
                if is_unrelated or name in in_every_file or not is_known:
                    file.find(name)
        for name in names:
            without = [file.path for file in self.files if name in file.lacking]
            if without:
                share = f"{len(without):,} of {len(self.files):,} file(s), such as {without[0]}"
                warn(f"column {name!r} is not in {share}. It counts as missing there.", name)

    def record_batches(self, names: Sequence[str], activity: str) -> Generator[RecordBatch, None, None]:
        """The named columns, under the names given, while a progress bar shows `activity`."""
        splits = [FileSplit.whole(file) for file in self.files]
        has_rows = False
        with progress_bar(activity, sum(split.bytes for split in splits), unit="B", unit_scale=True) as bar:
            for batch in read_splits(splits, names, bar.update, self.warnings):
                has_rows = True
                yield batch
        if not has_rows:
            raise InputError(f"{self.name} has no rows.")
        self.warnings.report()


def read_splits(
    splits: Iterable[FileSplit],
    names: Sequence[str],
    advance: Callable[[int], object],
    warnings: CellWarnings,
    first_row: int = 0,
) -> Iterator[RecordBatch]:
    """Record batches that are not empty, each of one file. advance: is told of the bytes as they are read."""
    for split in splits:
        bytes_reported = 0
        for batch, bytes_read in split.file.read(names, split.within, first_row, warnings):
            if len(batch):
                yield batch
            first_row += len(batch)
            advance(max(0, bytes_read - bytes_reported))
            bytes_reported = max(bytes_reported, bytes_read)
        advance(max(0, split.bytes - bytes_reported))


def read_joining(
    splits: Iterable[FileSplit], names: Sequence[str], advance: Callable[[int], object], warnings: CellWarnings
) -> Iterator[RecordBatch]:
    """Read file splits as `read_splits` does, but let small files share their record batches.

    It is not for prediction, where a file's other values can decide how a date is read, and other files' must not.
    """
    first_row = 0
    for alike in _small_and_alike(splits):
        files = [split.file for split in alike]
        joined = files[0].read_joined(files, names, first_row) if len(files) > 1 else None
        if joined:
            advance(sum(split.bytes for split in alike))
        for batch in [joined] if joined else read_splits(alike, names, advance, warnings, first_row):
            first_row += len(batch)
            yield batch


def _small_and_alike(splits: Iterable[FileSplit]) -> list[list[FileSplit]]:
    """Runs of files of one form that fit into one record batch. Any other file split is a run of its own."""
    runs: list[list[FileSplit]] = []
    former_form = None
    cells = 0
    for split in splits:
        file = split.file
        is_small = file.form and not split.within
        form = (file.form, file.own_names, file.names, file.lacking, file.aliases) if is_small else None
        cells += file.cells
        if form is None or form != former_form or cells > MAX_JOINED_CELLS:
            runs.append([])
            cells = file.cells
        runs[-1].append(split)
        former_form = form
    return runs
