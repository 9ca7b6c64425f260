"""Many files as one stream of record batches, with columns matched by name."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from data_pipeline.errors import InputError, listing, suggestion, unreadable
from data_pipeline.options import ReadOptions
from data_pipeline.progress import log, progress_bar, warn
from data_pipeline.readers.formats.columnar import OPENERS, ColumnarReader
from data_pipeline.readers.formats.file_reader import FileReader
from data_pipeline.readers.formats.json_lines import JsonLinesReader
from data_pipeline.readers.formats.workbook import WorkbookReader
from data_pipeline.readers.layout import Expected
from data_pipeline.readers.record_batch import Block, CellWarnings, RecordBatch
from data_pipeline.readers.source_file import FileRange, SourceFile, TableVersion
from data_pipeline.readers.sources import find_files
from data_pipeline.readers.text import DelimitedReader
from data_pipeline.storage.locations import ask_each

READERS: dict[str, type[FileReader]] = {
    "text": DelimitedReader,
    "json lines": JsonLinesReader,
    "workbook": WorkbookReader,
    **dict.fromkeys(OPENERS, ColumnarReader),
}
"""The reader for each `SourceFile.kind`."""
CRITEO_COLUMNS = ("label", *(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27)))
TOTALS = re.compile(r"(?i)(grand |sub)?totals?:?")
MAX_JOINED_CELLS = 1 << 21
"""A record batch costs about a millisecond for each column, however short. So small files are joined up to this."""


def match_name(name: str, names: Collection[str]) -> str | None:
    """The one of `names` that is `name`, exactly or else in another letter case."""
    if name in names:
        return name
    key = unicodedata.normalize("NFC", name).strip().casefold()
    matches = [known for known in names if unicodedata.normalize("NFC", known).casefold() == key]
    return matches[0] if len(matches) == 1 else None


class OpenFile:
    """A source file whose columns are known."""

    def __init__(self, source: SourceFile, options: ReadOptions, expected: Expected) -> None:
        self.source = source
        self.path = source.path
        self.encoding = options.encoding
        self.aliases: dict[str, str] = {}
        """Other names under which its columns may be asked for."""
        self.lacking: set[str] = set()
        """Columns of the table that this file does not have. They are missing in its rows."""
        self.reader = READERS[source.kind](source, options, expected)
        self.layout = self.reader.layout
        if self.layout and self.layout.title_lines:
            log.warning(f"{self.path}: took the first {self.layout.title_lines} line(s) for a title.")
        self.has_header = self.layout is None or self.layout.has_header
        self.own_names = self.reader.names
        """The columns in the file itself, in order. One without a name is ''."""
        from_path = [key for key in source.partition if match_name(key, self.own_names) is None]
        self.names = [name for name in self.own_names if name] + from_path
        """The columns that can be asked for."""
        self._refuse_repeated_names()

    def find(self, name: str) -> str:
        """The file's spelling of a column's name."""
        found = match_name(self.aliases.get(name, name), self.names)
        if found is not None:
            return found
        if not self.has_header:
            raise InputError(
                f"{self.path} has no column {name!r}. It seems to have no header, so its columns are "
                f"{self.names[0]!r} to {self.names[-1]!r}. Name them with --columns, or pass --header yes."
            )
        hint = " If another character separates the fields, pass --separator." if len(self.names) == 1 else ""
        raise InputError(f"{self.path} has no column {name!r}. {suggestion(name, self.names)}{hint}")

    def read(
        self, names: Sequence[str], within: FileRange | None, first_row: int, warnings: CellWarnings
    ) -> Iterator[tuple[RecordBatch, int]]:
        """Record batches, which may be empty, and the bytes read so far. first_row: counted in the whole table."""
        places = self._places(names)
        for block in self.reader.blocks(_own_positions(places), within, warnings):
            yield self._select([self.source], block, first_row, places), block.bytes_read
            first_row += len(block.lines)

    @property
    def form(self) -> Any:
        """A key that is equal for small files that can be read as one, and None for any other."""
        return self.reader.form and (self.reader.form, self.own_names, self.names, self.lacking, self.aliases)

    def read_joined(self, files: Sequence["OpenFile"], names: Sequence[str], first_row: int) -> RecordBatch | None:
        """Files of this one's form, or None if they have to be read one by one."""
        places = self._places(names)
        block = self.reader.joined([file.reader for file in files], _own_positions(places))
        return block and self._select([file.source for file in files], block, first_row, places)

    def _places(self, names: Sequence[str]) -> dict[str, int | str | None]:
        """Each column's position in the file, or the key of its folder, or None if it is lacking."""
        spellings = {name: None if name in self.lacking else self.find(name) for name in names}
        for spelling in self.reader.unreadable.keys() & spellings.values():
            raise unreadable(self.path, spelling, self.reader.unreadable[spelling])
        positions: dict[str | None, int] = {name: i for i, name in enumerate(self.own_names)}
        return {name: positions.get(spelling, spelling) for name, spelling in spellings.items()}

    def _select(
        self, files: list[SourceFile], block: Block, first_row: int, places: dict[str, int | str | None]
    ) -> RecordBatch:
        """The columns that were asked for, under the names by which they were asked for."""
        rows = np.arange(first_row, first_row + len(block.lines))
        whole = RecordBatch(files, block.columns, block.lines, rows, block.indices, block.file_of_row)
        if self.layout and len(rows):
            self._refuse_other_rows(whole)
        columns = {}
        indices = {}
        for name, place in places.items():
            if isinstance(place, int):
                columns[name] = block.columns[str(place)]
                if str(place) in block.indices:
                    indices[name] = block.indices[str(place)]
            else:
                of_files = pl.Series([file.partition[place] if place else None for file in files], dtype=pl.String)
                columns[name] = of_files.gather(whole.file_indices())
        return replace(whole, columns=columns, indices=indices)

    def _refuse_repeated_names(self) -> None:
        repeated = [name for name, count in Counter(self.names).items() if count > 1]
        if repeated:
            line = f", line {self.layout.first_line - 1}" if self.layout else ""
            raise InputError(f"{self.path}{line}: duplicate column name {listing(repeated)}. Give each its own name.")

    def _refuse_other_rows(self, batch: RecordBatch) -> None:
        """Stop at a repeated header or a row of totals, which would turn columns of numbers into text."""

        def holds(column: str, text: str) -> np.ndarray:
            return batch.by_row(column, batch.columns[column].eq_missing(text).to_numpy())

        named = [(str(i), name) for i, name in enumerate(self.own_names) if name and not name.isdigit()][:4]
        if self.has_header and len(named) > 1:
            is_header = np.logical_and.reduce([holds(column, name) for column, name in named])
            if is_header.any():
                location = batch.location(int(is_header.argmax()))
                raise InputError(f"{location}: the header is repeated. Remove that line.")
        file_of_row = batch.file_indices()
        last_rows = np.flatnonzero(np.diff(file_of_row, append=-1)).tolist()
        for row, last in zip(last_rows, batch.row_text("0").gather(last_rows).fill_null(""), strict=True):
            if TOTALS.fullmatch(last):
                alike = holds("0", last)[file_of_row == file_of_row[row]]
                if alike.sum() == 1 < len(alike):
                    raise InputError(f"{batch.location(row)}: {last!r} starts a row of totals. Remove it.")


