"""Past aggregates: how often each id, or pair such as a card at an address, has come lately, and with what labels.

The training period is cut into blocks of equally many rows. Each cell of a key has a decayed count and a decayed sum of
labels, which together give it a code. A training row gets its cell's code of some blocks before its own, since later
rows will find it as stale. Those get the last code, which makes an aggregate a lookup table like any other cross.

A table without a time has folds in place of blocks, and a training row gets its cell's code over the other folds.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import logit
from torch import Tensor, nn

from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.schema import FIRST_VALUE, MISSING, RARE, Schema, Target
from t2g.crosses import COUNT_LEVELS, DECAYS, RATE_LEVELS, Cross
from t2g.discovery.sample import NO_TIME, possible_ids
from t2g.model.cross_codes import CrossCodes
from t2g.model.layers import constant

BLOCKS = 48
MAX_STALENESS = 6
"""A training row sees the sums as they stood from 1 to this many blocks before its own."""
FOLDS = 13
"""A prime, so that no usual pattern in the rows' order repeats with them."""
LONG_MEMORY = next(iter(DECAYS))
PRIOR_ROWS = 2.0
"""A cell's rate is taken as if it had this many more rows, with the mean label."""
COUNT_EDGES = (0.02, 0.5, 1.2, 3, 8, 25, 80, 300)
"""Where each level of the count starts. Below the first, a cell counts as unseen."""
LARGEST_LABEL = 3.0
"""A regression's labels are clipped to this many deviations."""
TIMED_ROWS = 100_000
MAX_OVERLAP = 0.1
"""A warm start forgets the former sums if those already cover the time of a larger share of its rows."""
ROUNDING = 1e-6
Spread = Callable[[Callable[[Sequence[Any]], list[Any]], Sequence[Any]], list[Any]]
"""Calls a function that gives a result for each of some items, as `WorkerGroup.spread` does."""


class Past(NamedTuple):
    """The aggregates' course through the training period. The cells of all keys stand side by side.

    Block 0 sees nothing. It takes the rows that have no time, and under a warm start those that precede the former end.
    """

    edges: np.ndarray
    """The standardised time at which each block from 1 starts."""
    codes: np.ndarray
    """(blocks, cells, decays) uint8: each cell's codes at the start of each block. It is empty before `follow`."""
    sums: np.ndarray
    """(2, cells, decays): each cell's count and sum of labels after the last block."""
    feature: int
    """The feature that is the time, or NO_TIME."""
    until: float
    """The time of the latest row, in the column's own units."""
    block_rows: float
    """The rows in a block, or in all folds."""


def keys_of(crosses: Sequence[Cross]) -> list[Cross]:
    """The aggregates' keys, as plain crosses."""
    return [replace(each, memory=None, states=None) for each in crosses if each.memory == LONG_MEMORY]


def aggregated_nodes(schema: Schema, crosses: Sequence[Cross]) -> list[int]:
    """The nodes of the ids that are part of a key, and of the crosses that have a key's own features."""
    keys = [{view.feature for view in key.views} for key in keys_of(crosses)]
    nodes = [feature for feature in possible_ids(schema) if any(feature in key for key in keys)]
    for node, cross in enumerate(crosses, len(schema.features)):
        if cross.has_node and not cross.memory and {view.feature for view in cross.views} in keys:
            nodes.append(node)
    return nodes


def cell_starts(keys: Sequence[Cross]) -> np.ndarray:
    """Where each key starts in a `Past`, and then the end. Its rows without a cell are counted under RARE."""
    return np.cumsum([0, *(FIRST_VALUE + len(key.cells) for key in keys)])


