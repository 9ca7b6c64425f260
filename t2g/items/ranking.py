"""A trained item model's scores for given items, its best items, and the ranks of held-out ones. Memory is bounded."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from data_pipeline.dataset.item_lists import UNKNOWN, Lists
from data_pipeline.loading.user_loader import Users
from t2g.items.network import DIRECT_GAIN, ItemNetwork, Targets
from t2g.metrics import LOSS, compute_metrics

CUTOFF = 10
TARGETS_AT_ONCE, CELLS_AT_ONCE = 4096, 1 << 24
GPU_GROUPS = 16
"""A GPU pays for launches before arithmetic, so it takes this many times the users that a CPU takes at once."""


class Ranker:
    def __init__(self, network: ItemNetwork) -> None:
        self.network, self.attends = network, network.attends
        self.group_factor = 1 if network.bias.is_cpu else GPU_GROUPS
        self.users_at_once = int(np.clip(CELLS_AT_ONCE // network.items, 128, 4096))
        if self.attends and network.items > 2 * TARGETS_AT_ONCE:
            self.users_at_once = 8 * self.group_factor  # their histories share few items, so more gain nothing

    @cached_property
    @torch.no_grad()
    def _everything(self) -> Targets:
        codes = torch.arange(self.network.items, device=self.network.bias.device)
        parts = zip(*map(self.network.final_targets, codes.split(TARGETS_AT_ONCE)), strict=True)
        return Targets(*(None if each[0] is None else torch.cat(each) for each in parts))  # type: ignore[arg-type]

    @torch.no_grad()
    def block(self, histories: Lists, items: np.ndarray) -> tuple[Tensor, Tensor]:
        """Scores (users, items), and whether each item is in the history."""
        parts = (
            self.network(histories, Targets(*(x if x is None else x[codes] for x in self._everything)), self.attends)  # type: ignore[arg-type]
            for codes in self.network.tensor(items).split(TARGETS_AT_ONCE)
        )
        scores, seen = zip(*((scores, seen > 0) for scores, seen in parts), strict=True)
        return torch.cat(scores, dim=1).cpu(), torch.cat(seen, dim=1).cpu()

    def lowest_bias(self) -> float:
        return float(self._everything.bias.min())

    @torch.no_grad()
    def link_effects(self, links: Lists) -> tuple[np.ndarray, np.ndarray | None]:
        """For each link, what the neighbour alone adds to the item's score; and A_ij, if there is a graph."""
        network, targets, parts = self.network, self._everything, []
        for own, other in zip(*(network.tensor(x).split(1 << 15) for x in (links.owners, links.values)), strict=True):
            parts.append((targets.vectors[own] * network.table[other]).sum(dim=1))
        if targets.weights is None:
            return torch.cat(parts).cpu().numpy(), None
        weights = targets.weights[targets.neighbours != UNKNOWN]
        return (torch.cat(parts) + DIRECT_GAIN * network.direct * weights).cpu().numpy(), weights.cpu().numpy()

    def groups(self, histories: Lists, step: int | None = None) -> Iterator[tuple[np.ndarray, Lists]]:
        step = step or self.users_at_once
        for start in range(0, len(histories.sizes), step):
            yield (users := np.arange(start, min(len(histories.sizes), start + step))), histories.take(users)

    def listed(self, histories: Lists, candidates: Lists, unknown: float = -np.inf) -> np.ndarray:
        """The score of each of the users' candidates."""
        scores, items = np.full(len(candidates.values), unknown, dtype=np.float32), self.network.items
        # A group pays for all pairs of its histories' items and its candidates, which in a small catalogue soon repeat.
        few_users = (2 if self.attends else 32) * self.group_factor
        step = self.users_at_once if items <= 2 * TARGETS_AT_ONCE else few_users
        for users, own in self.groups(histories, step):
            wanted = candidates.take(users)
            if len(known := np.flatnonzero(wanted.values != UNKNOWN)):
                distinct, places = np.unique(wanted.values[known], return_inverse=True)
                scores[candidates.offsets[users[0]] + known] = self.block(own, distinct)[0].numpy()[
                    wanted.owners[known], places
                ]
        return scores

    def ranks(self, users: Users) -> np.ndarray:
        """From 1, among the negatives. A tie counts against the model, and an unknown item has no rank."""
        assert users.item is not None and users.negatives is not None
        negatives = users.negatives
        both = Lists.of_sizes(negatives.sizes + 1, np.insert(negatives.values, negatives.offsets[:-1], users.item))
        scores = self.listed(users.history, both)
        ahead = ~(scores < scores[both.offsets[:-1]][both.owners])
        return np.where(users.item == UNKNOWN, np.inf, np.bincount(both.owners, ahead, len(users.item)))

    def ranks_among_all(self, histories: Lists, items: np.ndarray) -> np.ndarray:
        """The same, among all items that are not in the history. histories: one of `groups`."""
        scores, seen = self.block(histories, np.arange(self.network.items))
        held = torch.from_numpy(items.clip(0)[:, None])
        ranks = (~((scores < scores.gather(1, held)) | seen.scatter_(1, held, False))).sum(dim=1).numpy()
        return np.where(items == UNKNOWN, np.inf, ranks)

    def best(self, histories: Lists, count: int) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]]:
        """Rows of a user's place, a rank from 1, an unseen item and its score."""
        for users, own in self.groups(histories):
            scores, seen = self.block(own, np.arange(self.network.items))
            values, items = (
                x.numpy() for x in scores.masked_fill_(seen, -torch.inf).topk(min(count, self.network.items))
            )
            rows, places = np.nonzero(values > -np.inf)
            yield users[rows], places + 1, items[rows, places], values[rows, places]


class RankScores(Metric):
    """The totals from which `t2g.metrics` computes HR@10 and NDCG@10.

    `loss` is the mean logarithm of the rank, which picks the best model with less noise.
    """

    full_state_update = False
    rows: Tensor
    hits: Tensor
    discounted_gain: Tensor
    ranked_rows: Tensor
    """The rows whose item the model knows."""
    log_ranks: Tensor

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        for name in ("rows", "hits", "discounted_gain", "ranked_rows", "log_ranks"):
            self.add_state(name, torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, ranks: np.ndarray) -> None:
        """ranks: from 1, and infinite for an unknown item."""
        hits = ranks[ranks <= CUTOFF]
        known = ranks[np.isfinite(ranks)]
        self.rows += len(ranks)
        self.hits += len(hits)
        self.discounted_gain += float((1 / np.log2(hits + 1)).sum())
        self.ranked_rows += len(known)
        self.log_ranks += float(np.log(known).sum())

    def compute(self) -> dict[str, Tensor]:
        loss = self.log_ranks / self.ranked_rows.clamp(min=1)
        return {"rows": self.rows.clone(), LOSS: loss} | compute_metrics("ranking", self)
