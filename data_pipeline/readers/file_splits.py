"""Cut files into parts that can be read apart: runs of whole lines, of row groups or of record batches."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path

from data_pipeline.readers.columnar import count_rows, group_count
from data_pipeline.readers.sources import COMPRESSIONS, SourceFile, Span
from data_pipeline.readers.table import OpenFile, Stretch
from data_pipeline.readers.text import NEWLINE, count_byte
from data_pipeline.storage.locations import is_url, read_range

LONGEST_LINE = 1 << 20
"""A cut moves forward to the next line break. It is left out where none comes within this many bytes."""


def cuts(file: SourceFile, encoding: str, part_bytes: int) -> list[int]:
    """Where a file's spans start, and where the last one ends. Empty for a file that is read whole."""
    count = -(-file.size // part_bytes)
    if count < 2 or file.kind == "arrow stream":
        return []
    if file.kind != "text":
        groups = group_count(file)
        found = {groups * i // count for i in range(count + 1)}
    elif file.path.suffix.lower() in COMPRESSIONS or "\n".encode(encoding) != b"\n":
        return []
    else:
        found = {0, file.size, *(_next_line(file.path, file.size * i // count) for i in range(1, count))}
    return sorted(found) if len(found) > 2 else []


def _next_line(path: Path, position: int) -> int:
    ahead = read_range(path, position, position + LONGEST_LINE).find(b"\n")
    return 0 if ahead < 0 else position + ahead + 1


def count_lines(file: SourceFile, start: int, stop: int) -> int:
    """Lines of a text file, which end as Python's universal newlines do, or rows of another kind."""
    if file.kind != "text":
        return count_rows(file, start, stop)
    lines, step = 0, stop - start if is_url(file.path) else LONGEST_LINE
    for first in range(start, stop, step):
        data = read_range(file.path, first, min(stop, first + step + 1))  # one more, which may follow a carriage return
        lines += count_byte(data[:step], NEWLINE)
        lines += data.count(b"\r", 0, step) - data.count(b"\r\n") if b"\r" in data else 0
    return lines


def stretches(file: OpenFile, places: list[int], lines: Iterator[int]) -> Iterator[Stretch]:
    """places: the file's `cuts`. lines: gives `count_lines` of each span in turn."""
    size, line = file.file.size, 1
    if not places:
        yield Stretch(file, None, size)
    for start, stop in pairwise(places):
        share = size * stop // places[-1] - size * start // places[-1]
        yield Stretch(file, Span(start, stop, line, stop == places[-1]), share)
        line += next(lines)


def grouped(pieces: Iterable[Stretch], part_bytes: int) -> list[list[Stretch]]:
    """Small files share a part."""
    parts: list[list[Stretch]] = []
    size = 0
    for piece in pieces:
        if not parts or size + piece.bytes > part_bytes:
            parts.append([])
            size = 0
        parts[-1].append(piece)
        size += piece.bytes
    return parts
