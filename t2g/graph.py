"""Equations 1 and 2 of the paper: the learned graph over m columns, and the convolution on it.

Equation 3 is in tasks.py, equations 4 and 5 are in reward.py, and equations 6 and 7 are in objective.py.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import log

import numpy as np
import torch
from torch import Tensor, nn

from t2g.objective import Lambdas, objective
from t2g.reward import sample_edges

SILENT_SHARE = 0.001


class Graph(nn.Module):
    """A learned graph. It owns its weights, how it is sampled and how it is penalised."""

    def sample(self, adjacency: Tensor, draws: Tensor, graphs: int) -> Tensor:
        """Equation 4: the edges (graphs, m, s) of some graphs. draws: (m, graphs * s), uniform in [0, 1)."""
        return sample_edges(adjacency, draws).view(len(draws), graphs, draws.shape[1] // max(1, graphs)).transpose(0, 1)

    def penalty(
        self, loss: Tensor, log_weights: Tensor, edges: Tensor, advantages: Tensor, lambdas: Lambdas, as_printed: bool
    ) -> Tensor:
        """What equation 7 adds to the task's loss."""
        return objective(loss, log_weights, edges, advantages, lambdas, as_printed=as_printed) - loss


class ColumnGraph(Graph, ABC):
    """One graph over a table's columns, which all rows share. Its `forward` gives the edges' scores, (m, m)."""

    learning_rate_factor = 1.0
    """How many times as fast as the other weights it learns."""

    kept: Tensor | None
    """(m, m), symmetric: the edges of a sparse graph. It has all until it settles, and all of a node added later."""
    is_settled: Tensor | None

    def __init__(self, self_loops: bool) -> None:
        super().__init__()
        self.self_loops = self_loops
        self.register_buffer("kept", None)
        self.register_buffer("is_settled", None)

    def kept_scores(self) -> Tensor:
        return self() if self.kept is None else self().masked_fill(~self.kept, -torch.inf)

    def log_adjacency(self) -> Tensor:
        return log_adjacency(self.kept_scores(), without_diagonal=self.self_loops)

    def allow_settling(self, nodes: int) -> None:
        self.kept = torch.ones(nodes, nodes, dtype=torch.bool)
        self.is_settled = torch.tensor(False)

    def heaviest_edges(self, edges: int) -> Tensor:
        """(m, m) bool: each column's loop and its heaviest few edges, in both directions."""
        log_weights = self.log_adjacency().detach()
        heaviest = log_weights.argsort(dim=1, descending=True, stable=True)[:, :edges]
        kept = torch.eye(len(heaviest), dtype=torch.bool, device=heaviest.device).scatter_(1, heaviest, True)
        return kept | kept.T

    def settle(self, kept: Tensor) -> None:
        """Drop all other edges. The tensors stay in place, for the kernels and CUDA graphs that read them."""
        assert self.kept is not None and self.is_settled is not None
        self.kept.logical_and_(kept)
        self.is_settled.fill_(True)

    def propagate(self, first: Tensor, adjacency: Tensor, layers: Tensor) -> Tensor:
        return propagate(first, adjacency, layers)

    @abstractmethod
    def favour(self, pairs: Sequence[Sequence[int]]) -> None:
        """Start these edges heavy."""

    @abstractmethod
    def silence(self, nodes: Tensor) -> None:
        """Start the edges to these nodes light."""


class FactorizedGraph(ColumnGraph):
    """The scores of equation 1: relu(E W_l) relu(E W_r)^T."""

    def __init__(self, nodes: int, width: int, self_loops: bool) -> None:
        super().__init__(self_loops)
        self.columns = nn.Parameter(0.3 * torch.randn(nodes, width))
        self.left = nn.Parameter(torch.randn(width, width) / width**0.5)
        self.right = nn.Parameter(torch.randn(width, width) / width**0.5)

    def forward(self) -> Tensor:
        return (self.columns @ self.left).relu() @ (self.columns @ self.right).relu().T

    def favour(self, pairs: Sequence[Sequence[int]]) -> None:
        """Give each pair's two columns one shared coordinate, which no other column has much of."""
        nodes, width = self.columns.shape
        self.left.data = torch.eye(width).to(self.left)
        self.right.data = torch.eye(width).to(self.right)
        for place, pair in enumerate(pairs[:width]):
            self.columns.data[:, place] *= 0.1
            self.columns.data[list(pair), place] = _favoured_score(nodes) ** 0.5

    def silence(self, nodes: Tensor) -> None:
        """Scale these columns down. No score lies below 0, so they keep a small share of each row."""
        self.columns.data[nodes] *= 0.01


class FreeGraph(ColumnGraph):
    """The default in place of equation 1's scores: a symmetric score for each pair of columns."""

    learning_rate_factor = 10.0

    def __init__(self, nodes: int, self_loops: bool) -> None:
        super().__init__(self_loops)
        self.scores = nn.Parameter(torch.zeros(nodes, nodes))

    def forward(self) -> Tensor:
        return (self.scores + self.scores.T) / 2

    def favour(self, pairs: Sequence[Sequence[int]]) -> None:
        for left, right in pairs:
            self.scores.data[[left, right], [right, left]] = _favoured_score(len(self.scores))

    def silence(self, nodes: Tensor) -> None:
        """The edges to these columns get SILENT_SHARE of any other's row at most."""
        is_kept = torch.ones(len(self.scores), dtype=torch.bool).index_fill(0, nodes, False)
        kept = self.kept_scores().detach()[is_kept][:, is_kept].fill_diagonal_(-torch.inf)
        score = kept.logsumexp(dim=1).min().nan_to_num(neginf=0) + log(SILENT_SHARE / len(nodes))
        self.scores.data[nodes] = self.scores.data[:, nodes] = score


def _favoured_score(nodes: int) -> float:
    """An edge with this score, among others with 0, has about a third of its row's weight."""
    return max(1.0, log(nodes / 2))


def log_adjacency(scores: Tensor, without_diagonal: bool) -> Tensor:
    """Equation 1: log A, where A is the row-wise softmax of scores (m, m). A lone column keeps its edge to itself."""
    if without_diagonal and len(scores) > 1:
        diagonal = torch.eye(len(scores), dtype=torch.bool, device=scores.device)
        scores = scores.masked_fill(diagonal, -torch.inf)
    return scores.log_softmax(dim=1)


def propagate(first: Tensor, adjacency: Tensor, layers: Tensor) -> Tensor:
    """Equation 2, X = X_0 + relu(A X W), for each layer in turn and every row of every tile. Returns the last X.

    first (X_0): (tiles, m, rows, d). adjacency: (tiles, m, m). layers: (tiles, layers, d, d).
    """
    nodes = first
    for weights in layers.unbind(1):
        messages = torch.bmm(nodes.flatten(1, 2), weights).view_as(nodes)
        nodes = first + torch.bmm(adjacency, messages.flatten(2)).relu_().view_as(first)
    return nodes


def heaviest_pairs(matrix: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Columns i < j and their (M_ij + M_ji) / 2, heaviest first."""
    left, right = np.triu_indices(len(matrix), 1)
    weights = (matrix[left, right] + matrix[right, left]) / 2
    order = np.argsort(-weights, kind="stable")[:most]
    return left[order], right[order], weights[order]