class PastCodes(nn.Module):
    """The codes that training rows get in the aggregates' nodes. None sees a label of its own block or a later one."""

    def __init__(self, dataset: Dataset, keys: Sequence[Cross], past: Past) -> None:
        super().__init__()
        self.feature = int(past.feature)
        self.time = None if self.feature == NO_TIME else dataset.schema.numeric.index(self.feature)
        self.keeps_copies = dataset.split["keeps_copies"]
        self.cells = CrossCodes(dataset.schema, keys)
        self.starts = constant(cell_starts(keys)[:-1])
        self.edges = constant(past.edges)
        self.codes = constant(past.codes)

    def blocks(self, codes: Tensor, numbers: Tensor, rows: Tensor) -> Tensor:
        """Each row's block or fold. Copies of a row share a fold wherever they share a split."""
        if self.time is None:
            return (codes.sum(dim=1) if self.keeps_copies else rows) % FOLDS
        blocks = torch.bucketize(numbers[:, self.time].contiguous(), self.edges, right=True)
        return blocks.masked_fill(codes[:, self.feature] == MISSING, 0)

    def forward(self, codes: Tensor, numbers: Tensor, rows: Tensor, steps: Tensor) -> Tensor:
        """(rows, aggregates). Each row's number in the source and its step decide how stale its codes are."""
        seen = self.blocks(codes, numbers, rows)
        if self.time is not None:
            seen = (seen - (rows + steps) % MAX_STALENESS).clamp(min=1).masked_fill(seen == 0, 0)
        return self.codes[seen[:, None], self.starts + self.cells(codes, numbers)].flatten(1)


def unfollowed(
    dataset: Dataset, keys: Sequence[Cross], feature: int, former: Past | None = None
) -> tuple[list[Cross], Past]:
    """The keys' aggregates, and their past before the first block. former: with its sums renumbered for these keys."""
    if feature == NO_TIME:
        rows = float(dataset.rows["train"])
        sums = np.zeros((2, cell_starts(keys)[-1], 1), np.float32)
        if former and rows < former.block_rows / 2:  # more rows may well include the former ones, and so start anew
            sums = former.sums
            rows += float(former.block_rows)
        past = Past(np.empty(0, np.float32), np.empty(0, np.uint8), sums, NO_TIME, -np.inf, rows)
        return [replace(key, memory=LONG_MEMORY) for key in keys], past
    time = dataset.schema.features[feature]
    assert time.scale
    times = dataset.sample("train", TIMED_ROWS, seed=0).numbers[:, dataset.schema.numeric.index(feature)]
    start = time.scale.apply(np.array(former.until)) + ROUNDING if former else -np.inf
    if np.mean(times < start) > MAX_OVERLAP:
        return unfollowed(dataset, keys, feature)
    block_rows = float(former.block_rows) if former else dataset.rows["train"] / BLOCKS
    blocks = int(np.clip(round(dataset.rows["train"] / block_rows), MAX_STALENESS, BLOCKS))
    # Rows of one moment share a block, and so do all past the horizon, where their order is lost.
    edges = np.unique(np.quantile(times, np.arange(1, blocks) / blocks, method="higher"))
    horizon = time.scale.apply(np.array(time.horizon))
    edges = np.r_[start, edges[(edges > start) & (edges <= horizon)]].astype(np.float32)
    sums = former.sums if former else np.zeros((2, cell_starts(keys)[-1], len(DECAYS)), np.float32)
    past = Past(edges, np.empty(0, np.uint8), sums, feature, former.until if former else -np.inf, block_rows)
    return [replace(key, memory=memory) for key in keys for memory in DECAYS], past


def follow(dataset: Dataset, crosses: Sequence[Cross], past: Past, spread: Spread) -> tuple[list[Cross], Past]:
    """Take the aggregates through all training rows. Returns the crosses with their last states, and the whole past."""
    keys = keys_of(crosses)
    starting = list(zip(keys, np.split(past.sums, cell_starts(keys)[1:-1], axis=1), strict=True))
    codes, sums, ends = zip(*spread(partial(_courses, dataset, past), starting), strict=True)
    states = (last.copy() for own in codes for last in own[-1, FIRST_VALUE:].T)
    crosses = [replace(cross, states=next(states)) if cross.memory else cross for cross in crosses]
    until = max(past.until, *ends)
    return crosses, past._replace(codes=np.concatenate(codes, axis=1)[:-1], sums=np.hstack(sums), until=until)


def _courses(
    dataset: Dataset, past: Past, starting: Sequence[tuple[Cross, np.ndarray]]
) -> list[tuple[np.ndarray, np.ndarray, float]]:
    """For each key and its first sums: its codes for each block and at the end, its last sums, and the latest time."""
    keys = [key for key, _ in starting]
    by_block, rows_in_block, latest = _sum_by_block(dataset, keys, past)
    courses = []
    for (_, first), own in zip(starting, np.split(by_block[..., None], cell_starts(keys)[1:-1], axis=2), strict=True):
        codes = []
        for sums in _seen_sums(first, own, rows_in_block / past.block_rows, past.feature):
            codes.append(np.column_stack([_state_codes(dataset.schema.target, *each.T) for each in sums.T]))
        courses.append((np.stack(codes), sums, latest))
    return courses


