"""From codes and numbers to nodes, and from the nodes' gradients back to table rows.

A program takes one tile and a group of nodes. A node is the table row of its own entry, plus number * slope + offset.
A list's node also gets the sum of its n values' rows, over the root of n. Their entries are `first_values[node]` up to
`first_values[node + 1]`.
"""

import triton
import triton.language as tl

from data_pipeline.dataset import schema
from t2g.backends.triton.kernels.arithmetic import TILE, add_fixed, count_overflows, operand, product, random_bits
from t2g.backends.triton.kernels.plan import (
    BATCH_START,
    DROPOUT_KEY,
    FIRST_ROW,
    LOSS,
    OVERFLOWS,
    PROBE_LOSSES,
    describe_tile,
)

MISSING = tl.constexpr(schema.MISSING)
RARE = tl.constexpr(schema.RARE)
NO_ROW = tl.constexpr(-1)


@triton.jit
def _load_numbers(
    numbers: tl.tensor,
    number_places: tl.tensor,
    input_row: tl.tensor,
    node: tl.tensor,
    present: tl.tensor,
    NODES: tl.constexpr,
    NUMBERS: tl.constexpr,
) -> tl.tensor:
    """(nodes, 32), with 0 for a category."""
    place = tl.load(number_places + node, mask=node < NODES, other=-1)[:, None]
    return tl.load(numbers + input_row[None, :] * NUMBERS + place, mask=present[None, :] & (place >= 0), other=0.0)


@triton.jit
def _entries(first_values: tl.tensor, node: tl.tensor, nth: tl.tensor, NODES: tl.constexpr) -> tl.tuple:
    """Each node's nth entry, and whether it has one, both (nodes, 1). Entry 0 is its own, and its values follow."""
    value = tl.load(first_values + node, mask=node < NODES, other=0) + nth - 1
    end = tl.load(first_values + node + 1, mask=node < NODES, other=0)
    entry = tl.where(nth == 0, node, value)
    return entry[:, None], ((node < NODES) & (entry < end))[:, None]


@triton.jit
def _value_weights(
    cells: tl.tensor,
    step: tl.constexpr,
    unused: tl.constexpr,
    present: tl.tensor,
    first_values: tl.tensor,
    node: tl.tensor,
    NODES: tl.constexpr,
    LONGEST_LIST: tl.constexpr,
) -> tl.tensor:
    """One over the root of each list's length, (nodes, 32). cells: each row's first entry; the next is `step` on."""
    used = tl.zeros((node.shape[0], TILE), tl.float32)
    for nth in range(1, 1 + LONGEST_LIST):
        entry, has_entry = _entries(first_values, node, nth, NODES)
        used += tl.load(cells[None, :] + entry * step, mask=has_entry & present[None, :], other=unused) != unused
    return tl.rsqrt(tl.maximum(used, 1.0))


