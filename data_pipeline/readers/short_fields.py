"""Read fields of up to 8 bytes as integers, so that a block's distinct values are found without making a string a cell.

Polars could read the same blocks, but this saves about a third of the CPU time of a whole `prepare`. On a million rows
of `t2g generate criteo`, on two shared Zen 5 cores, the median was 6.8 CPU-seconds with it and 10.4 without (seven and
six runs; the best were 4.8 and 7.3). To measure without it, raise `text.MIN_SCANNED_BYTES` above the file's size.
"""

from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from numba.cpython.unsafe.numbers import trailing_zeros

from data_pipeline.kernel_cache import cached_kernel

MASKS = np.array([(1 << 8 * size) - 1 for size in range(9)], dtype=np.uint64)
"""MASKS[n] keeps n bytes of a word."""
NEWLINE = np.uint64(ord("\n"))
ONES = np.uint64(0x0101010101010101)
SIGNS = np.uint64(0x8080808080808080)
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
kernel: Any = cached_kernel(nogil=True)


def short_columns(data: bytes, separator: str, rows: int, width: int) -> dict[int, tuple[pl.Series, np.ndarray]] | None:
    """The columns that have only such fields, each as its distinct values and every row's index into those.

    None unless every line is a full row without quotes, and most columns are short. data: `rows` whole lines.
    """
    if width < 2 or len(data) < 8 or not separator.isascii():
        return None
    if not data.endswith(b"\n") or b'"' in data or b"\0" in data:
        return None
    text = np.frombuffer(data, np.uint8)
    words = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
    keys = np.empty((width, rows), np.uint64)
    is_long = np.zeros(width, bool)
    if not _split_fields(text, words, np.uint64(ord(separator)), keys, is_long):
        return None
    columns = {}
    indices = np.empty(rows, np.uint32)
    for i in np.flatnonzero(~is_long).tolist():
        count = _dictionary_encode(keys[i], indices)
        columns[i] = _as_text(keys[i, :count]), indices.astype(np.min_scalar_type(count))
    return columns


@kernel
def _split_fields(text: Any, words: Any, separator: Any, keys: Any, is_long: Any) -> bool:
    """Fill `keys` (width, rows) with each field's first bytes, and mark the columns that have longer fields.

    words: the 8 bytes from each offset in the text. Returns False at a ragged row, or if most columns are long.
    """
    width, rows = keys.shape
    last_word = len(words) - 1
    start = 0
    for row in range(rows):
        for column in range(width):
            if start >= len(text):
                return False
            word = words[start] if start <= last_word else words[last_word] >> np.uint64(8 * (start - last_word))
            # The lowest sign bit that this leaves is that of the first byte that is a separator or a line break.
            separators = word ^ (ONES * separator)
            newlines = word ^ (ONES * NEWLINE)
            signs = (((separators - ONES) & ~separators) | ((newlines - ONES) & ~newlines)) & SIGNS
            size = np.intp(trailing_zeros(signs)) >> 3  # type: ignore[call-arg]
            keys[column, row] = word & MASKS[size]
            end = start + size
            while text[end] != separator and text[end] != NEWLINE:
                end += 1
            if end > start + size and not is_long[column]:
                is_long[column] = True
                if 2 * is_long.sum() > width:
                    return False
            if (text[end] == NEWLINE) != (column == width - 1):
                return False
            start = end + 1
    return start == len(text)


@kernel
def _dictionary_encode(keys: Any, indices: Any) -> int:
    """Fill in each row's index. The distinct keys are moved to the front, and their number is returned.

    It uses a hash table with linear probing, which is built again at four times the size when it is a third full.
    """
    count = 0
    row = 0
    bits = 10
    while row < len(keys):
        bits += 2
        table = np.full(1 << bits, -1, np.int32)
        mask = (1 << bits) - 1
        shift = np.uint64(64 - bits)
        for entry in range(count):
            slot = np.intp(keys[entry] * HASH_MULTIPLIER >> shift)
            while table[slot] >= 0:
                slot = (slot + 1) & mask
            table[slot] = entry
        while row < len(keys) and 3 * count < mask:
            key = keys[row]
            slot = np.intp(key * HASH_MULTIPLIER >> shift)
            while table[slot] >= 0 and keys[table[slot]] != key:
                slot = (slot + 1) & mask
            if table[slot] < 0:
                table[slot] = count
                keys[count] = key
                count += 1
            indices[row] = table[slot]
            row += 1
    return count


def _as_text(keys: np.ndarray) -> pl.Series:
    """Arrow's string view holds a short text within itself: its size, and then its bytes."""
    views = np.zeros((len(keys), 4), "<u4")
    views[:, 0] = np.searchsorted(MASKS, keys)
    views[:, 1:3] = keys.astype("<u8").view("<u4").reshape(-1, 2)
    present = pa.py_buffer(np.packbits(keys != 0, bitorder="little"))
    return pl.Series(pa.Array.from_buffers(pa.string_view(), len(keys), [present, pa.py_buffer(views)]))
