"""Read delimited text in blocks, as columns of strings, with the line of every row."""

import codecs
import io
import re
import unicodedata
from collections.abc import Generator, Iterator
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from data_pipeline.core.errors import InputError, damage
from data_pipeline.readers.cell_warnings import CellWarnings
from data_pipeline.readers.layout import LONGEST_ROW, Layout, as_csv
from data_pipeline.readers.records import Records
from data_pipeline.readers.sources import COMPRESSIONS, Span
from data_pipeline.storage.locations import open_bytes, read_range

BLOCK_CHARACTERS = 1 << 24
CHUNK_BYTES = 1 << 19
LEAST_SCANNED_BYTES = 1 << 23
"""A smaller block would not repay the loading of Numba."""
NEWLINE = ord("\n")


class CutInQuotes(Exception):
    """A span of the file that this names ends inside a value, so the file must be read whole."""


def count_byte(data: bytes, byte: int) -> int:
    """Ten times as quick as `bytes.count`."""
    text = np.frombuffer(data, np.uint8)
    return sum(int(np.count_nonzero(text[i : i + CHUNK_BYTES] == byte)) for i in range(0, len(text), CHUNK_BYTES))


def read_blocks(
    path: Path, encoding: str, span: Span | None = None, first: int | None = None
) -> Generator[tuple[str, int], None, None]:
    """Whole lines of text, with how many of the file's bytes have been read. first: the first block's size."""
    with pa.BufferReader(read_range(path, span.start, span.stop)) if span else open_bytes(path) as raw:
        stream = pa.input_stream(raw, compression=COMPRESSIONS.get(path.suffix.lower()))
        try:
            text = io.TextIOWrapper(stream, encoding=encoding, errors="surrogateescape")
        except LookupError:
            raise InputError(f"--encoding {encoding!r} is not a known encoding.") from None
        try:
            block = text.read(first or BLOCK_CHARACTERS).removeprefix("" if span and span.start else "\ufeff")
            line = span.line if span else 1
            while block:
                line += block.count("\n")
                block += (rest := text.readline(LONGEST_ROW))
                if len(rest) == LONGEST_ROW and not rest.endswith("\n"):
                    raise InputError(
                        f"{path}, line {line}: this line is longer than the limit of {LONGEST_ROW:,} characters. "
                        "Is the file a table with a row on each line?"
                    )
                line += rest.endswith("\n")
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


def _blocks(path: Path, encoding: str, span: Span | None) -> Iterator[tuple[str | bytes, int]]:
    """As `read_blocks`. A span that decoding would not change stays bytes."""
    if span and codecs.lookup(encoding).name == "utf-8":
        data = read_range(path, span.start, span.stop)
        if data.isascii() and data.endswith(b"\n") and not any(each in data for each in (b"\r", b'"')):
            return iter([(data, len(data))])
    return read_blocks(path, encoding, span)


def read_text(
    path: Path, layout: Layout, encoding: str, span: Span | None, oddities: CellWarnings
) -> Iterator[tuple[dict[str, pl.Series], dict[str, np.ndarray], np.ndarray, int]]:
    """Columns '0', '1', ... and places, as a `RecordBatch` has them; each row's line; and the bytes read so far."""
    line, unfinished, separator = span.line if span else 1, "", layout.separator
    for block, position in _blocks(path, encoding, span):
        if isinstance(block, bytes) and line >= layout.first_line and len(separator) == 1:
            data = block
        else:
            text = block.decode() if isinstance(block, bytes) else block
            *above, text = text.split("\n", max(0, layout.first_line - line))
            line += len(above)
            text, plain = as_csv(text, separator)
            layout, data = replace(layout, separator=plain), checked_bytes(path, unfinished + text, line, encoding)
        count = count_byte(data, NEWLINE)
        (columns, places), lines, unfinished = _parse_short(data, count, layout), np.arange(line, line + count), ""
        if not columns:
            if (frame := _parse_regular(data, count, layout)) is None:
                frame, lines, unfinished = _parse_irregular(
                    Records(path, data.decode(), line, layout, oddities, last=False), layout
                )
            columns = frame.to_dict()
        if b" " in data or b'"' in data or not data.isascii() or (b"\t" in data and layout.separator != "\t"):
            columns = _stripped(columns)
        line += count - unfinished.count("\n")
        yield columns, places, lines, position
        if len(unfinished) > LONGEST_ROW:
            raise InputError(f"{path}, line {line}: a quote is not closed within {LONGEST_ROW:,} characters.")
    if unfinished and span and not span.last:
        raise CutInQuotes(str(path))
    if unfinished:
        frame, lines, _ = _parse_irregular(Records(path, unfinished, line, layout, oddities, last=True), layout)
        yield _stripped(frame.to_dict()), {}, lines, position


