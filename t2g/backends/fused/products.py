"""Products of matrices for Numba, in blocks that are as large as the registers allow."""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils

from t2g.backends.fused.vectors import HAS_AVX512, Code, instruction

TALL_BLOCK = 6
SHORT_BLOCK = 4
"""Rows of a product that are computed together. Every even number from 4 is a sum of these."""
WIDE_BLOCK = 4 if HAS_AVX512 else 1
"""The most vectors that a block can have in each of its rows."""
REGISTER_LANES = 16 if HAS_AVX512 else 8
DOT_ROWS = 4 if HAS_AVX512 else 3
DOT_COLUMNS = 4

Finish = Callable[..., None]
"""Takes a `Code`, a place in the result, the vector that belongs there, and any further arguments of the product."""


def product(finish: Finish, vectors: int = 1) -> Any:
    """C[i, :] = sum_k A[i, k] B[k, :], for so many vectors of columns. The rows are padded to an even number from 4.

    Arguments: C, its start and row step; A, its start, row step and step in k; B, its start and step in k;
    the step between vectors, in C and B; the counts of i and of k; and then those of `finish`.
    """

    def write(code: Code, *arguments: Any) -> None:
        c, c_at, c_row, a, a_at, a_row, a_step, b, b_at, b_step, vector_step, height, depth, *further = arguments
        builder = code.builder

        def block(first_row: Any, rows: int) -> None:
            sums = code.sums(rows * vectors)
            first_left = code.place(code.place(a, a_at), builder.mul(first_row, a_row))
            with cgutils.for_range(builder, depth) as loop:
                left = code.place(first_left, builder.mul(loop.index, a_step))
                right = code.place(code.place(b, b_at), builder.mul(loop.index, b_step))
                loaded = [code.load(code.place(right, vector_step, j)) for j in range(vectors)]
                for i in range(rows):
                    number = code.splat(builder.load(code.place(left, a_row, i)))
                    for j, vector in enumerate(loaded):
                        code.accumulate(sums[i * vectors + j], number, vector)
            corner = code.place(code.place(c, c_at), builder.mul(first_row, c_row))
            for n, each in enumerate(sums):
                i, j = divmod(n, vectors)
                finish(code, code.place(code.place(corner, c_row, i), vector_step, j), builder.load(each), *further)

        tall_rows = _rows_in_tall_blocks(builder, height)
        for first, end, rows in ((cgutils.intp_t(0), tall_rows, TALL_BLOCK), (tall_rows, height, SHORT_BLOCK)):
            with cgutils.for_range_slice(builder, first, end, cgutils.intp_t(rows)) as (first_row, _):
                block(first_row, rows)

    return instruction(types.void, write)


def _rows_in_tall_blocks(builder: Any, height: Any) -> Any:
    """They leave 0, 4 or 8 of the padded rows. Of 2 rows the result is 0 too."""
    number = cgutils.intp_t
    pairs = builder.udiv(builder.add(height, number(1)), number(2))
    short_blocks = builder.urem(builder.mul(pairs, number(2)), number(3))
    rows = builder.sub(builder.mul(pairs, number(2)), builder.mul(short_blocks, number(SHORT_BLOCK)))
    return builder.select(builder.icmp_signed("<", rows, number(0)), number(0), rows)


def _write_dots(code: Code, *arguments: Any) -> None:
    c, c_at, c_row, array, a_at, b_at, width, step, count = arguments
    builder = code.builder
    sums = code.sums(DOT_ROWS * DOT_COLUMNS, REGISTER_LANES)
    with (
        cgutils.for_range_slice(builder, cgutils.intp_t(0), width, cgutils.intp_t(REGISTER_LANES)) as (e, _),
        cgutils.for_range(builder, count) as loop,
    ):
        start = code.place(code.place(array, e), builder.mul(loop.index, step))
        left = [code.load(code.place(code.place(start, a_at), width, i), REGISTER_LANES) for i in range(DOT_ROWS)]
        for j in range(DOT_COLUMNS):
            right = code.load(code.place(code.place(start, b_at), width, j), REGISTER_LANES)
            for i in range(DOT_ROWS):
                code.accumulate(sums[i * DOT_COLUMNS + j], left[i], right)
    for i in range(DOT_ROWS):
        own = sums[i * DOT_COLUMNS : (i + 1) * DOT_COLUMNS]
        code.add(code.place(code.place(c, c_at), c_row, i), code.totals([builder.load(each) for each in own]))


add_dots = instruction(types.void, _write_dots)
"""C[i, j] += sum_n A_n[i, :] . B_n[j, :], for DOT_ROWS values of i and DOT_COLUMNS of j.

Arguments: C, its start and row step; the array of all A and B; the starts of A_0 and B_0; the length of their rows;
the step from one matrix to the next; the count of n.
"""
