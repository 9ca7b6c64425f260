"""The three ways to weigh an item's K candidate edges, and to pass vectors along them."""

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu

from t2g.graph import Graph
from t2g.numerics.repeatable import take_rows

RANK = 16


def _weights(inputs: int, outputs: int, gain: float = 1.0) -> nn.Parameter:
    return nn.Parameter(gain * torch.randn(inputs, outputs) / inputs**0.5)


class UniformEdgeScores(Graph):
    """Edge scores (t, K), from vectors (n, d) and the places in those of items (t,) and their neighbours (t, K)."""

    def forward(self, vectors: Tensor, items: Tensor, neighbours: Tensor) -> Tensor:
        return vectors.new_zeros(neighbours.shape)


class FactorizedEdgeScores(Graph):
    """Equation 1, relu(E W_l) relu(E W_r)^T, at the candidate edges alone."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.left = _weights(width, RANK)
        self.right = _weights(width, RANK)

    def forward(self, vectors: Tensor, items: Tensor, neighbours: Tensor) -> Tensor:
        left = (take_rows(vectors, items) @ self.left).relu()
        right = take_rows((vectors @ self.right).relu(), neighbours)
        return (right * left.unsqueeze(1)).sum(dim=2)


class AttentionEdgeScores(Graph):
    """Fi-GNN's edge weights, leaky_relu(w [e_i, e_j])."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention = _weights(width, 2)

    def forward(self, vectors: Tensor, items: Tensor, neighbours: Tensor) -> Tensor:
        own, other = (vectors @ self.attention).unbind(1)
        return leaky_relu(take_rows(own, items).unsqueeze(1) + take_rows(other, neighbours))


class Convolution(nn.Module):
    """Equation 2, E + relu(A E W). Takes the items' vectors and A E, both (t, d)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weights = _weights(width, width, 0.1)

    def forward(self, own: Tensor, pooled: Tensor) -> Tensor:
        return own + (pooled @ self.weights).relu()


class GatedUpdate(nn.Module):
    """Fi-GNN's: a GRU takes in the message, and the first vector is added back."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.cell = nn.GRUCell(width, width, bias=False)

    def forward(self, own: Tensor, pooled: Tensor) -> Tensor:
        return own + self.cell(pooled, own)
