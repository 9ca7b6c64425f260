"""Read delimited text in blocks, as columns of strings, with the line of every row.

A block goes to the fastest of three parsers that can take it: `plain_fields`, Polars, or `irregular_rows`.
"""

import codecs
import io
import re
import unicodedata
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from data_pipeline.dataset.prefetch import prefetched
from data_pipeline.errors import InputError, damage
from data_pipeline.readers.formats.file_reader import BYTES_OF_A_CELL, FileReader
from data_pipeline.readers.irregular_rows import IrregularRows
from data_pipeline.readers.layout import LONGEST_ROW, Expected, FileLayout, as_csv, find_layout
from data_pipeline.readers.record_batch import Block, CellWarnings
from data_pipeline.readers.source_file import COMPRESSIONS, FileRange
from data_pipeline.storage.locations import open_bytes, read_range

BLOCK_CHARACTERS = 30_000_000
"""Below 32 MiB, glibc keeps the memory of one block for the next."""
START_CHARACTERS = 1 << 20
CHUNK_BYTES = 1 << 19
MIN_SCANNED_BYTES = 1 << 23
"""A smaller block would not repay the loading of Numba."""
NEWLINE = ord("\n")


class CutInQuotes(Exception):
    """A split of the file that this names ends inside a value, so the file must be read whole."""


def count_byte(data: bytes, byte: int) -> int:
    """Ten times as quick as `bytes.count`."""
    text = np.frombuffer(data, np.uint8)
    return sum(int(np.count_nonzero(text[i : i + CHUNK_BYTES] == byte)) for i in range(0, len(text), CHUNK_BYTES))


def read_start(path: Path, encoding: str) -> str:
    """The first lines of a file."""
    with closing(decoded_blocks(path, encoding, None, START_CHARACTERS)) as blocks:
        data, _ = next(blocks, (b"", 0))
    return data.decode()