def _own_positions(places: dict[str, int | str | None]) -> list[int]:
    return sorted({place for place in places.values() if isinstance(place, int)})


class FileSplit(NamedTuple):
    """A part of a source file that can be read on its own."""

    file: OpenFile
    within: FileRange | None
    """The split's range, or None for the whole file."""
    bytes: int

    @classmethod
    def whole(cls, file: OpenFile) -> "FileSplit":
        return cls(file, None, file.source.size)


class Table:
    """The rows of several files, whose columns may differ in their order, their letter case and their presence."""

    def __init__(self, sources: Sequence[str | Path], options: ReadOptions, expected: Expected) -> None:
        if options.format == "criteo":
            expected = Expected(CRITEO_COLUMNS, CRITEO_COLUMNS, "label")
        elif options.columns:
            expected = replace(expected, names=options.columns, positional=options.columns)
        found = find_files(sources)
        files = ask_each(lambda file: OpenFile(file, options, expected), found, found[-1].path)
        self.files = [file for file in files if not file.reader.is_empty] or files[:1]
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
        return {self.find(name): kind for file in self.files for name, kind in file.reader.unreadable.items() if name}

    @property
    def zones(self) -> dict[str, str]:
        """The zone that each column's type names, in the first file in which it names one."""
        types = [(name, kind) for file in self.files[::-1] for name, kind in file.reader.types.items() if name]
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
        form = None if split.within else split.file.form
        cells += split.file.reader.cells
        if form is None or form != former_form or cells > MAX_JOINED_CELLS:
            runs.append([])
            cells = split.file.reader.cells
        runs[-1].append(split)
        former_form = form
    return runs
