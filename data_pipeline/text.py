"""Read delimited text in blocks, as columns of strings, with the line of every row."""

import csv
import io
import unicodedata
from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa

from data_pipeline.errors import InputError, damage
from data_pipeline.layout import Layout, as_csv
from data_pipeline.locations import open_bytes, read_range
from data_pipeline.sources import COMPRESSIONS, Span

BLOCK_CHARACTERS = 1 << 24


class CutInQuotes(Exception):
    """A span of the file that this names ends inside a value, so the file must be read whole."""


def read_blocks(path: Path, encoding: str, span: Span | None = None) -> Generator[tuple[str, int], None, None]:
    """Whole lines of text, with how many of the file's bytes have been read."""
    with pa.BufferReader(read_range(path, span.start, span.stop)) if span else open_bytes(path) as raw:
        stream = pa.input_stream(raw, compression=COMPRESSIONS.get(path.suffix.lower()))
        try:
            text = io.TextIOWrapper(stream, encoding=encoding, errors="surrogateescape")
        except LookupError:
            raise InputError(f"--encoding {encoding!r} is not a known encoding.") from None
        try:
            block = text.read(BLOCK_CHARACTERS).removeprefix("" if span and span.start else "\ufeff")
            while block:
                block += text.readline(BLOCK_CHARACTERS)
                yield block if block.endswith("\n") else block + "\n", raw.tell()
                block = text.read(BLOCK_CHARACTERS)
        except (OSError, UnicodeError) as error:
            raise damage(path, error) from None


def checked_bytes(path: Path, block: str, first_line: int, encoding: str) -> bytes:
    """The block as UTF-8, with accents composed. Bytes that did not decode are reported here, where lines are known."""
    block = unicodedata.normalize("NFC", block)
    try:
        return block.encode()
    except UnicodeEncodeError as error:
        line = first_line + block.count("\n", 0, error.start)
        raise InputError(
            f"{path}, line {line}: this is not {encoding} text. Name its encoding, as in --encoding cp1252 or utf-16."
        ) from None


def read_text(
    path: Path, layout: Layout, encoding: str, span: Span | None
) -> Iterator[tuple[pl.DataFrame, np.ndarray, int]]:
    """Frames with columns '0', '1', ..., the line of each row, and the bytes read so far."""
    line, unfinished, separator = span.line if span else 1, "", layout.separator
    for block, position in read_blocks(path, encoding, span):
        *above, block = block.split("\n", max(0, layout.first_line - line))
        line += len(above)
        block, plain = as_csv(block, separator)
        layout = replace(layout, separator=plain)
        data = checked_bytes(path, unfinished + block, line, encoding)
        count = data.count(b"\n")
        frame, lines, unfinished = _parse_regular(data, count, layout), np.arange(line, line + count), ""
        if frame is None:
            frame, lines, unfinished = _parse_irregular(path, data.decode(), line, layout)
        if b" " in data or b'"' in data or not data.isascii() or (b"\t" in data and layout.separator != "\t"):
            frame = frame.select(pl.all().str.strip_chars().replace("", None))
        line += count - unfinished.count("\n")
        yield frame, lines, position
    if unfinished and span and not span.last:
        raise CutInQuotes(str(path))
    if unfinished:
        raise InputError(f"{path}, line {line}: a quote is never closed. Is the file cut off?")


def _schema(layout: Layout) -> dict[str, pl.DataType]:
    return {str(i): pl.String() for i in range(len(layout.names))}


def _parse_regular(data: bytes, count: int, layout: Layout) -> pl.DataFrame | None:
    """Polars's reading of a block in which every line is one full row, or None for any other block."""
    separator, quoted = layout.separator, b'"' in data
    if not data or (quoted and b' "' in data and (f'{separator} "'.encode() in data or b'  "' in data)):
        return None
    try:
        frame = pl.read_csv(data, has_header=False, separator=separator, schema=_schema(layout))
    except pl.exceptions.PolarsError:
        return None
    # Polars refuses long rows but pads short ones, which only the number of separators gives away.
    between = data.count(separator.encode())
    if quoted:
        between -= sum(frame.select(pl.all().str.count_matches(separator, literal=True).sum()).row(0))
    return frame if frame.height == count and between == count * (frame.width - 1) else None


def _parse_irregular(path: Path, block: str, first_line: int, layout: Layout) -> tuple[pl.DataFrame, np.ndarray, str]:
    """Read blank lines and values that span lines, or name a ragged row. Also returns a last, unfinished record."""
    source = block.split("\n")[:-1]
    reader = csv.reader(
        (f"{text}\n" for text in source), delimiter=layout.separator, skipinitialspace=True, strict=True
    )
    width, done, unfinished = len(layout.names), 0, ""
    frames, rows, lines = [], [], []
    try:
        for cells in reader:
            if len(cells) == width:
                rows.append([cell or None for cell in cells])
                lines.append(first_line + done)
            elif len(cells) > 1 or "".join(cells).strip():
                raise InputError(
                    f"{path}, line {first_line + done}: this row has {len(cells)} fields where {width} are expected. "
                    + ("Is the file cut off?" if len(cells) < width else "Is a separator inside a value not quoted?")
                )
            done = reader.line_num
            if len(rows) * width > 1 << 19:  # Python strings take ten times the room of a frame
                frames.append(pl.DataFrame(rows, schema=_schema(layout), orient="row"))
                rows = []
    except csv.Error as error:
        if "unexpected end of data" not in str(error):
            raise InputError(f"{path}, line {first_line + done}: a quote is misplaced or open ({error}).") from None
        unfinished = "\n".join(source[done:]) + "\n"
    frames.append(pl.DataFrame(rows, schema=_schema(layout), orient="row"))
    return pl.concat(frames), np.array(lines, dtype=np.int64), unfinished
