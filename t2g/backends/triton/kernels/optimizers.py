"""Adam on the dense weights, and row-wise Adagrad on the table rows that all workers' messages name.

The table's three kernels run over (blocks of entries, workers). One entry of each row becomes its leader, the others
add their gradients to the leader's, and the leader updates the row. Any entry may win: the sum is the same.
"""

import triton
import triton.language as tl

from t2g.backends.triton.kernels.arithmetic import add_fixed, from_fixed, to_fixed
from t2g.backends.triton.kernels.embedding import NO_ROW
from t2g.backends.triton.kernels.plan import (
    AVERAGING_WEIGHT,
    BATCH_SIZE,
    DENSE_RATE,
    GRAPH_RATE,
    SQUARES_CORRECTION,
    TABLE_RATE,
    read_float,
)


@triton.jit
def _received(
    all_rows: tl.tensor, rows_stride: tl.tensor, own_entries: tl.tensor, ENTRY_BLOCK: tl.constexpr
) -> tl.tuple:
    """This program's entries: their places in their message, their numbers among all messages', and their rows."""
    worker = tl.program_id(1)
    place = tl.program_id(0) * ENTRY_BLOCK + tl.arange(0, ENTRY_BLOCK)
    table_row = tl.load(all_rows + worker.to(tl.int64) * rows_stride + place, mask=place < own_entries, other=NO_ROW)
    return place, worker * own_entries + place, table_row


@triton.jit
def _load_values(
    all_values: tl.tensor, values_stride: tl.tensor, place: tl.tensor, wanted: tl.tensor, PADDED_WIDTH: tl.constexpr
) -> tl.tensor:
    message = all_values + tl.program_id(1).to(tl.int64) * values_stride
    cell = place.to(tl.int64)[:, None] * PADDED_WIDTH + tl.arange(0, PADDED_WIDTH)[None, :]
    return tl.load(message + cell, mask=wanted[:, None], other=0.0)


@triton.jit
def elect_leaders(
    all_rows: tl.tensor, rows_stride: tl.tensor, own_entries: tl.tensor, leaders: tl.tensor, ENTRY_BLOCK: tl.constexpr
) -> None:
    _, entry, table_row = _received(all_rows, rows_stride, own_entries, ENTRY_BLOCK)
    tl.store(leaders + table_row, entry, mask=table_row != NO_ROW)


@triton.jit
def add_to_leaders(
    all_rows: tl.tensor,
    rows_stride: tl.tensor,
    all_values: tl.tensor,
    values_stride: tl.tensor,
    own_entries: tl.tensor,
    leaders: tl.tensor,
    leader_sums: tl.tensor,
    PADDED_WIDTH: tl.constexpr,
    ENTRY_BLOCK: tl.constexpr,
) -> None:
    place, entry, table_row = _received(all_rows, rows_stride, own_entries, ENTRY_BLOCK)
    leader = tl.load(leaders + table_row, mask=table_row != NO_ROW, other=0)
    follows = (table_row != NO_ROW) & (leader != entry)
    values = _load_values(all_values, values_stride, place, follows, PADDED_WIDTH)
    cell = leader.to(tl.int64)[:, None] * PADDED_WIDTH + tl.arange(0, PADDED_WIDTH)[None, :]
    add_fixed(leader_sums + cell, values, follows[:, None])


@triton.jit
def update_rows(
    plan: tl.tensor,
    all_rows: tl.tensor,
    rows_stride: tl.tensor,
    all_values: tl.tensor,
    values_stride: tl.tensor,
    own_entries: tl.tensor,
    leaders: tl.tensor,
    leader_sums: tl.tensor,
    table: tl.tensor,
    table_squares: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    ENTRY_BLOCK: tl.constexpr,
) -> None:
    """As `sparse.RowAdagrad`. It leaves `leader_sums` at zero."""
    place, entry, table_row = _received(all_rows, rows_stride, own_entries, ENTRY_BLOCK)
    leads = tl.load(leaders + table_row, mask=table_row != NO_ROW, other=-1) == entry
    feature = tl.arange(0, PADDED_WIDTH)[None, :]
    sum_cells = leader_sums + entry.to(tl.int64)[:, None] * PADDED_WIDTH + feature
    followers = tl.load(sum_cells, mask=leads[:, None], other=0)
    gradient = from_fixed(followers + to_fixed(_load_values(all_values, values_stride, place, leads, PADDED_WIDTH)))

    squares = tl.load(table_squares + table_row, mask=leads, other=1.0) + tl.sum(gradient * gradient, axis=1) / WIDTH
    cells = table + table_row.to(tl.int64)[:, None] * WIDTH + feature
    is_cell = leads[:, None] & (feature < WIDTH)
    step_size = read_float(plan + TABLE_RATE) / tl.sqrt(squares)
    updated = tl.load(cells, mask=is_cell, other=0.0) - step_size[:, None] * gradient
    tl.debug_barrier()  # several threads read each sum of squares
    tl.store(sum_cells, 0, mask=leads[:, None])
    tl.store(table_squares + table_row, squares, mask=leads)
    tl.store(cells, updated, mask=is_cell)


@triton.jit
def update_weights(
    plan: tl.tensor,
    sums: tl.tensor,
    score_gradients: tl.tensor,
    weights: tl.tensor,
    kernel_weights: tl.tensor,
    averaged_weights: tl.tensor,
    first_moments: tl.tensor,
    second_moments: tl.tensor,
    beta1_rest: tl.tensor,
    beta2_rest: tl.tensor,
    epsilon: tl.tensor,
    FIRST_WEIGHT_SUM: tl.constexpr,
    FIRST_SCORE: tl.constexpr,
    WEIGHTS: tl.constexpr,
    WEIGHT_BLOCK: tl.constexpr,
) -> None:
    """Adam and the running average, on all dense weights as one vector. The graph's scores come last in it.

    beta1_rest, beta2_rest: 1 - beta. kernel_weights: the float32 copy that the other kernels read.
    """
    place = tl.program_id(0) * WEIGHT_BLOCK + tl.arange(0, WEIGHT_BLOCK)
    exists = place < WEIGHTS
    is_score = place >= FIRST_SCORE
    summed = from_fixed(tl.load(sums + FIRST_WEIGHT_SUM + place, mask=exists, other=0))
    by_score = tl.load(score_gradients + place - FIRST_SCORE, mask=exists & is_score, other=0.0)
    gradient = tl.where(is_score, by_score, summed / tl.load(plan + BATCH_SIZE).to(tl.float32))

    first = tl.load(first_moments + place, mask=exists, other=0.0).to(tl.float32)
    second = tl.load(second_moments + place, mask=exists, other=0.0).to(tl.float32)
    first += beta1_rest * (gradient - first)
    second += beta2_rest * (gradient * gradient - second)
    rate = tl.where(is_score, read_float(plan + GRAPH_RATE), read_float(plan + DENSE_RATE))
    change = rate * first / (tl.sqrt(second) * read_float(plan + SQUARES_CORRECTION) + epsilon)
    weight = tl.load(weights + place, mask=exists, other=0.0) - change
    average = tl.load(averaged_weights + place, mask=exists, other=0.0)

    tl.store(first_moments + place, first, mask=exists)
    tl.store(second_moments + place, second, mask=exists)
    tl.store(weights + place, weight, mask=exists)
    tl.store(kernel_weights + place, weight, mask=exists)
    tl.store(averaged_weights + place, average + read_float(plan + AVERAGING_WEIGHT) * (weight - average), mask=exists)
