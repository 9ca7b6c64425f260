"""NAIS (He et al. 2018): a history's items count by an attention that depends on the target."""

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag
from torch.utils.checkpoint import checkpoint

UNITS, READ = 8, 16
"""The attention has so many hidden units, and reads the first so many numbers of a vector."""
PAIRS_AT_ONCE, PAIRS_KEPT = 1 << 17, 1 << 22
"""Past the second, the backward pass computes the attention again rather than keep it."""
GPU_PAIRS_AT_ONCE, GPU_PAIRS_KEPT = 1 << 24, 1 << 25
"""A CPU's block has to stay in its cache. A GPU's has to outlast its launches, and takes about 1 GB."""
GAIN = 30.0
"""Products of two vectors' numbers are small."""


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        read = min(width, READ)
        self.weights, self.bias = (
            nn.Parameter(torch.randn(UNITS, 1, read) / read**0.5),
            nn.Parameter(torch.zeros(UNITS, 1, 1)),
        )
        self.head = nn.Parameter(torch.zeros(UNITS))
        """At 0 every item counts alike, and the model is FISM."""

    def forward(
        self, chosen: Tensor, targets: Tensor, other: Tensor, history: tuple[Tensor, Tensor], power: float
    ) -> Tensor:
        """sum_j e_ij p_j.q_i / (sum_j e_ij)^power, with e_ij = exp(h.relu(W (p_j * q_i) + b)). Returns (users, t).

        chosen: p, (n, d). targets: q, (t, d). other: (t,), each target's place among the n, or -1: it is left out.
        history: places among the n, and where each user's start.
        """
        mixed = (GAIN * self.weights * chosen[:, : self.weights.shape[2]]).flatten(0, 1)
        bias = self.bias.expand(-1, len(chosen), -1).flatten(0, 1)
        places = torch.arange(len(chosen), device=chosen.device).unsqueeze(1)

        def block(vectors: Tensor, own: Tensor) -> Tensor:
            hidden = torch.addmm(bias, mixed, vectors[:, : mixed.shape[1]].T).relu_()
            logits = (self.head @ hidden.view(UNITS, len(chosen) * len(vectors))).view(len(chosen), len(vectors))
            weights = logits.clamp(-20, 20).exp() * (places != own)
            both = torch.cat([weights * (chosen @ vectors.T), weights], dim=1)
            sums, totals = embedding_bag(history[0], both, history[1], mode="sum").chunk(2, dim=1)
            return sums * totals.masked_fill(totals == 0, 1).pow(-power)

        at_once, kept = (PAIRS_AT_ONCE, PAIRS_KEPT) if chosen.is_cpu else (GPU_PAIRS_AT_ONCE, GPU_PAIRS_KEPT)
        step = max(32, at_once // max(1, len(chosen)))
        again = torch.is_grad_enabled() and len(chosen) * len(targets) > kept
        parts = zip(targets.split(step), other.split(step), strict=True)
        return torch.cat([checkpoint(block, *x, use_reentrant=False) if again else block(*x) for x in parts], dim=1)
