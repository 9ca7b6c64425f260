"""The group penalty. Each group holds its own copy of its columns' weights, which is what lets groups overlap."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy import sparse

SHUT = 1e30
"""A threshold that keeps a group at zero."""


class Groups:
    """Weights are (copies, parts), group after group. The parts are the linear one, then each factor."""

    def __init__(self, members: np.ndarray, sizes: np.ndarray, columns: int) -> None:
        """members: the column of each copy. sizes: the copies in each group, at least one."""
        self.members, self.sizes, self.columns = members, sizes, columns
        self.starts = sizes.cumsum() - sizes
        self.plain = len(members) == columns and bool((members == np.arange(columns)).all())

    @classmethod
    def of(cls, lists: Sequence[Sequence[int] | np.ndarray], columns: int) -> "Groups":
        return cls(np.concatenate(lists).astype(np.intp), np.array(list(map(len, lists))), columns)

    def __len__(self) -> int:
        return len(self.sizes)

    def copies(self, chosen: np.ndarray | Sequence[int]) -> np.ndarray:
        """The places of these groups' copies."""
        sizes = self.sizes[chosen]
        return np.arange(sizes.sum()) + np.repeat(self.starts[chosen] - (sizes.cumsum() - sizes), sizes)

    def take(self, chosen: np.ndarray) -> tuple["Groups", np.ndarray]:
        """These groups over their own columns alone, and which those are."""
        members = self.members[self.copies(chosen)]
        columns, places = np.unique(members, return_inverse=True)
        if len(columns) == len(members):
            columns, places = members, np.arange(len(members))
        return Groups(places, self.sizes[chosen], len(columns)), columns

    def each_copy(self, values: np.ndarray) -> np.ndarray:
        return values.repeat(self.sizes, axis=0)

    def sums(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self.starts, axis=0)

    def norms(self, weights: np.ndarray) -> np.ndarray:
        return np.sqrt(self.sums(weights * weights))

    @cached_property
    def _adding(self) -> sparse.csr_array:
        places = self.members, np.arange(len(self.members))
        return sparse.csr_array((np.ones(len(self.members)), places), (self.columns, len(self.members)))

    def by_column(self, weights: np.ndarray) -> np.ndarray:
        """Each column's copies, summed."""
        return weights if self.plain else self._adding @ weights

    def by_copy(self, gradient: np.ndarray) -> np.ndarray:
        return gradient if self.plain else gradient[self.members]

    def shrink(self, weights: np.ndarray, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The proximal step of sum(thresholds * norms), and its norms. thresholds: (groups, parts)."""
        norms = self.norms(weights)
        left = np.maximum(norms - thresholds, 0)
        return weights * self.each_copy(left / (norms + 1e-300)), left

    def violations(self, weights: np.ndarray, gradient: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        """(groups, parts): the distance from the negative gradient to the penalty's subgradients. 0 at an optimum."""
        norms = self.norms(weights)
        zero = norms == 0
        return np.maximum(
            self.norms(gradient + weights * self.each_copy(thresholds / (norms + zero))) - thresholds * zero, 0
        )