def _schema(layout: Layout) -> dict[str, pl.DataType]:
    return {str(i): pl.String() for i in range(len(layout.names))}


def _stripped(columns: dict[str, pl.Series]) -> dict[str, pl.Series]:
    """All in one call, since a call takes longer than a short column does."""
    text, sizes = pl.concat(columns.values()).str.strip_chars().replace("", None), list(map(len, columns.values()))
    return {
        name: text.slice(end - size, size) for name, size, end in zip(columns, sizes, accumulate(sizes), strict=True)
    }


def _parse_short(data: bytes, count: int, layout: Layout) -> tuple[dict[str, pl.Series], dict[str, np.ndarray]]:
    """Empty for a block that `short_columns` leaves alone."""
    if len(data) < LEAST_SCANNED_BYTES:
        return {}, {}
    from data_pipeline.readers.short_fields import short_columns

    if (short := short_columns(data, layout.separator, count, len(layout.names))) is None:
        return {}, {}
    columns = {str(i): values for i, (values, _) in short.items()}
    if long := [i for i in range(len(layout.names)) if i not in short]:
        columns |= pl.read_csv(
            data, has_header=False, separator=layout.separator, schema=_schema(layout), columns=long
        ).to_dict()
    return columns, {str(i): places for i, (_, places) in short.items()}


def _is_well_quoted(data: bytes, separator: str) -> bool:
    """Whether each field that starts with a quote ends with it. Polars would drop the quotes of `"a" b "c"`."""
    separator = re.escape(separator)
    field = f'(?:"(?:[^"\n]|"")*"|[^"{separator}\n][^{separator}\n]*)?'
    block = pa.array([data], pa.large_binary())
    return pc.match_substring_regex(block, f"^(?:{field}[{separator}\n])*$")[0].as_py()


def _parse_regular(data: bytes, count: int, layout: Layout) -> pl.DataFrame | None:
    """Polars's reading of a block in which every line is one full row, or None for any other block."""
    separator, quoted = layout.separator, b'"' in data
    if not data or (quoted and b' "' in data and (f'{separator} "'.encode() in data or b'  "' in data)):
        return None
    if quoted and not _is_well_quoted(data, separator):
        return None
    try:
        frame = pl.read_csv(data, has_header=False, separator=separator, schema=_schema(layout))
    except pl.exceptions.PolarsError:
        return None
    # Polars refuses long rows but pads short ones, which only the number of separators gives away.
    between = count_byte(data, ord(separator))
    if quoted:
        between -= sum(frame.select(pl.all().str.count_matches(separator, literal=True).sum()).row(0))
    return frame if frame.height == count and between == count * (frame.width - 1) else None


def _parse_irregular(records: Records, layout: Layout) -> tuple[pl.DataFrame, np.ndarray, str]:
    """The rows and their lines. Also returns a last, unfinished record."""
    frames, rows, lines = [], [], []
    for cells, line in records:
        rows.append([cell or None for cell in cells])
        lines.append(line)
        if len(rows) * len(cells) > 1 << 19:  # Python strings take ten times the room of a frame
            frames.append(pl.DataFrame(rows, schema=_schema(layout), orient="row"))
            rows = []
    frames.append(pl.DataFrame(rows, schema=_schema(layout), orient="row"))
    return pl.concat(frames), np.array(lines, dtype=np.int64), records.unfinished