@triton.jit(do_not_specialize=["own_tiles"])
def embed(
    plan: tl.tensor,
    own_tiles: tl.tensor,
    codes: tl.tensor,
    numbers: tl.tensor,
    first_values: tl.tensor,
    code_starts: tl.tensor,
    number_places: tl.tensor,
    drop_chances: tl.tensor,
    table: tl.tensor,
    slope: tl.tensor,
    offset: tl.tensor,
    table_rows: tl.tensor,
    first_nodes: tl.tensor,
    NODES: tl.constexpr,
    ENTRIES: tl.constexpr,
    LONGEST_LIST: tl.constexpr,
    NUMBERS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    NODE_GROUP: tl.constexpr,
    TRAINING: tl.constexpr,
) -> None:
    """Writes X_0. In training it drops values, and writes the `table_rows` (tiles, ENTRIES, 32) that it read."""
    tile = tl.program_id(0).to(tl.int64)
    source, rows, _, _ = describe_tile(plan, tile, own_tiles)
    node = tl.program_id(1) * NODE_GROUP + tl.arange(0, NODE_GROUP)
    row = tl.arange(0, TILE)
    feature = tl.arange(0, PADDED_WIDTH)[None, None, :]
    present = row < rows
    input_row = tl.load(plan + FIRST_ROW) + source * TILE + row

    is_node = (node < NODES)[:, None, None]
    weight = node[:, None, None] * WIDTH + feature
    number = _load_numbers(numbers, number_places, input_row, node, present, NODES, NUMBERS)
    vectors = number[:, :, None] * tl.load(slope + weight, mask=is_node & (feature < WIDTH), other=0.0)
    vectors += tl.load(offset + weight, mask=is_node & (feature < WIDTH), other=0.0)

    start = tl.load(code_starts + node, mask=node < NODES, other=0)[:, None]
    end = tl.load(code_starts + node + 1, mask=node < NODES, other=0)[:, None]
    weights = _value_weights(codes + input_row * ENTRIES, 1, MISSING, present, first_values, node, NODES, LONGEST_LIST)
    for nth in range(1 + LONGEST_LIST):
        entry, has_entry = _entries(first_values, node, nth, NODES)
        wanted = has_entry & present[None, :]
        code = tl.load(codes + input_row[None, :] * ENTRIES + entry, mask=wanted, other=0)
        wanted &= (nth == 0) | (code != MISSING)
        known = wanted & (code >= 0) & (code < end - start)
        table_row = start + code
        if TRAINING:
            batch_row = tl.load(plan + BATCH_START) + source * TILE + row
            draw = random_bits(batch_row[None, :] * ENTRIES + entry, tl.load(plan + DROPOUT_KEY))
            chance = tl.load(drop_chances + table_row, mask=known, other=0.0)
            table_row = tl.where(draw < (chance * 2.0**53).to(tl.int64), start + RARE, table_row)
            place = (tile * ENTRIES + entry) * TILE + row[None, :]
            tl.store(table_rows + place, tl.where(known, table_row, NO_ROW), mask=has_entry)
        cells = table + table_row.to(tl.int64)[:, :, None] * WIDTH + feature
        found = tl.load(cells, mask=known[:, :, None] & (feature < WIDTH), other=0.0)
        vectors += found * tl.where(nth == 0, 1.0, weights)[:, :, None]
        # A code outside its vocabulary is never read. Raising would need the host, so it spoils the result instead.
        vectors += tl.where(wanted & (known == 0), float("nan"), 0.0)[:, :, None]

    cell = ((tile * NODES + node[:, None, None]) * TILE + row[None, :, None]) * PADDED_WIDTH + feature
    tl.store(first_nodes + cell, vectors, mask=is_node)


@triton.jit
def _add_losses(
    own_sums: tl.tensor, row_losses: tl.tensor, tile: tl.tensor, source: tl.tensor, graph: tl.tensor
) -> None:
    row = tl.arange(0, TILE)
    loss = tl.sum(tl.load(row_losses + tile * TILE + row))
    source_loss = tl.sum(tl.load(row_losses + source * TILE + row))
    add_fixed(own_sums + LOSS, loss, graph == 0)
    pair = own_sums + PROBE_LOSSES + 2 * (graph - 1)
    add_fixed(pair, source_loss, graph > 0)
    add_fixed(pair + 1, loss, graph > 0)
    tl.atomic_add(own_sums + OVERFLOWS, 1, mask=count_overflows(loss[None]) > 0, sem="relaxed")


