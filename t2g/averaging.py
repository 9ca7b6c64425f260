"""A running average of a network's dense weights. It is what gets validated and kept."""

from copy import deepcopy

import torch

from t2g.network import Network

HORIZON = 100
"""The steps that the average spans, once five times as many have been taken."""


def twin_of(network: Network) -> Network:
    """A copy that shares the embedding table, since averaging that would touch all of its rows in each step."""
    table = network.embedding.table
    return deepcopy(network, {id(table): table}).requires_grad_(False)


@torch.no_grad()
def follow(average: Network, network: Network, step: int) -> None:
    """step: from 0."""
    pairs = [pair for pair in zip(average.parameters(), network.parameters(), strict=True) if pair[0] is not pair[1]]
    torch._foreach_lerp_([kept for kept, _ in pairs], [latest for _, latest in pairs], max(1 / HORIZON, 5 / (step + 5)))
