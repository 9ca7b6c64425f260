"""The links that an item graph may use: for each item, those most often chosen by the same users."""

from collections.abc import Iterable

import numpy as np
from scipy.sparse import csr_array, vstack

from data_pipeline.core.progress import progress_bar
from data_pipeline.dataset.catalogue import EDGES_PER_ITEM
from data_pipeline.dataset.item_lists import Lists

SHRINK = 10
"""Added under the cosine, so that two rare items do not look alike for one shared user."""
MOST_EVENTS, MOST_PAIRS, LONGEST_HISTORY = 20_000_000, 2_000_000_000, 3000
"""Users come in random order. They count until the first two are reached; one past the third says little."""
PAIRS_AT_ONCE = 1 << 23


def _choices(shards: Iterable[Lists], items: int) -> csr_array:
    parts, events, pairs = [], 0, 0
    for lists in shards:
        sizes = lists.sizes * (lists.sizes <= LONGEST_HISTORY)
        within = (events + sizes.cumsum() <= MOST_EVENTS) & (pairs + (sizes**2).cumsum() <= MOST_PAIRS)
        kept = lists.take(np.flatnonzero(within & (sizes > 0)))
        ones, shape = np.ones(len(kept.values), np.float32), (len(kept.sizes), items)
        parts.append(csr_array((ones, kept.values.astype(np.int32), kept.offsets.astype(np.int32)), shape))
        events, pairs = events + int(sizes.sum()), pairs + int((sizes**2).sum())
        if not within.all():
            break
    return vstack(parts, format="csr")


def nearest_items(shards: Iterable[Lists], items: int) -> tuple[Lists, Lists]:
    """By n_ij / (sqrt(n_i n_j) + SHRINK), nearest first; and the shared users n_ij. shards: training histories."""
    choices = _choices(shards, items)
    by_item = choices.T.tocsr()
    roots = np.sqrt(np.diff(by_item.indptr), dtype=np.float32)
    work = np.minimum(by_item @ np.diff(choices.indptr), items).cumsum() // PAIRS_AT_ONCE
    links, shared = [], []
    with progress_bar("links", items, unit=" items", unit_scale=True) as bar:
        for block in np.split(np.arange(items), np.flatnonzero(np.diff(work)) + 1):
            counts = by_item[block[0] : block[-1] + 1] @ choices
            for item, start, stop in zip(block.tolist(), counts.indptr[:-1], counts.indptr[1:], strict=True):
                others, both = counts.indices[start:stop], counts.data[start:stop]
                distance = np.where(others == item, 0, -both / (roots[item] * roots[others] + SHRINK))
                bound = (
                    np.partition(distance, EDGES_PER_ITEM - 1)[EDGES_PER_ITEM - 1]
                    if len(others) > EDGES_PER_ITEM
                    else 0
                )
                near = np.flatnonzero((distance <= bound) & (distance < 0))
                near = near[np.lexsort((others[near], distance[near]))[:EDGES_PER_ITEM]]
                links.append(others[near])
                shared.append(both[near])
            bar.update(len(block))
    sizes = np.array(list(map(len, links)))
    return Lists.of_sizes(sizes, np.concatenate(links)), Lists.of_sizes(sizes, np.concatenate(shared))
