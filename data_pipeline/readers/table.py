"""Many files as one stream of pieces, with columns matched by name."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from data_pipeline.core.errors import InputError, listing, suggestion
from data_pipeline.core.options import ReadOptions
from data_pipeline.core.progress import log, progress_bar
from data_pipeline.readers.cell_warnings import CellWarnings
from data_pipeline.readers.columnar import column_names, read_columnar
from data_pipeline.readers.layout import Expected, find_layout
from data_pipeline.readers.record_batch import RecordBatch
from data_pipeline.readers.sources import SourceFile, Span, find_files
from data_pipeline.readers.text import checked_bytes, read_blocks, read_text

CRITEO_COLUMNS = ("label", *(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27)))


def match_name(name: str, names: Sequence[str]) -> str | None:
    """The one of `names` that is `name`, exactly or else in another letter case."""
    if name in names:
        return name
    key = unicodedata.normalize("NFC", name).strip().casefold()
    matches = [known for known in names if unicodedata.normalize("NFC", known).casefold() == key]
    return matches[0] if len(matches) == 1 else None


def start_of(file: SourceFile, encoding: str) -> str:
    with closing(read_blocks(file.path, encoding, first=1 << 20)) as blocks:
        return checked_bytes(file.path, next(blocks, ("", 0))[0], 1, encoding).decode()


class OpenFile:
    """A file whose columns are known."""

    def __init__(self, file: SourceFile, options: ReadOptions, expected: Expected) -> None:
        self.file, self.encoding, self.layout = file, options.encoding, None
        self.aliases: dict[str, str] = {}
        """Other names under which its columns may be asked for."""
        if file.kind == "text":
            self.layout = find_layout(file.path, start_of(file, options.encoding), options, expected)
            if self.layout.title_lines:
                log.warning(f"{file.path}: took the first {self.layout.title_lines} line(s) for a title.")
        self.own_names = self.layout.names if self.layout else column_names(file)
        self.has_header = self.layout is None or self.layout.has_header
        self.names = [name for name in self.own_names if name] + [k for k in file.partition if k not in self.own_names]
        if repeated := [name for name, count in Counter(self.names).items() if count > 1]:
            line = f", line {self.layout.first_line - 1}" if self.layout else ""
            raise InputError(f"{file.path}{line}: duplicate column name {listing(repeated)}. Give each its own name.")

    def find(self, name: str) -> str:
        if (found := match_name(self.aliases.get(name, name), self.names)) is not None:
            return found
        if not self.has_header:
            raise InputError(
                f"{self.file.path} has no column {name!r}. It seems to have no header, so its columns are "
                f"{self.names[0]!r} to {self.names[-1]!r}. Name them with --columns, or pass --header yes."
            )
        hint = " If another character separates the fields, pass --separator." if len(self.names) == 1 else ""
        raise InputError(f"{self.file.path} has no column {name!r}. {suggestion(name, self.names)}{hint}")

    def read(
        self, names: Sequence[str], span: Span | None, row: int, oddities: CellWarnings
    ) -> Iterator[tuple[RecordBatch, int]]:
        """Pieces, which may be empty, and the bytes read so far. row: the number of the first in the whole table."""
        own = {name: self.find(name) for name in names}
        index = {name: i for i, name in enumerate(self.own_names)}
        if self.layout:
            blocks = read_text(self.file.path, self.layout, self.encoding, span, oddities)
        else:
            frames = read_columnar(self.file, sorted({index[name] for name in own.values() if name in index}), span)
            blocks = ((frame.to_dict(), {}, lines, position) for frame, lines, position in frames)
        for entries, places, lines, position in blocks:
            whole = RecordBatch(self.file, entries, lines, np.arange(row, row := row + len(lines)), places)
            if self.layout and len(lines):
                self._refuse_other_rows(whole)
            columns = {
                name: entries[str(index[found])]
                if found in index
                else pl.repeat(self.file.partition[found], len(lines), dtype=pl.String, eager=True)
                for name, found in own.items()
            }
            places = {name: places[key] for name, found in own.items() if (key := str(index.get(found))) in places}
            yield replace(whole, columns=columns, places=places), position

    def _refuse_other_rows(self, piece: RecordBatch) -> None:
        """Stop at a repeated header or a row of totals, which would turn columns of numbers into text."""

        def holds(column: str, text: str) -> np.ndarray:
            return piece.by_row(column, piece.columns[column].eq_missing(text).to_numpy())

        named = [(str(i), name) for i, name in enumerate(self.own_names) if name and not name.isdigit()][:4]
        if self.has_header and len(named) > 1 and (again := np.logical_and.reduce([holds(*x) for x in named])).any():
            raise InputError(f"{piece.place(int(again.argmax()))}: the header is repeated. Remove that line.")
        last = piece.row_text("0")[-1] or ""
        if re.fullmatch(r"(?i)(grand |sub)?totals?:?", last) and 1 == holds("0", last).sum() < len(piece):
            raise InputError(f"{piece.place(-1)}: {last!r} starts a row of totals. Remove it.")


class Stretch(NamedTuple):
    file: OpenFile
    span: Span | None
    """None for the whole file."""
    bytes: int


class Table:
    """The rows of several files, which may order and capitalise their columns differently."""

    def __init__(self, sources: Sequence[str | Path], options: ReadOptions, expected: Expected) -> None:
        if options.format == "criteo":
            expected = Expected(CRITEO_COLUMNS, CRITEO_COLUMNS, "label")
        elif options.columns:
            expected = replace(expected, names=options.columns, positional=options.columns)
        self.files = [OpenFile(file, options, expected) for file in find_files(sources)]
        self.name = str(self.files[0].file.path) if len(self.files) == 1 else " ".join(map(str, sources))
        self.oddities = CellWarnings()
        """Reported when the last piece has been read."""

    def require(self, names: Sequence[str]) -> None:
        for file in self.files:
            for name in names:
                file.find(name)

    def record_batches(self, names: Sequence[str], activity: str) -> Generator[RecordBatch, None, None]:
        """The named columns, under the names given, while a progress bar shows `activity`."""
        piece = None
        with progress_bar(activity, sum(file.file.size for file in self.files), unit="B", unit_scale=True) as bar:
            for piece in read_pieces(
                [Stretch(file, None, file.file.size) for file in self.files], names, 0, bar.update, self.oddities
            ):
                yield piece
        if piece is None:
            raise InputError(f"{self.name} has no rows.")
        self.oddities.report()


def read_pieces(
    stretches: Iterable[Stretch],
    names: Sequence[str],
    row: int,
    advance: Callable[[int], object],
    oddities: CellWarnings,
) -> Iterator[RecordBatch]:
    """row: the number of the first row in the whole table. advance: is told of the bytes as they are read."""
    for file, span, size in stretches:
        told = 0
        for piece, position in file.read(names, span, row, oddities):
            if len(piece):
                yield piece
            row += len(piece)
            advance(max(0, position - told))
            told = max(told, position)
        advance(max(0, size - told))
