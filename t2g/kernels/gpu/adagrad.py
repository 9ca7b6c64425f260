"""Row-wise Adagrad in Triton, for gradients in which a row of the embedding table may come any number of times.

One entry of each row becomes its leader, the others add their gradients to the leader's, and the leader updates the
row. Any entry may win: the sums are in fixed point, and integers add up to the same in any order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from t2g import numerics
from t2g.embeddings.row_optimizers import RowAdagrad, RowGradients

ONE = tl.constexpr(numerics.ONE)
NO_ROW = tl.constexpr(-1)
VALUES_IN_A_BLOCK = 2048
INTERPRETED_ENTRIES = 4096
"""The interpreter pays for each program, whatever its size."""


@triton.jit
def _entries(rows: tl.tensor, entries: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """This program's entries, and their rows of the table."""
    entry = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    return entry, tl.load(rows + entry, mask=entry < entries, other=NO_ROW)


@triton.jit
def _cells(row: tl.tensor, wanted: tl.tensor, WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr) -> tl.tuple:
    """The cells of some rows of a matrix, and their mask."""
    feature = tl.arange(0, PADDED_WIDTH)[None, :]
    return row.to(tl.int64)[:, None] * WIDTH + feature, wanted[:, None] & (feature < WIDTH)


@triton.jit
def _load_fixed(cells: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return (tl.load(cells, mask=mask, other=0.0).to(tl.float32) * ONE).to(tl.int64)


@triton.jit(do_not_specialize=["entries"])
def elect_leaders(rows: tl.tensor, entries: tl.tensor, leaders: tl.tensor, BLOCK: tl.constexpr) -> None:
    entry, row = _entries(rows, entries, BLOCK)
    tl.store(leaders + row, entry, mask=row != NO_ROW)


@triton.jit(do_not_specialize=["entries"])
def add_to_leaders(
    rows: tl.tensor,
    entries: tl.tensor,
    leaders: tl.tensor,
    values: tl.tensor,
    sums: tl.tensor,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    entry, row = _entries(rows, entries, BLOCK)
    leader = tl.load(leaders + row, mask=row != NO_ROW, other=0)
    follows = (row != NO_ROW) & (leader != entry)
    own_cells, mask = _cells(entry, follows, WIDTH, PADDED_WIDTH)
    leaders_cells, _ = _cells(leader, follows, WIDTH, PADDED_WIDTH)
    terms = _load_fixed(values + own_cells, mask)
    tl.atomic_add(sums + leaders_cells, terms, mask=mask & (terms != 0), sem="relaxed")


@triton.jit(do_not_specialize=["entries"])
def update_rows(
    rows: tl.tensor,
    entries: tl.tensor,
    leaders: tl.tensor,
    values: tl.tensor,
    sums: tl.tensor,
    table: tl.tensor,
    table_squares: tl.tensor,
    rate: tl.tensor,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    entry, row = _entries(rows, entries, BLOCK)
    leads = tl.load(leaders + row, mask=row != NO_ROW, other=-1) == entry
    own_cells, mask = _cells(entry, leads, WIDTH, PADDED_WIDTH)
    summed = tl.load(sums + own_cells, mask=mask, other=0) + _load_fixed(values + own_cells, mask)
    gradient = summed.to(tl.float32) * (1.0 / ONE)
    squares = tl.load(table_squares + row, mask=leads, other=1.0) + tl.sum(gradient * gradient, axis=1) / WIDTH
    cells, _ = _cells(row, leads, WIDTH, PADDED_WIDTH)
    updated = tl.load(table + cells, mask=mask, other=0.0) - (rate / tl.sqrt(squares))[:, None] * gradient
    tl.debug_barrier()  # several threads read each sum of squares
    tl.store(table_squares + row, squares, mask=leads)
    tl.store(table + cells, updated, mask=mask)


class KernelAdagrad(RowAdagrad):
    """`RowAdagrad` through the kernels."""

    def __init__(self, table: Tensor, lr: float) -> None:
        super().__init__(table, lr)
        self.leaders = table.new_zeros(len(table), dtype=torch.int32)

    def update(self, table: Tensor, state: dict[str, Tensor], parts: list[RowGradients], rate: float) -> None:
        rows, values = (each.contiguous() for each in RowGradients.joined(parts))
        sums = torch.zeros_like(values, dtype=torch.int64)
        width = table.shape[1]
        padded_width = triton.next_power_of_2(width)
        block = VALUES_IN_A_BLOCK // padded_width if table.is_cuda else INTERPRETED_ENTRIES
        grid = (triton.cdiv(len(rows), block),)
        entries = (rows, len(rows), self.leaders)
        sizes = (block, width, padded_width)
        elect_leaders[grid](*entries, block)
        add_to_leaders[grid](*entries, values, sums, *sizes)
        update_rows[grid](*entries, values, sums, table, state["squares"], rate, *sizes)
