"""Equation 5: sampled graphs are scored on rows of the batch, and the links of the better ones are reinforced."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from data_pipeline.dataset.order import TILE
from data_pipeline.loading.loader import BatchPlace
from t2g.numerics.repeatable import take_rows

DECAY = 0.95
TILES_PER_GRAPH = 2
SAMPLED_LOSS_WEIGHT = 0.1
"""The network also trains on the sampled graphs, without which their scores would say nothing of their links."""


class Probes(NamedTuple):
    """The tiles of a global batch on which sampled graphs are scored."""

    tile: np.ndarray
    graph: np.ndarray
    """The graph of each of those tiles."""
    rows: np.ndarray
    """The rows that each graph has in all."""

    def within(self, place: BatchPlace) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Those of one worker's tiles: their places among its own, their graphs, and their weights in the loss."""
        local = self.tile - place.start // TILE
        mine = (local >= 0) & (local * TILE < place.rows)
        graphs = self.graph[mine]
        return local[mine], graphs, SAMPLED_LOSS_WEIGHT * place.size / (len(self.rows) * self.rows[graphs])


@lru_cache(maxsize=8)
def plan_probes(batch_rows: int, graphs: int) -> Probes:
    """Tiles spread evenly over the batch, and so over the workers. A batch of few tiles scores fewer graphs."""
    tiles = -(-batch_rows // TILE)
    count = min(tiles, graphs * TILES_PER_GRAPH)
    tile = np.arange(count) * tiles // max(1, count)
    graph = np.arange(count) * min(graphs, count) // max(1, count)
    return Probes(tile, graph, np.bincount(graph, weights=np.minimum(TILE, batch_rows - tile * TILE)))


def relative_rewards(dense_losses: Tensor, sampled_losses: Tensor) -> Tensor:
    """log(dense loss / sampled loss) for each graph (g,). Both are on the same rows, so their noise cancels."""
    return ((dense_losses + 1e-12) / (sampled_losses + 1e-12)).log()


def reinforcement_loss(log_weights: Tensor, links: Tensor, advantages: Tensor) -> Tensor:
    """-mean_g(advantage_g sum_ij log A_ij), over graph g's links.

    log_weights: log A, (m, m). links: (g, m, s). advantages: (g,).
    """
    nodes, candidates = log_weights.shape
    row_starts = candidates * torch.arange(nodes, device=links.device)
    chosen = take_rows(log_weights.flatten(), row_starts[:, None, None] + links.transpose(0, 1))
    return -(advantages * chosen.sum(dim=(0, 2))).mean()


class RunningReward(nn.Module):
    """The running average and variance of rewards. Workers feed it the same rewards, and so hold the same state."""

    average: Tensor
    variance: Tensor
    updates: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("average", "variance", "updates"):
            self.register_buffer(name, torch.zeros((), dtype=torch.float64))

    def advantages(self, rewards: Tensor, standardise: bool) -> Tensor:
        """R - R_avg for rewards (g,), in running deviations if asked. The rewards then join the average."""
        self.updates += 1
        # Until 1 / (1 - DECAY) steps have passed these are plain means, so that no start value biases them.
        share = (1 / self.updates).clamp(min=1 - DECAY)
        surprise = rewards - torch.where(self.updates == 1, rewards.mean(), self.average)
        self.average.lerp_(rewards.mean(), share)
        self.variance.lerp_(surprise.square().mean(), share)
        return surprise / (self.variance.sqrt() + 1e-8) if standardise else surprise