def _seen_sums(first: np.ndarray, by_block: np.ndarray, lengths: np.ndarray, feature: int) -> Iterator[np.ndarray]:
    """Yield the sums that each block's rows see, and then the last ones. lengths: of the blocks, in usual ones."""
    if feature == NO_TIME:  # where nothing tells whether the first sums hold a row's own label
        total = by_block.sum(axis=0)
        yield from total - by_block
        yield first + total
        return
    yield np.zeros_like(first)
    decays = np.array(list(DECAYS.values()), np.float32)
    sums = first
    for own, length in zip(by_block, lengths, strict=True):
        sums = sums * decays ** np.float32(length) + own
        yield sums


def _sum_by_block(dataset: Dataset, keys: Sequence[Cross], past: Past) -> tuple[np.ndarray, np.ndarray, float]:
    """The counts and sums of labels, (blocks, 2, cells); each block's rows; and the latest time, in its own units."""
    schema = dataset.schema
    finder = PastCodes(dataset, keys, past)
    starts = cell_starts(keys)
    by_block = np.zeros((FOLDS if finder.time is None else len(past.edges) + 1, 2, starts[-1]), np.float32)
    rows_in_block = np.zeros(len(by_block))
    latest = -np.inf
    for shard in range(len(dataset.shards["train"])):
        rows = dataset.map("train", shard)
        codes, numbers, sources = map(torch.tensor, (rows.codes, rows.numbers, rows.row))
        blocks = finder.blocks(codes, numbers, sources).numpy()
        if finder.time is not None and (scale := schema.features[past.feature].scale):
            has_time = rows.codes[:, past.feature] != MISSING
            blocks[~has_time] = len(past.edges)  # such a row sees nothing, and only the last state holds it
            latest = max(latest, scale.restore(float(rows.numbers[has_time, finder.time].max(initial=-np.inf))))
        cells = starts[:-1] + finder.cells(codes, numbers).numpy()
        weights = rows.weight.prod(axis=1) / np.float32(schema.target.mean_weight)
        if schema.target.classes:  # of more than two, the first is told from the others
            labels = rows.target != 0
        else:
            labels = schema.target.standardise(rows.target).clip(-LARGEST_LABEL, LARGEST_LABEL)
        for part, values in enumerate((weights, weights * labels.astype(np.float32))):
            indices = (2 * blocks[:, None] + part) * starts[-1] + cells
            np.add.at(by_block.ravel(), indices.ravel(), values.repeat(len(keys)))
        rows_in_block += np.bincount(blocks, minlength=len(by_block))
    return by_block, rows_in_block, latest


def _state_codes(target: Target, counts: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """One key's codes, from each cell's count, and from how far its rate lies from that of all rows so far."""
    mean = (labels.sum() + 0.5 * bool(target.classes)) / (counts.sum() + 1)
    seen = FIRST_VALUE + np.flatnonzero(counts[FIRST_VALUE:] >= COUNT_EDGES[0])
    rates = (labels[seen] + PRIOR_ROWS * mean) / (counts[seen] + PRIOR_ROWS)
    excess = logit(rates.clip(0, 1)) - logit(min(mean, 1 - ROUNDING)) if target.classes else 2 * (rates - mean)
    middle = RATE_LEVELS // 2
    rate_levels = middle + np.rint(4.5 * np.arcsinh(2 * excess)).clip(-middle, middle)
    codes = np.full(len(counts), RARE, np.uint8)
    codes[seen] = FIRST_VALUE + rate_levels * COUNT_LEVELS + np.searchsorted(COUNT_EDGES[1:], counts[seen])
    return codes


def state_values() -> np.ndarray:
    """What each of an aggregate's codes stands for, (codes, 2): the level of its rate, and that of its count."""
    rates, counts = np.divmod(np.arange(RATE_LEVELS * COUNT_LEVELS), COUNT_LEVELS)
    return np.column_stack([rates / (RATE_LEVELS // 2) - 1, (counts + 1) / COUNT_LEVELS])
