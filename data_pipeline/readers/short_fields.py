"""Read fields of up to 8 bytes as integers, so that a log's distinct values are found without making a string a cell.

On Criteo's rows that takes a fraction of the time of parsing the text and then looking for them.
"""

from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from numba.cpython.unsafe.numbers import trailing_zeros

from data_pipeline.core.kernel_cache import cached_kernel

MASKS = np.array([(1 << 8 * size) - 1 for size in range(9)], dtype=np.uint64)
NEWLINE, ONES, SIGNS = np.uint64(ord("\n")), np.uint64(0x0101010101010101), np.uint64(0x8080808080808080)
kernel: Any = cached_kernel(nogil=True)


def short_columns(data: bytes, separator: str, rows: int, width: int) -> dict[int, tuple[pl.Series, np.ndarray]] | None:
    """The columns that have only such fields, each as its distinct values and every row's place in those.

    None unless every line is a full row without quotes, and most columns are short. data: `rows` whole lines.
    """
    if width < 2 or len(data) < 8 or not data.endswith(b"\n") or b'"' in data or b"\0" in data:
        return None
    text, words = np.frombuffer(data, np.uint8), np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
    keys, long, places = np.empty((width, rows), np.uint64), np.zeros(width, bool), np.empty(rows, np.uint32)
    if not separator.isascii() or not _split(text, words, np.uint64(ord(separator)), keys, long):
        return None
    columns = {}
    for i in np.flatnonzero(~long).tolist():
        count = _distinct(keys[i], places)
        columns[i] = _as_text(keys[i, :count]), places.astype(np.min_scalar_type(count))
    return columns


@kernel
def _split(text: Any, words: Any, separator: Any, keys: Any, long: Any) -> bool:
    """Fill `keys` (width, rows) with each field's first bytes, and mark the columns that have longer fields.

    words: the 8 bytes from each place in the text. Returns False at a ragged row, or if most columns are long.
    """
    (width, rows), start, last = keys.shape, 0, len(words) - 1
    for row in range(rows):
        for column in range(width):
            if start >= len(text):
                return False
            word = words[start] if start <= last else words[last] >> np.uint64(8 * (start - last))
            # The lowest sign bit that this leaves is that of the first byte that is a separator or a line break.
            one, two = word ^ (ONES * separator), word ^ (ONES * NEWLINE)
            signs = (((one - ONES) & ~one) | ((two - ONES) & ~two)) & SIGNS
            size = np.intp(trailing_zeros(signs)) >> 3  # type: ignore[call-arg]
            keys[column, row], end = word & MASKS[size], start + size
            while text[end] != separator and text[end] != NEWLINE:
                end += 1
            if end > start + size and not long[column]:
                long[column] = True
                if 2 * long.sum() > width:
                    return False
            if (text[end] == NEWLINE) != (column == width - 1):
                return False
            start = end + 1
    return start == len(text)


@kernel
def _distinct(keys: Any, places: Any) -> int:
    """Fill in each row's place. The distinct keys are moved to the front, and their number is returned."""
    count, row, bits = 0, 0, 10
    while row < len(keys):
        bits += 2
        index, mask, shift = np.full(1 << bits, -1, np.int32), (1 << bits) - 1, np.uint64(64 - bits)
        for entry in range(count):
            at = np.intp(keys[entry] * np.uint64(0x9E3779B97F4A7C15) >> shift)
            while index[at] >= 0:
                at = (at + 1) & mask
            index[at] = entry
        while row < len(keys) and 3 * count < mask:
            key = keys[row]
            at = np.intp(key * np.uint64(0x9E3779B97F4A7C15) >> shift)
            while index[at] >= 0 and keys[index[at]] != key:
                at = (at + 1) & mask
            if index[at] < 0:
                index[at], keys[count] = count, key
                count += 1
            places[row] = index[at]
            row += 1
    return count


def _as_text(keys: np.ndarray) -> pl.Series:
    """Arrow's string view holds a short text within itself: its size, and then its bytes."""
    views = np.zeros((len(keys), 4), "<u4")
    views[:, 0], views[:, 1:3] = np.searchsorted(MASKS, keys), keys.astype("<u8").view("<u4").reshape(-1, 2)
    present = pa.py_buffer(np.packbits(keys != 0, bitorder="little"))
    return pl.Series(pa.Array.from_buffers(pa.string_view(), len(keys), [present, pa.py_buffer(views)]))
