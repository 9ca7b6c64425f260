"""JSON Lines: one object on each line. Numbers keep their text, as in a CSV file, so a key may change its type."""

import json
from collections.abc import Iterator
from itertools import chain, pairwise
from types import NoneType
from typing import Any

import numpy as np
import polars as pl

from data_pipeline.errors import InputError
from data_pipeline.readers.formats.arrow_cells import tidy_text
from data_pipeline.readers.formats.file_reader import FileReader
from data_pipeline.readers.layout import Expected
from data_pipeline.readers.record_batch import Block, CellWarnings
from data_pipeline.readers.source_file import FileRange
from data_pipeline.readers.text import decoded_blocks

BLOCK_CHARACTERS = 1 << 23
"""Python's objects take ten times the memory of their text."""
BLOCK_CELLS = 1 << 21
MAX_KEYS = 20_000

# Polars and PyArrow both refuse a key whose type changes, and Polars also the NaN that Python writes.
_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=lambda word: None if word == "NaN" else word)
_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))


class JsonLinesReader(FileReader):
    """A reader of JSON Lines. Any line may bring a new key, so finding the columns takes a pass over the file."""

    def find_columns(self, expected: Expected) -> list[str]:
        has_value: dict[str, bool] = {}
        for rows, lines, _ in self._rows(None):
            # Each key with the types of its values, found without a line of Python for each cell.
            kinds = map(type, chain.from_iterable(map(dict.values, rows)))
            for name, kind in dict.fromkeys(zip(chain.from_iterable(rows), kinds, strict=True)):
                has_value[name] = has_value.get(name, False) or kind is not NoneType
                if kind is list and any(_is_nested(row.get(name)) for row in rows):
                    self.unreadable[name] = "lists of lists or of objects"
            if len(has_value) > MAX_KEYS:
                place = f"{self.path}, line {lines[-1]}"
                raise InputError(f"{place}: more than {MAX_KEYS:,} different keys have come, which is the limit.")
        # An object that is null in some rows is not a column beside its own fields.
        prefixes = sorted(f"{name}." for name in has_value)
        objects = {prefix[:-1] for prefix, following in pairwise(prefixes) if following.startswith(prefix)}
        return [name for name in has_value if has_value[name] or name not in objects]

    def blocks(self, wanted: list[int], within: FileRange | None, warnings: CellWarnings) -> Iterator[Block]:
        step = max(1, BLOCK_CELLS // max(1, len(wanted)))
        for rows, lines, bytes_read in self._rows(within):
            for start in range(0, len(rows), step):
                some = slice(start, start + step)
                columns = {str(i): _column(rows[some], self.own_names[i]) for i in wanted}
                yield Block(columns, {}, np.array(lines[some]), bytes_read)

    def _rows(self, within: FileRange | None) -> Iterator[tuple[list[dict[str, Any]], list[int], int]]:
        """Some flattened objects, their lines, and the bytes read so far. A blank line is no row."""
        first_line = within.first_line if within else 1
        for data, bytes_read in decoded_blocks(self.path, self.options.encoding, within, BLOCK_CHARACTERS):
            texts = data.decode().split("\n")[:-1]
            numbered = {line: text for line, text in enumerate(texts, first_line) if text.strip()}
            first_line += len(texts)
            rows = [self._parse(text, line) for line, text in numbered.items()]
            has_tidy_keys = all(name == name.strip() for name in set(chain.from_iterable(rows)))
            yield rows if has_tidy_keys else [_flattened(row, "") for row in rows], list(numbered), bytes_read

    def _parse(self, text: str, line: int) -> dict[str, Any]:
        try:
            row = _DECODER.decode(text)
            if not isinstance(row, dict):
                raise ValueError("it is a bare value")
            return _flattened(row, "") if "{" in text[1:] else row
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise InputError(
                f"{self.path}, line {line}: this is not a whole JSON object ({cause}). JSON Lines has one on each line."
            ) from None


def _is_nested(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(each, list | dict) for each in value)


def _flattened(row: dict[str, Any], prefix: str) -> dict[str, Any]:
    cells: dict[str, Any] = {}
    for key, value in row.items():
        if isinstance(value, dict):
            cells |= _flattened(value, f"{prefix}{key.strip()}.")
        else:
            cells[prefix + key.strip()] = value
    return cells


def _column(rows: list[dict[str, Any]], name: str) -> pl.Series:
    cells = [row.get(name) for row in rows]
    if not set(map(type, cells)) <= {str, NoneType}:
        cells = [value if value is None or isinstance(value, str) else _ENCODER.encode(value) for value in cells]
    try:
        return tidy_text(pl.Series(cells, dtype=pl.String))
    except UnicodeEncodeError:  # half of an emoji, where a program has cut a text short
        return tidy_text(pl.Series([cell and cell.encode(errors="replace").decode() for cell in cells]))