@triton.jit(do_not_specialize=["own_tiles"])
def embed_backward(
    plan: tl.tensor,
    own_tiles: tl.tensor,
    numbers: tl.tensor,
    first_values: tl.tensor,
    number_places: tl.tensor,
    table_rows: tl.tensor,
    last_nodes: tl.tensor,
    node_gradients: tl.tensor,
    output_gradients: tl.tensor,
    row_losses: tl.tensor,
    head_scale: tl.tensor,
    own_sums: tl.tensor,
    slope_sums: tl.tensor,
    offset_sums: tl.tensor,
    head_sums: tl.tensor,
    bias_sums: tl.tensor,
    own_rows: tl.tensor,
    own_values: tl.tensor,
    NODES: tl.constexpr,
    ENTRIES: tl.constexpr,
    LONGEST_LIST: tl.constexpr,
    NUMBERS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    NODE_GROUP: tl.constexpr,
    PRODUCTS: tl.constexpr,
) -> None:
    """Adds the gradients of the weights that belong to a node, and writes those of the table rows.

    Where a tile holds a table row several times, its first entry takes the sum and the others take NO_ROW.
    A hot id then costs the update one addition for each tile, and not one for each row.
    """
    tile = tl.program_id(0).to(tl.int64)
    source, rows, graph, _ = describe_tile(plan, tile, own_tiles)
    node = tl.program_id(1) * NODE_GROUP + tl.arange(0, NODE_GROUP)
    row = tl.arange(0, TILE)
    feature = tl.arange(0, PADDED_WIDTH)
    cell = ((tile * NODES + node[:, None, None]) * TILE + row[None, :, None]) * PADDED_WIDTH + feature[None, None, :]
    computed = (node < NODES)[:, None, None] & (rows > 0)
    gradient = tl.load(node_gradients + cell, mask=computed, other=0.0)

    first_places = table_rows + tile * ENTRIES * TILE + row
    weights = _value_weights(first_places, TILE, NO_ROW, row < rows, first_values, node, NODES, LONGEST_LIST)
    for nth in range(1 + LONGEST_LIST):
        entry, has_entry = _entries(first_values, node, nth, NODES)
        weighted = gradient * tl.where(nth == 0, 1.0, weights)[:, :, None]
        place = (tile * ENTRIES + entry) * TILE + row[None, :]
        table_row = tl.load(table_rows + place, mask=has_entry, other=NO_ROW)
        same = table_row[:, :, None] == table_row[:, None, :]
        summed = product(operand(tl.where(same, 1.0, 0.0), PRODUCTS), operand(weighted, PRODUCTS), None, PRODUCTS)
        earlier = tl.max(tl.where(same & (row[None, None, :] < row[None, :, None]), 1, 0), axis=2)
        sent_row = tl.where(earlier > 0, NO_ROW, table_row)
        tl.store(own_rows + place, sent_row, mask=has_entry)
        sent_cell = place[:, :, None] * PADDED_WIDTH + feature[None, None, :]
        tl.store(own_values + sent_cell, summed, mask=(sent_row != NO_ROW)[:, :, None])

    if rows > 0:
        weight = node[:, None] * WIDTH + feature[None, :]
        is_weight = (node < NODES)[:, None] & (feature < WIDTH)[None, :]
        input_row = tl.load(plan + FIRST_ROW) + source * TILE + row
        number = _load_numbers(numbers, number_places, input_row, node, row < rows, NODES, NUMBERS)
        by_offset = tl.sum(gradient.to(tl.float32), axis=1)
        add_fixed(offset_sums + weight, by_offset, is_weight)
        by_slope = tl.sum(gradient.to(tl.float32) * number[:, :, None], axis=1)
        add_fixed(slope_sums + weight, by_slope, is_weight & (by_slope != 0))
        tl.atomic_add(own_sums + OVERFLOWS, 1, mask=count_overflows(by_offset) > 0, sem="relaxed")

        last = tl.load(last_nodes + cell, mask=computed, other=0.0).to(tl.float32)
        for output in range(OUTPUTS):
            by_output = tl.load(output_gradients + (tile * TILE + row) * OUTPUTS + output)
            by_head = head_scale * tl.sum(last * by_output[None, :, None], axis=1)
            add_fixed(head_sums + weight * OUTPUTS + output, by_head, is_weight)
            add_fixed(bias_sums + output, tl.sum(by_output), tl.program_id(1) == 0)
        if tl.program_id(1) == 0:
            _add_losses(own_sums, row_losses, tile, source, graph)
