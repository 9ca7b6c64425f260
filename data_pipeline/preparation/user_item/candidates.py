"""The edges that an item graph may use: for each item, those to the items most often chosen by the same users."""

from collections.abc import Iterable

import numpy as np
from scipy.sparse import csr_array, vstack

from data_pipeline.dataset.catalogue import EDGES_PER_ITEM, Lists
from data_pipeline.progress import progress_bar

SHRINK = 10
"""Added under the cosine, so that two rare items do not look alike for one shared user."""
MAX_EVENTS = 20_000_000
MAX_PAIRS = 2_000_000_000
"""Users come in random order, and count until one of these limits is reached."""
LONGEST_HISTORY = 3000
"""A longer one says little about any pair, and is left out."""
PAIRS_AT_ONCE = 1 << 23


def nearest_items(shards: Iterable[Lists], items: int) -> tuple[Lists, Lists]:
    """Each item's nearest in the training shards by n_ij / (sqrt(n_i n_j) + SHRINK), and their shared users n_ij."""
    choices = _choice_matrix(shards, items)
    by_item = choices.T.tocsr()
    root_counts = np.sqrt(np.diff(by_item.indptr), dtype=np.float32)
    most_neighbours = np.minimum(by_item @ np.diff(choices.indptr), items)
    block_of_item = most_neighbours.cumsum() // PAIRS_AT_ONCE
    neighbours = []
    shared_users = []
    with progress_bar("edges", items, unit=" items", unit_scale=True) as bar:
        for block in np.split(np.arange(items), np.flatnonzero(np.diff(block_of_item)) + 1):
            counts = by_item[block[0] : block[-1] + 1] @ choices
            for item, start, stop in zip(block.tolist(), counts.indptr[:-1], counts.indptr[1:], strict=True):
                others = counts.indices[start:stop]
                shared = counts.data[start:stop]
                distances = np.where(others == item, 0, -shared / (root_counts[item] * root_counts[others] + SHRINK))
                nearest = _nearest(distances, others)
                neighbours.append(others[nearest])
                shared_users.append(shared[nearest])
            bar.update(len(block))
    sizes = np.array(list(map(len, neighbours)))
    return Lists.of_sizes(sizes, np.concatenate(neighbours)), Lists.of_sizes(sizes, np.concatenate(shared_users))


def _nearest(distances: np.ndarray, items: np.ndarray) -> np.ndarray:
    """The positions of the lowest negative distances, in order. A tie goes to the item with the lower code."""
    bound = np.partition(distances, EDGES_PER_ITEM - 1)[EDGES_PER_ITEM - 1] if len(items) > EDGES_PER_ITEM else 0
    near = np.flatnonzero((distances <= bound) & (distances < 0))
    return near[np.lexsort((items[near], distances[near]))[:EDGES_PER_ITEM]]


def _choice_matrix(shards: Iterable[Lists], items: int) -> csr_array:
    """(users, items), with 1 for each choice."""
    matrices = []
    events = 0
    pairs = 0
    for histories in shards:
        sizes = histories.sizes * (histories.sizes <= LONGEST_HISTORY)
        within_limits = (events + sizes.cumsum() <= MAX_EVENTS) & (pairs + (sizes**2).cumsum() <= MAX_PAIRS)
        kept = histories.take(np.flatnonzero(within_limits & (sizes > 0)))
        ones = np.ones(len(kept.values), np.float32)
        shape = (len(kept.sizes), items)
        matrices.append(csr_array((ones, kept.values.astype(np.int32), kept.offsets.astype(np.int32)), shape))
        events += int(sizes.sum())
        pairs += int((sizes**2).sum())
        if not within_limits.all():
            break
    return vstack(matrices, format="csr")
