"""A table cut into file splits that are read apart, and the copies of its columns that go beside predictions."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
from pyarrow import types

from data_pipeline.readers.formats.columnar import row_groups
from data_pipeline.readers.formats.file_reader import FileReader
from data_pipeline.readers.record_batch import CellWarnings, RecordBatch
from data_pipeline.readers.source_file import COMPRESSIONS, OF_LINES, FileRange, SourceFile
from data_pipeline.readers.table import FileSplit, Table, read_splits
from data_pipeline.readers.text import NEWLINE, count_byte
from data_pipeline.storage.locations import ask_each, is_url, read_range

LONGEST_LINE = 1 << 20
"""A boundary moves forward to the next line break. It is left out where none comes within this many bytes."""
PARQUET_RATIO = 8
"""About how much larger the rows of a Parquet file would be as text."""
NUMBERS = {pa.int64(): r"^(0|-?[1-9]\d{0,17})$", pa.float64(): r"^-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]\d\d?)?$"}
"""The text that each type holds without a loss. A leading zero, or too many digits, makes an id."""


def cut_files(
    files: Sequence[FileReader], split_bytes: int, run: Callable[[list[Any]], Iterable[int]]
) -> list[list[FileSplit]]:
    """Each file's splits. Their lines are counted first, by tasks given to `run`, so that any split can name a line."""
    boundaries = ask_each(lambda file: _boundaries(file, split_bytes), files, files[-1].path)
    tasks = [
        partial(_count_lines, file.source, start, stop)
        for file, own in zip(files, boundaries, strict=True)
        for start, stop in pairwise(own)
    ]
    line_counts = iter(list(run(tasks)))
    cuts = []
    for file, own in zip(files, boundaries, strict=True):
        splits = []
        first_line = 1
        for start, stop in pairwise(own):
            size = file.source.size * stop // own[-1] - file.source.size * start // own[-1]
            splits.append(FileSplit(file, FileRange(start, stop, first_line, is_last=stop == own[-1]), size))
            first_line += next(line_counts)
        cuts.append(splits or [FileSplit.whole(file)])
    return cuts


def _boundaries(reader: FileReader, split_bytes: int) -> list[int]:
    """Where a file's splits start, and where the last one ends. Empty for a file that is read whole."""
    file = reader.source
    count = -(-file.size * (1 if file.kind in (*OF_LINES, "arrow") else PARQUET_RATIO) // split_bytes)
    if count < 2 or file.kind == "workbook":
        return []
    if file.kind not in OF_LINES:
        with row_groups(file) as groups:
            boundaries = {groups.count * i // count for i in range(count + 1)}
    elif file.path.suffix.lower() in COMPRESSIONS or "\n".encode(reader.options.encoding) != b"\n":
        return []
    else:
        inner = ask_each(lambda i: _next_line_start(file.path, file.size * i // count), range(1, count), file.path)
        boundaries = {0, *inner, file.size}
    return sorted(boundaries) if len(boundaries) > 2 else []


def _next_line_start(path: Path, position: int) -> int:
    distance = read_range(path, position, position + LONGEST_LINE).find(b"\n")
    return 0 if distance < 0 else position + distance + 1


def _count_lines(file: SourceFile, start: int, stop: int, advance: object) -> int:
    """Lines of a text file, which end as Python's universal newlines do, or rows of another kind."""
    if file.kind not in OF_LINES:
        with row_groups(file) as groups:
            assert groups.rows_in is not None
            return sum(map(groups.rows_in, range(start, stop)))
    lines = 0
    step = stop - start if is_url(file.path) else LONGEST_LINE
    for first in range(start, stop, step):
        data = read_range(file.path, first, min(stop, first + step + 1))  # one more, which may follow a carriage return
        lines += count_byte(data[:step], NEWLINE)
        if b"\r" in data:
            lines += data.count(b"\r", 0, step) - data.count(b"\r\n")
    return lines


def group_splits(splits: Iterable[FileSplit], split_bytes: int) -> list[list[FileSplit]]:
    """The splits that each task reads. Small files share a task."""
    groups: list[list[FileSplit]] = []
    group_bytes = 0
    for split in splits:
        if not groups or split.within or group_bytes + split.bytes > split_bytes:
            groups.append([])
            group_bytes = 0
        groups[-1].append(split)
        group_bytes += split.bytes
    return groups


def copied(batch: RecordBatch, table: Table, names: Sequence[str]) -> dict[str, pa.Array]:
    find_types(table, names)
    return {name: _restored(batch, name, table.copied_types[name]) for name in names}


def find_types(table: Table, names: Sequence[str]) -> None:
    """An output has one type for all of a column, so one without a type of its own is read to its end first."""
    stored = {name: _stored_type(table, name) for name in names if name not in table.copied_types}
    possible = {name: list(NUMBERS) for name, kind in stored.items() if kind is None}
    splits = [FileSplit.whole(file) for file in table.files if possible]
    for batch in read_splits(splits, list(possible), lambda _: None, CellWarnings()):
        for name, kinds in possible.items():
            possible[name] = [kind for kind in kinds if batch.text(name).str.contains(NUMBERS[kind]).all()]
        if not any(possible.values()):
            break
    table.copied_types |= {name: kind or [*possible[name], pa.string()][0] for name, kind in stored.items()}


def _stored_type(table: Table, name: str) -> pa.DataType | None:
    """The type of a column that the files agree on. Text stands for any that its cells cannot give back."""
    kinds: list[Any] = [file.types.get(file.find(name)) for file in table.files if name not in file.lacking]
    if kinds and None not in kinds:
        with suppress(pa.ArrowException):
            schemas = [pa.schema({name: kind.value_type if types.is_dictionary(kind) else kind}) for kind in kinds]
            (kind,) = pa.unify_schemas(schemas, promote_options="permissive").types
            is_number = types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind)
            return kind if is_number or types.is_boolean(kind) or types.is_temporal(kind) else pa.string()
    return None


def _restored(batch: RecordBatch, name: str, kind: pa.DataType) -> pa.Array:
    text = batch.row_text(name)
    if types.is_duration(kind):  # whose cells are seconds
        return (text.cast(pl.Float64) * 1e6).round().cast(pl.Duration("us")).to_arrow().cast(kind)
    if types.is_time(kind):
        return text.str.to_time().to_arrow().cast(kind)
    if types.is_date(kind) or (types.is_timestamp(kind) and kind.unit == "s"):  # whose cells may show more digits
        return text.to_arrow().cast(pa.timestamp("ms", getattr(kind, "tz", None))).cast(kind)
    return text.to_arrow().cast(kind)
