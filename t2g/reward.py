"""Equations 4 and 5 of the paper: sample graphs, score them on rows of the batch, and reinforce the better ones.

There are g sampled graphs over m columns, each with s edges for a column.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from data_pipeline.dataset.order import TILE
from t2g.numerics import take_rows

DECAY = 0.95
TILES_PER_GRAPH = 2
SAMPLED_LOSS_WEIGHT = 0.1
"""The network also trains on the sampled graphs, without which their scores would say nothing of their edges."""


def sample_edges(adjacency: Tensor, draws: Tensor) -> Tensor:
    """Equation 4: for each column, neighbours drawn with replacement from its row of A.

    adjacency: (m, m). draws: (m, n), uniform in [0, 1). Returns (m, n) positions of columns.
    """
    cumulative = adjacency.cumsum(dim=1)
    neighbours = torch.searchsorted(cumulative, draws * cumulative[:, -1:], right=True)
    return neighbours.clamp_(max=len(adjacency) - 1)


def sampled_adjacency(edges: Tensor, dtype: torch.dtype) -> Tensor:
    """Graphs (g, m, m) in which each of the edges (g, m, s) weighs 1 / s."""
    graphs, nodes, edges_per_node = edges.shape
    weights = torch.full(edges.shape, 1 / edges_per_node, dtype=dtype, device=edges.device)
    return weights.new_zeros(graphs, nodes, nodes).scatter_add_(2, edges, weights)


class Probes(NamedTuple):
    """A probe is a tile of the global batch that is computed a second time, under a sampled graph."""

    tile: np.ndarray
    graph: np.ndarray
    """The sampled graph of each of those tiles."""
    rows: np.ndarray
    """The rows that each sampled graph has in all, (g,)."""


@lru_cache(maxsize=8)
def plan_probes(batch_rows: int, graphs: int) -> Probes:
    """Spread probes evenly over the batch, and so over the workers. A batch of few tiles scores fewer graphs."""
    tiles = -(-batch_rows // TILE)
    count = min(tiles, graphs * TILES_PER_GRAPH)
    tile = np.arange(count) * tiles // max(1, count)
    graph = np.arange(count) * min(graphs, count) // max(1, count)
    rows_in_tile = np.minimum(TILE, batch_rows - tile * TILE)
    return Probes(tile, graph, np.bincount(graph, weights=rows_in_tile))


def printed_reward(task_loss: Tensor) -> Tensor:
    """The paper's R = 1 / L_task, for its one sampled graph, (1,)."""
    return 1 / (task_loss[None] + 1e-12)


def relative_rewards(dense_losses: Tensor, sampled_losses: Tensor) -> Tensor:
    """The default R: log(dense loss / sampled loss), (g,). Both are on the same rows, so their noise cancels."""
    return ((dense_losses + 1e-12) / (sampled_losses + 1e-12)).log()


class RunningReward(nn.Module):
    """R_avg of equation 5, with the rewards' variance. Workers feed it the same rewards, and so hold the same state."""

    def __init__(self) -> None:
        super().__init__()
        self.average = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.variance = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.updates = nn.Buffer(torch.zeros((), dtype=torch.float64))

    def advantages(self, rewards: Tensor, standardise: bool) -> Tensor:
        """R - R_avg for rewards (g,), in running deviations if asked. The rewards then join the average."""
        self.updates.add_(1)
        # Until 1 / (1 - DECAY) steps have passed these are plain means, so that no start value biases them.
        weight = (1 / self.updates).clamp(min=1 - DECAY)
        advantages = rewards - torch.where(self.updates == 1, rewards.mean(), self.average)
        self.average.lerp_(rewards.mean(), weight)
        self.variance.lerp_(advantages.square().mean(), weight)
        return advantages / (self.variance.sqrt() + 1e-8) if standardise else advantages


def reinforcement_loss(log_weights: Tensor, edges: Tensor, advantages: Tensor) -> Tensor:
    """Equation 5 without lambda1: -mean_g(advantage_g sum_ij log A_ij), over graph g's edges.

    log_weights: log A, (m, m). edges: (g, m, s). advantages: R - R_avg, (g,).
    """
    nodes, candidates = log_weights.shape
    row_starts = candidates * torch.arange(nodes, device=edges.device)
    chosen = take_rows(log_weights.flatten(), row_starts[:, None, None] + edges.transpose(0, 1))
    return -(advantages * chosen.sum(dim=(0, 2))).mean()
