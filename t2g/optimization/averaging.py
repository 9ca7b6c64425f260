"""A running average of a network's dense weights. It is what gets validated and kept."""

from copy import deepcopy

import torch

from t2g.nn.network import Network

HORIZON = 100
"""The steps that the average spans, once five times as many have been taken."""


def twin_of(network: Network) -> Network:
    """A copy that shares the embedding table, since averaging that would touch all of its rows in each step."""
    table = network.embedding.table
    return deepcopy(network, {id(table): table}).requires_grad_(False)


def averaging_weight(step: int) -> float:
    """What the weights after that step, from 0, weigh in the average."""
    return max(1 / HORIZON, 5 / (step + 5))


class Averaging:
    def __init__(self, average: Network, network: Network) -> None:
        pairs = [
            pair for pair in zip(average.parameters(), network.parameters(), strict=True) if pair[0] is not pair[1]
        ]
        self.kept, self.latest = ([pair[side].detach() for pair in pairs] for side in (0, 1))

    def follow(self, step: int) -> None:
        """step: from 0."""
        torch._foreach_lerp_(self.kept, self.latest, averaging_weight(step))
