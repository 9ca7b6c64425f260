"""Cut files into file splits, which can be read apart: runs of whole lines, of row groups or of Arrow batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from data_pipeline.readers.formats.columnar import count_row_groups, count_rows
from data_pipeline.readers.source_file import COMPRESSIONS, OF_LINES, FileRange, SourceFile
from data_pipeline.readers.table import FileSplit, OpenFile
from data_pipeline.readers.text import NEWLINE, count_byte
from data_pipeline.storage.locations import ask_each, is_url, read_range

LONGEST_LINE = 1 << 20
"""A boundary moves forward to the next line break. It is left out where none comes within this many bytes."""


def cut_files(
    files: Sequence[OpenFile], split_bytes: int, run: Callable[[list[Any]], Iterable[int]]
) -> list[list[FileSplit]]:
    """Each file's splits. Their lines are counted first, by tasks given to `run`, so that any split can name a line."""
    boundaries = ask_each(lambda file: split_boundaries(file.source, file.encoding, split_bytes), files, files[-1].path)
    tasks = [
        partial(_count_lines, file.source, start, stop)
        for file, own in zip(files, boundaries, strict=True)
        for start, stop in pairwise(own)
    ]
    line_counts = iter(list(run(tasks)))
    return [_cut_file(file, own, line_counts) for file, own in zip(files, boundaries, strict=True)]


def split_boundaries(file: SourceFile, encoding: str, split_bytes: int) -> list[int]:
    """Where a file's splits start, and where the last one ends. Empty for a file that is read whole."""
    count = -(-file.size // split_bytes)
    if count < 2 or file.kind == "workbook":
        return []
    if file.kind not in OF_LINES:
        groups = count_row_groups(file)
        boundaries = {groups * i // count for i in range(count + 1)}
    elif file.path.suffix.lower() in COMPRESSIONS or "\n".encode(encoding) != b"\n":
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
        return count_rows(file, start, stop)
    lines = 0
    step = stop - start if is_url(file.path) else LONGEST_LINE
    for first in range(start, stop, step):
        data = read_range(file.path, first, min(stop, first + step + 1))  # one more, which may follow a carriage return
        lines += count_byte(data[:step], NEWLINE)
        if b"\r" in data:
            lines += data.count(b"\r", 0, step) - data.count(b"\r\n")
    return lines


def _cut_file(file: OpenFile, boundaries: Sequence[int], line_counts: Iterator[int]) -> list[FileSplit]:
    """Cut a file at its `split_boundaries`. It takes one of the line counts for each split."""
    if not boundaries:
        return [FileSplit.whole(file)]
    size = file.source.size
    end = boundaries[-1]
    splits = []
    first_line = 1
    for start, stop in pairwise(boundaries):
        split_bytes = size * stop // end - size * start // end
        splits.append(FileSplit(file, FileRange(start, stop, first_line, is_last=stop == end), split_bytes))
        first_line += next(line_counts)
    return splits


def group_splits(splits: Iterable[FileSplit], split_bytes: int) -> list[list[FileSplit]]:
    """The splits that each task reads. Small files share a task."""
    groups: list[list[FileSplit]] = []
    group_bytes = 0
    for split in splits:
        if not groups or group_bytes + split.bytes > split_bytes:
            groups.append([])
            group_bytes = 0
        groups[-1].append(split)
        group_bytes += split.bytes
    return groups
