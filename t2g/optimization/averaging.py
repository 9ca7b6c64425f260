"""A running average of a network's dense weights. It is what gets validated and kept."""

from copy import deepcopy

from torch import Tensor

from t2g.nn.network import Network

HORIZON = 100
"""The steps that the average spans, once five times as many have been taken."""


def copy_sharing_table(network: Network) -> Network:
    """A copy that shares the embedding table, since averaging that would touch all of its rows in each step."""
    embedding = network.embedding
    shared = (embedding.table, embedding.window, embedding.source, network.cross_codes, network.crossed)
    return deepcopy(network, {id(each): each for each in shared if each is not None}).requires_grad_(False)


def averaging_weight(step: int) -> float:
    """What the weights after that step, from 0, weigh in the average."""
    return max(1 / HORIZON, 5 / (step + 5))


class Averaging:
    """Moves the average's dense weights toward the network's."""

    def __init__(self, average: Network, network: Network) -> None:
        self.averaged: list[Tensor] = []
        self.latest: list[Tensor] = []
        for averaged, latest in zip(average.parameters(), network.parameters(), strict=True):
            if averaged is not latest:
                self.averaged.append(averaged.detach())
                self.latest.append(latest.detach())

    def follow(self, weight: float | Tensor) -> None:
        """weight: the step's `averaging_weight`."""
        for averaged, latest in zip(self.averaged, self.latest, strict=True):
            averaged.lerp_(latest, weight)
