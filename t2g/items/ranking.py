"""A trained item model's scores for given items, its best items, and the ranks of held-out ones. Memory is bounded."""

from collections.abc import Iterator
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from data_pipeline.dataset.catalogue import UNKNOWN, Lists
from data_pipeline.dataset.loader import Users
from t2g.items.item_network import ItemNetwork, Targets
from t2g.metrics.definitions import LOSS, compute_metrics
from t2g.metrics.group_auc import BLOCKS
from t2g.metrics.scores import plain_scores

CUTOFF = 10
TARGETS_AT_ONCE = 4096
CELLS_AT_ONCE = 1 << 24
GPU_GROUPS = 16
"""A GPU pays for launches before arithmetic, so it takes this many times the users that a CPU takes at once."""


class Ranker:
    """Scores users in groups. It passes all items through the graph once, so the weights must not change."""

    def __init__(self, network: ItemNetwork) -> None:
        self.network = network
        self.attends = network.attends
        self.group_factor = 1 if network.bias.is_cpu else GPU_GROUPS
        self.users_at_once = int(np.clip(CELLS_AT_ONCE // network.items, 128, 4096))
        if self.attends and network.items > 2 * TARGETS_AT_ONCE:
            self.users_at_once = 8 * self.group_factor  # their histories share few items, so more gain nothing

    @cached_property
    @torch.no_grad()
    def targets(self) -> Targets:
        """All items, after the graph."""
        codes = torch.arange(self.network.items, device=self.network.bias.device)
        parts = [self.network.final_targets(some) for some in codes.split(TARGETS_AT_ONCE)]
        fields = zip(*parts, strict=True)
        return Targets._make(None if field[0] is None else torch.cat(field) for field in fields)

    @torch.no_grad()
    def block(self, histories: Lists, items: np.ndarray) -> tuple[Tensor, Tensor]:
        """Scores (users, items), and whether each item is in the history."""
        blocks = []
        for codes in self.network.tensor(items).split(TARGETS_AT_ONCE):
            targets = Targets._make(None if field is None else field[codes] for field in self.targets)
            blocks.append(self.network(histories, targets, self.attends))
        scores, seen = (torch.cat(parts, dim=1) for parts in zip(*blocks, strict=True))
        return scores.cpu(), seen.bool().cpu()

    def groups(self, histories: Lists, size: int | None = None) -> Iterator[tuple[np.ndarray, Lists]]:
        """The places of a few users at a time, and their histories."""
        size = size or self.users_at_once
        count = len(histories.sizes)
        for start in range(0, count, size):
            users = np.arange(start, min(count, start + size))
            yield users, histories.take(users)

    def listed(self, histories: Lists, candidates: Lists, unknown: float = -np.inf) -> np.ndarray:
        """The score of each of the users' candidates."""
        scores = np.full(len(candidates.values), unknown, dtype=np.float32)
        # A group pays for all pairs of its histories' items and its candidates, which in a small catalogue soon repeat.
        is_small_catalogue = self.network.items <= 2 * TARGETS_AT_ONCE
        few_users = (2 if self.attends else 32) * self.group_factor
        for users, own_histories in self.groups(histories, self.users_at_once if is_small_catalogue else few_users):
            wanted = candidates.take(users)
            known = np.flatnonzero(wanted.values != UNKNOWN)
            if not len(known):
                continue
            distinct, places = np.unique(wanted.values[known], return_inverse=True)
            block, _ = self.block(own_histories, distinct)
            scores[candidates.offsets[users[0]] + known] = block.numpy()[wanted.owners[known], places]
        return scores

    def ranks(self, users: Users) -> np.ndarray:
        """Each held-out item's rank among the negatives, from 1. A tie loses, and an unknown item has no rank."""
        assert users.item is not None and users.negatives is not None
        negatives = users.negatives
        # Each user's candidates are the held-out item, and then the negatives.
        values = np.insert(negatives.values, negatives.offsets[:-1], users.item)
        candidates = Lists.of_sizes(negatives.sizes + 1, values)
        scores = self.listed(users.history, candidates)
        held_out_scores = scores[candidates.offsets[:-1]]
        is_behind = scores < held_out_scores[candidates.owners]
        ranks = np.bincount(candidates.owners, ~is_behind, len(users.item))
        return np.where(users.item == UNKNOWN, np.inf, ranks)

    def ranks_among_all(self, histories: Lists, items: np.ndarray) -> np.ndarray:
        """Each held-out item's rank among all items that are not in the history. histories: one of `groups`."""
        scores, seen = self.block(histories, np.arange(self.network.items))
        held_out = torch.from_numpy(items.clip(0)[:, None])
        is_behind = scores < scores.gather(1, held_out)
        is_left_out = seen.scatter_(1, held_out, False)
        ranks = (~(is_behind | is_left_out)).sum(dim=1).numpy()
        return np.where(items == UNKNOWN, np.inf, ranks)

    def best(self, histories: Lists, count: int) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]]:
        """Rows of a user's place, a rank from 1, an unseen item and its score."""
        for users, own_histories in self.groups(histories):
            scores, seen = self.block(own_histories, np.arange(self.network.items))
            top = scores.masked_fill_(seen, -torch.inf).topk(min(count, self.network.items))
            values = top.values.numpy()
            items = top.indices.numpy()
            rows, places = np.nonzero(values > -np.inf)
            yield users[rows], places + 1, items[rows, places], values[rows, places]


class RankScores(Metric):
    """HR@10 and NDCG@10, and as `loss` the mean logarithm of the rank, which picks the best model with less noise."""

    full_state_update = False
    totals: Tensor
    by_block: Tensor
    """The `_totals` of all users, and those of each random block of them."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.add_state("totals", torch.zeros(5, dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("by_block", torch.zeros(BLOCKS, 5, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, ranks: np.ndarray, blocks: np.ndarray | None = None) -> None:
        """Count some ranks, which start at 1 and are infinite for an unknown item. blocks: each one's."""
        self.totals += self.totals.new_tensor(_totals(ranks))
        if blocks is not None:
            self.by_block += self.totals.new_tensor([_totals(ranks[blocks == block]) for block in range(BLOCKS)])

    def compute(self) -> dict[str, Tensor]:
        rows, _, _, known_rows, log_ranks = self.totals.clone()
        return {"rows": rows, LOSS: log_ranks / known_rows.clamp(min=1)} | _metrics(self.totals)

    def jackknife(self) -> list[dict[str, Any]]:
        """The metrics of all users, and then those without each block."""
        without_block = self.totals - self.by_block[self.by_block[:, 0] > 0]
        return [plain_scores(_metrics(totals)) for totals in (self.totals, *without_block)]


def _totals(ranks: np.ndarray) -> list[float]:
    """The rows, the hits, their discounted gain, the rows of known items, and the sum of their ranks' logarithms."""
    hits = ranks[ranks <= CUTOFF]
    known = ranks[np.isfinite(ranks)]
    return [len(ranks), len(hits), (1 / np.log2(hits + 1)).sum(), len(known), np.log(known).sum()]


def _metrics(totals: Tensor) -> dict[str, Tensor]:
    rows, hits, discounted_gain, *_ = totals
    return compute_metrics("ranking", SimpleNamespace(rows=rows, hits=hits, discounted_gain=discounted_gain))
