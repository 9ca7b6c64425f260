"""An item model's attention over a history, and the three ways to weigh an item's K candidate edges."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, leaky_relu
from torch.utils.checkpoint import checkpoint

from t2g.graph import Graph
from t2g.numerics import take_rows

UNITS = 8
"""The attention's hidden units."""
READ = 16
"""The attention reads this many numbers from the start of a vector."""
GAIN = 30.0
"""Products of two vectors' numbers are small."""
PAIRS_AT_ONCE = 1 << 17
GPU_PAIRS_AT_ONCE = 1 << 24
"""A CPU's block has to stay in its cache. A GPU's has to outlast its launches, and takes about 1 GB."""
PAIRS_KEPT = 1 << 22
GPU_PAIRS_KEPT = 1 << 25
"""Past this, the backward pass computes the attention again rather than keep it."""
RANK = 16


class Attention(nn.Module):
    """A small perceptron on the product of a history item's vector and the target's."""

    def __init__(self, width: int) -> None:
        super().__init__()
        read = min(width, READ)
        self.weights = nn.Parameter(torch.randn(UNITS, 1, read) / read**0.5)
        self.bias = nn.Parameter(torch.zeros(UNITS, 1, 1))
        self.head = nn.Parameter(torch.zeros(UNITS))
        """While the head is 0, every item counts alike, and the model is FISM."""

    def forward(
        self, chosen: Tensor, targets: Tensor, other: Tensor, history: tuple[Tensor, Tensor], power: float
    ) -> Tensor:
        """sum_j e_ij p_j.q_i / (sum_j e_ij)^power, with e_ij = exp(h.relu(W (p_j * q_i) + b)). Returns (users, t).

        chosen: p, (n, d). targets: q, (t, d). other: (t,), each target's place among the n, or -1: it is left out.
        history: places among the n, and where each user's start.
        """
        history_places, history_starts = history
        mixed = (GAIN * self.weights * chosen[:, : self.weights.shape[2]]).flatten(0, 1)
        bias = self.bias.expand(-1, len(chosen), -1).flatten(0, 1)
        places = torch.arange(len(chosen), device=chosen.device).unsqueeze(1)

        def block(vectors: Tensor, own: Tensor) -> Tensor:
            hidden = torch.addmm(bias, mixed, vectors[:, : mixed.shape[1]].T).relu_()
            logits = (self.head @ hidden.view(UNITS, len(chosen) * len(vectors))).view(len(chosen), len(vectors))
            weights = logits.clamp(-20, 20).exp() * (places != own)
            both = torch.cat([weights * (chosen @ vectors.T), weights], dim=1)
            sums, totals = embedding_bag(history_places, both, history_starts, mode="sum").chunk(2, dim=1)
            return sums * totals.masked_fill(totals == 0, 1).pow(-power)

        pairs_at_once = PAIRS_AT_ONCE if chosen.is_cpu else GPU_PAIRS_AT_ONCE
        pairs_kept = PAIRS_KEPT if chosen.is_cpu else GPU_PAIRS_KEPT
        block_size = max(32, pairs_at_once // max(1, len(chosen)))
        recomputes = torch.is_grad_enabled() and len(chosen) * len(targets) > pairs_kept
        score = partial(checkpoint, block, use_reentrant=False) if recomputes else block
        blocks = zip(targets.split(block_size), other.split(block_size), strict=True)
        return torch.cat([score(vectors, own) for vectors, own in blocks], dim=1)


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


EDGE_SCORES: dict[str, Callable[[int], Graph]] = {
    "fixed": lambda width: UniformEdgeScores(),
    "fi-gnn": AttentionEdgeScores,
    "table2graph": FactorizedEdgeScores,
}


class Convolution(nn.Module):
    """Equation 2, E + relu(A E W). Takes the items' vectors and A E, both (t, d)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weights = _weights(width, width, 0.1)

    def forward(self, own: Tensor, pooled: Tensor) -> Tensor:
        return own + (pooled @ self.weights).relu()


class GatedUpdate(nn.Module):
    """Fi-GNN's update: a GRU takes in the message, and the first vector is added back."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.cell = nn.GRUCell(width, width, bias=False)

    def forward(self, own: Tensor, pooled: Tensor) -> Tensor:
        return own + self.cell(pooled, own)