class DelimitedReader(FileReader):
    layout: FileLayout

    def find_columns(self, expected: Expected) -> list[str]:
        start = read_start(self.path, self.options.encoding)
        self.layout = find_layout(self.path, start, self.options, expected)
        if len(start) < START_CHARACTERS and len(self.layout.separator) == 1:
            self.form = (self.layout.separator, self.layout.has_header)
            self.cells = max(start.count("\n") * len(self.layout.names), len(start) // BYTES_OF_A_CELL)
        return self.layout.names

    def blocks(self, wanted: list[int], within: FileRange | None, warnings: CellWarnings) -> Iterator[Block]:
        line = within.first_line if within else 1
        names = self.layout.names
        separator = self.layout.separator
        unfinished = b""  # the lines of a row that the next block continues
        for data, bytes_read in chain(_raw_blocks(self.path, self.options.encoding, within), [(b"", 0)]):
            is_last = not data
            if is_last and not unfinished:
                return
            if is_last and within and not within.is_last:
                raise CutInQuotes(str(self.path))
            *header_lines, data = data.split(b"\n", max(0, self.layout.first_line - line))
            line += len(header_lines)
            if len(self.layout.separator) > 1:
                text, separator = as_csv(data.decode(), self.layout.separator)
                data = text.encode()
            data = unfinished + data
            line_count = count_byte(data, NEWLINE)
            block = _parse_regular(data, np.arange(line, line + line_count), separator, len(names))
            unfinished = b""
            if block is None:
                *lines, _ = data.decode().split("\n")
                rows = IrregularRows(self.path, lines, line, separator, names, warnings, is_last)
                block = _parse_irregular(rows)
                line_count = rows.taken
                unfinished = "\n".join([*lines[rows.taken :], ""]).encode()
            line += line_count
            yield block._replace(bytes_read=bytes_read)
            if len(unfinished) > LONGEST_ROW:
                raise InputError(f"{self.path}, line {line}: a quote is not closed within {LONGEST_ROW:,} bytes.")

    def joined(self, files: Sequence[Self], wanted: list[int]) -> Block | None:
        """Small files that differ only above their rows. None unless every line is a row."""
        bodies = []
        for file in files:
            blocks = decoded_blocks(file.path, self.options.encoding, None, START_CHARACTERS)
            *_, body = b"".join(block for block, _ in blocks).split(b"\n", file.layout.first_line - 1)
            bodies.append(body)
        rows = [body.count(b"\n") for body in bodies]
        block = _parse_regular(b"".join(bodies), np.arange(sum(rows)), self.layout.separator, len(self.own_names))
        return block and block.of_files([file.layout.first_line for file in files], rows)


def _raw_blocks(path: Path, encoding: str, within: FileRange | None) -> Iterator[tuple[bytes, int]]:
    """The blocks of `decoded_blocks`, except that a range that decoding would not change is one block."""
    if within and codecs.lookup(encoding).name == "utf-8":
        data = read_range(path, within.start, within.stop)
        if data.isascii() and data.endswith(b"\n") and b"\r" not in data and b'"' not in data:
            return iter([(data, len(data))])
    return prefetched(decoded_blocks(path, encoding, within, BLOCK_CHARACTERS))


def decoded_blocks(
    path: Path, encoding: str, within: FileRange | None, characters: int
) -> Generator[tuple[bytes, int], None, None]:
    """Blocks of whole lines of about so many characters, as UTF-8 with accents composed, and the bytes read so far."""
    with pa.BufferReader(read_range(path, within.start, within.stop)) if within else open_bytes(path) as raw:
        stream = pa.input_stream(raw, compression=COMPRESSIONS.get(path.suffix.lower()))
        line = within.first_line if within else 1
        try:
            text = io.TextIOWrapper(stream, encoding=encoding, errors="surrogateescape")
            block = text.read(characters).removeprefix("" if within and within.start else "\ufeff")
            while block:
                rest_of_line = text.readline(LONGEST_ROW)
                if len(rest_of_line) == LONGEST_ROW and not rest_of_line.endswith("\n"):
                    line += block.count("\n")
                    limit = f"the limit of {LONGEST_ROW:,} characters"
                    raise InputError(f"{path}, line {line}: this line is longer than {limit}. Is the file a table?")
                block = unicodedata.normalize("NFC", block + rest_of_line)
                data = (block if block.endswith("\n") else block + "\n").encode()
                line += count_byte(data, NEWLINE)
                yield data, raw.tell()
                block = text.read(characters)
        except LookupError:
            raise InputError(f"--encoding {encoding!r} is not a known encoding.") from None
        except UnicodeEncodeError as error:  # at the bytes that did not decode
            line += block.count("\n", 0, error.start)
            advice = "Name its encoding, as in --encoding cp1252 or utf-16."
            raise InputError(f"{path}, line {line}: this is not {encoding} text. {advice}") from None
        except (OSError, UnicodeError) as error:
            raise damage(path, error) from None


def _stripped(block: Block) -> Block:
    """Strip all columns in one call, since a call takes longer than a short column does."""
    text = pl.concat(block.columns.values()).str.strip_chars().replace("", None)
    start = 0
    for name, column in block.columns.items():
        block.columns[name] = text.slice(start, len(column))
        start += len(column)
    return block


def _is_well_quoted(data: bytes, separator: str) -> bool:
    """Whether each field that starts with a quote ends with it. Polars would drop the quotes of `"a" b "c"`."""
    has_padded_quote = b' "' in data and (f'{separator} "'.encode() in data or b'  "' in data)
    if has_padded_quote:
        return False
    separator = re.escape(separator)
    field = f'(?:"(?:[^"\n]|"")*"|[^"{separator}\n][^{separator}\n]*)?'
    block = pa.array([data], pa.large_binary())
    return pc.match_substring_regex(block, f"^(?:{field}[{separator}\n])*$")[0].as_py()


def _parse_regular(data: bytes, lines: np.ndarray, separator: str, width: int) -> Block | None:
    """A block in which every line is one full row, or None for any other block."""
    block = None
    if len(data) >= MIN_SCANNED_BYTES:
        from data_pipeline.readers.plain_fields import parse_plain

        block = parse_plain(data, separator, lines, width)
    block = block or _parse_with_polars(data, lines, separator, width)
    if data.isascii() and b" " not in data and b'"' not in data and (separator == "\t" or b"\t" not in data):
        return block
    return block and _stripped(block)


def _parse_with_polars(data: bytes, lines: np.ndarray, separator: str, width: int) -> Block | None:
    has_quotes = b'"' in data
    if not data or (has_quotes and not _is_well_quoted(data, separator)):
        return None
    try:
        frame = pl.read_csv(data, has_header=False, separator=separator, schema=_schema(width))
    except pl.exceptions.PolarsError:
        return None
    # Polars refuses long rows but pads short ones, which only the number of separators gives away.
    between_fields = count_byte(data, ord(separator))
    if has_quotes:
        between_fields -= sum(frame.select(pl.all().str.count_matches(separator, literal=True).sum()).row(0))
    if frame.height != len(lines) or between_fields != len(lines) * (width - 1):
        return None
    return Block(frame.to_dict(), {}, lines)


def _parse_irregular(rows: IrregularRows) -> Block:
    """Polars takes the rows of an iterator a few at a time, so they are never all held as Python's strings."""
    frame = pl.DataFrame(iter(rows), _schema(len(rows.names)) | {"line": pl.Int64()}, orient="row")
    return _stripped(Block(frame.drop("line").to_dict(), {}, frame["line"].to_numpy()))


def _schema(width: int) -> dict[str, pl.DataType]:
    return {str(i): pl.String() for i in range(width)}
