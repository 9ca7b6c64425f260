"""A step's plan: the numbers that change from step to step, which a captured graph has to read from the device."""

import triton
import triton.language as tl

from t2g.backends.triton.kernels.arithmetic import TILE

# The fields of a plan, each an int64.
FIRST_ROW = tl.constexpr(0)
"""Where this worker's rows begin in the input buffers."""
OWN_ROWS = tl.constexpr(1)
BATCH_START = tl.constexpr(2)
BATCH_SIZE = tl.constexpr(3)
SAMPLED_GRAPHS = tl.constexpr(4)
WANTS_STOP = tl.constexpr(5)
DROPOUT_KEY = tl.constexpr(6)
EDGE_KEY = tl.constexpr(7)
RESULT_ROW = tl.constexpr(8)
# These hold the bits of a float32. Adam's two rates include its first bias correction.
DENSE_RATE = tl.constexpr(9)
GRAPH_RATE = tl.constexpr(10)
TABLE_RATE = tl.constexpr(11)
SQUARES_CORRECTION = tl.constexpr(12)
AVERAGING_WEIGHT = tl.constexpr(13)
PROBES = tl.constexpr(14)
"""From here on, three fields for each probe: the tile that it copies or -1, its graph, and its weight in the loss."""
PROBE_FIELDS = tl.constexpr(3)

# The counters that travel with the gradients' sums. The losses are in fixed point.
LOSS = tl.constexpr(0)
OVERFLOWS = tl.constexpr(1)
STOP_VOTES = tl.constexpr(2)
PROBE_LOSSES = tl.constexpr(3)
"""From here on, two for each sampled graph: the loss on its rows under the whole graph, and under itself."""


@triton.jit
def read_float(field: tl.tensor) -> tl.tensor:
    return tl.load(field).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def describe_tile(plan: tl.tensor, tile: tl.tensor, own_tiles: tl.tensor) -> tl.tuple:
    """The tile of the batch that this one holds, its rows, its graph (0 is the whole one), and its weight in the loss.

    Tiles from `own_tiles` on are probes: copies of some of the others, under a sampled graph.
    """
    is_probe = tile >= own_tiles
    probe = plan + PROBES + PROBE_FIELDS * tl.maximum(tile - own_tiles, 0)
    source = tl.where(is_probe, tl.load(probe), tile)
    graph = tl.where(is_probe, tl.load(probe + 1) + 1, 0)
    weight = tl.where(is_probe, read_float(probe + 2), 1.0)
    rows_left = tl.load(plan + OWN_ROWS) - source * TILE
    rows = tl.where(source < 0, 0, tl.minimum(tl.maximum(rows_left, 0), TILE))
    return source, rows.to(tl.int32), graph, weight


@triton.jit
def begin_step(
    plans: tl.tensor,
    cursor: tl.tensor,
    plan: tl.tensor,
    own_sums: tl.tensor,
    PLAN_FIELDS: tl.constexpr,
    SUMS: tl.constexpr,
) -> None:
    """One program: take the next of the uploaded plans, and clear this worker's sums."""
    step = tl.load(cursor)
    field = tl.arange(0, PLAN_FIELDS)
    tl.store(plan + field, tl.load(plans + step * PLAN_FIELDS + field))
    wants_stop = tl.load(plans + step * PLAN_FIELDS + WANTS_STOP)
    for first in range(0, SUMS, 1024):
        place = first + tl.arange(0, 1024)
        tl.store(own_sums + place, tl.where(place == STOP_VOTES, wants_stop, 0), mask=place < SUMS)
    tl.debug_barrier()  # every thread has read the cursor
    tl.store(cursor, step + 1)
