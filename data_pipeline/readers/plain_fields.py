"""Read unquoted fields as 64-bit keys, so that a block's distinct values are found without making a string a cell.

A field of up to 8 bytes is its own key. That of a longer one holds LONG, its size and where it starts.
To measure Polars on the same blocks, raise `text.MIN_SCANNED_BYTES` above the file's size.
"""

from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros

from data_pipeline.kernel_cache import cached_kernel
from data_pipeline.readers.record_batch import Block

MASKS = np.array([(1 << 8 * size) - 1 for size in range(9)], dtype=np.uint64)
"""MASKS[n] keeps n bytes of a word."""
LONG = np.uint64(0xFF << 56)
"""No UTF-8 text holds this byte."""
MAX_FIELD_BYTES = (1 << 24) - 1
MAX_BLOCK_BYTES = (1 << 31) - 1
MAX_INLINE_BYTES = 12
"""Arrow's string view holds a text of this size within itself."""
NEWLINE = ord("\n")
EMPTY = np.uint32(0xFFFFFFFF)
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
kernel: Any = cached_kernel(nogil=True)


def parse_plain(data: bytes, separator: str, lines: np.ndarray, width: int) -> Block | None:
    """None unless every line is a full row without quotes. A column of short fields is dictionary-encoded."""
    if width < 2 or not 8 <= len(data) <= MAX_BLOCK_BYTES or not separator.isascii():
        return None
    if b'"' in data or b"\0" in data:
        return None
    text = np.frombuffer(data, np.uint8)
    words = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
    keys = np.empty((width, len(lines)), np.uint64)
    is_long = np.zeros(width, bool)
    if not _split_fields(text, words, np.uint8(ord(separator)), keys, is_long):
        return None
    block = Block({}, {}, lines)
    indices = np.empty(len(lines), np.uint32)
    for i, entries in enumerate(keys):
        if not is_long[i]:
            entries = entries[: _dictionary_encode(entries, indices)]
            block.indices[str(i)] = indices.astype(np.min_scalar_type(len(entries)))
        buffers = [np.packbits(entries != 0, bitorder="little"), _views(text, entries), data if is_long[i] else b""]
        strings = pa.Array.from_buffers(pa.string_view(), len(entries), list(map(pa.py_buffer, buffers)))
        block.columns[str(i)] = pl.Series(strings)
    return block


@kernel
def _split_fields(text: Any, words: Any, separator: Any, keys: Any, is_long: Any) -> bool:
    """Fill `keys` (width, rows), and mark the columns that have long fields. Returns False at a ragged row.

    words: the 8 bytes from each offset in the text.
    """
    width, rows = keys.shape
    last_word = len(words) - 1
    start = row = column = 0
    for first in range(0, len(text), 64):
        ends = np.uint64(0)  # a bit for each byte that ends a field, from a loop that is vectorised
        for i in range(min(64, len(text) - first)):
            byte = text[np.uintp(first + i)]
            ends |= np.uint64((byte == separator) | (byte == NEWLINE)) << np.uint64(i)
        while ends:
            end = first + np.intp(trailing_zeros(ends))  # type: ignore[call-arg]
            ends &= ends - np.uint64(1)
            size = end - start
            ends_row = text[np.uintp(end)] == NEWLINE
            if row == rows or ends_row != (column == width - 1) or size > MAX_FIELD_BYTES:
                return False
            if size > 8:
                key = LONG | np.uint64(size << 32 | start)
                is_long[column] = True
            elif start <= last_word:
                key = words[np.uintp(start)] & MASKS[np.uintp(size)]
            else:
                key = words[last_word] >> np.uint64(8 * (start - last_word)) & MASKS[size]
            keys[np.uintp(column), np.uintp(row)] = key  # an unsigned index is not tested for its sign
            start = end + 1
            row += ends_row
            column = 0 if ends_row else column + 1
    return row == rows and start == len(text)


@kernel
def _dictionary_encode(keys: Any, indices: Any) -> Any:
    """Fill in each row's index. The distinct keys are moved to the front, and their number is returned.

    It uses a hash table with linear probing, which is at most half full.
    """
    table = np.full(2 * len(keys), EMPTY)
    size = np.uint64(len(table))
    count = np.uint32(0)
    for row, key in enumerate(keys):
        slot = (key * HASH_MULTIPLIER >> np.uint64(32)) * size >> np.uint64(32)
        while table[slot] != EMPTY and keys[table[slot]] != key:
            slot = (slot + np.uint64(1)) % size
        if table[slot] == EMPTY:
            table[slot] = count
            keys[count] = key
            count += np.uint32(1)
        indices[row] = table[slot]
    return count


@kernel
def _views(text: Any, keys: Any) -> Any:
    """Arrow's string views: a size, and then the text itself, or its first 4 bytes and where it starts."""
    views = np.zeros((len(keys), 4), np.uint32)
    view_bytes = views.view(np.uint8)
    for i, key in enumerate(keys):
        if key < LONG:
            views[i, 0] = 8 - np.intp(leading_zeros(key)) // 8  # type: ignore[call-arg]
            views[i, 1] = key
            views[i, 2] = key >> np.uint64(32)
            continue
        size, start = divmod(np.intp(key - LONG), 1 << 32)
        views[i, 0] = size
        views[i, 3] = start
        for offset in range(MAX_INLINE_BYTES if size <= MAX_INLINE_BYTES else 4):
            view_bytes[i, 4 + offset] = text[start + offset] if offset < size else 0
    return views
