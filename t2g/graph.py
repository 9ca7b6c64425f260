"""The learned graph over m columns: its adjacency, its regularisers, and links sampled from it."""

import numpy as np
import torch
from torch import Tensor, nn


class FreeLinks(nn.Module):
    """Symmetric scores, one for each pair of columns."""

    def __init__(self, nodes: int) -> None:
        super().__init__()
        self.scores = nn.Parameter(torch.zeros(nodes, nodes))

    def forward(self) -> Tensor:
        return (self.scores + self.scores.T) / 2


class FactorizedLinks(nn.Module):
    """The scores of equation 1: relu(E W_l) relu(E W_r)^T."""

    def __init__(self, nodes: int, width: int) -> None:
        super().__init__()
        self.columns = nn.Parameter(0.3 * torch.randn(nodes, width))
        self.left = nn.Parameter(torch.randn(width, width) / width**0.5)
        self.right = nn.Parameter(torch.randn(width, width) / width**0.5)

    def forward(self) -> Tensor:
        return (self.columns @ self.left).relu() @ (self.columns @ self.right).relu().T


def log_adjacency(scores: Tensor, without_diagonal: bool) -> Tensor:
    """log A, where A is the row-wise softmax of scores (m, m). A lone column keeps its link to itself."""
    if without_diagonal and len(scores) > 1:
        scores = scores.masked_fill(torch.eye(len(scores), dtype=torch.bool, device=scores.device), -torch.inf)
    return scores.log_softmax(dim=1)


def sparsity_loss(log_weights: Tensor, lambda2: float, lambda3: float) -> Tensor:
    """Equation 6: (-lambda2 sum_ij log A_ij^2 + lambda3 sum_ij A_ij^2) / m, over the links that exist.

    log_weights: log A, (m, m), with -inf where there is no link.
    """
    logarithms = 2 * log_weights.masked_fill(log_weights.isneginf(), 0).sum()
    return (-lambda2 * logarithms + lambda3 * (2 * log_weights).exp().sum()) / len(log_weights)


def sample_links(adjacency: Tensor, draws: Tensor) -> Tensor:
    """Equation 4: for each column, neighbours drawn with replacement from its row of A.

    adjacency: (m, m). draws: (m, n), uniform in [0, 1). Returns (m, n) positions of columns.
    """
    cumulative = adjacency.cumsum(dim=1)
    return torch.searchsorted(cumulative, draws * cumulative[:, -1:], right=True).clamp_(max=len(adjacency) - 1)


def sampled_adjacency(links: Tensor, dtype: torch.dtype) -> Tensor:
    """Graphs (g, m, m) in which each of the links (g, m, s) weighs 1 / s."""
    graphs, nodes, each = links.shape
    return torch.zeros(graphs, nodes, nodes, dtype=dtype, device=links.device).scatter_add_(
        2, links, torch.full(links.shape, 1 / each, dtype=dtype, device=links.device)
    )


def heaviest_pairs(matrix: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Columns i < j and their (M_ij + M_ji) / 2, heaviest first."""
    left, right = np.triu_indices(len(matrix), 1)
    weights = (matrix[left, right] + matrix[right, left]) / 2
    order = np.argsort(-weights, kind="stable")[:most]
    return left[order], right[order], weights[order]
