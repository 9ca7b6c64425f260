"""The group penalty of equation 4.6, and the overlapping groups of equation 4.8."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy import sparse

EXCLUDED = 1e30
"""A threshold that keeps a group at zero."""


def group_penalty(thresholds: np.ndarray, norms: np.ndarray) -> float:
    """Equation 4.6: lambda_beta sum_g |beta_g| + sum_k lambda_k sum_g |a_kg|.

    thresholds: (groups, parts), the lambda of each group's linear part and of each of its factors.
    norms: (groups, parts), from `Groups.norms`.
    """
    return np.vdot(thresholds, norms)


class Groups:
    """Groups of columns, which may overlap.

    Equation 4.8 writes a weight vector as a sum of one vector v_g for each group, and penalises the v_g. So each group
    holds its own copy of its columns' weights, and minimising over the copies reaches the equation's infimum.

    Weights are (copies, parts), group after group. The parts are each output's linear one, then each factor.
    """

    def __init__(self, members: np.ndarray, sizes: np.ndarray, columns: int) -> None:
        """members: the column of each copy. sizes: the number of copies in each group, at least one."""
        self.members = members
        self.sizes = sizes
        self.columns = columns
        self.starts = sizes.cumsum() - sizes
        self.copies_are_columns = len(members) == columns and bool((members == np.arange(columns)).all())

    @classmethod
    def of(cls, lists: Sequence[Sequence[int] | np.ndarray], columns: int) -> "Groups":
        members = np.concatenate(lists).astype(np.intp)
        sizes = np.array([len(group) for group in lists])
        return cls(members, sizes, columns)

    def __len__(self) -> int:
        return len(self.sizes)

    def copies(self, chosen: np.ndarray | Sequence[int]) -> np.ndarray:
        """The positions of these groups' copies."""
        sizes = self.sizes[chosen]
        new_starts = sizes.cumsum() - sizes
        return np.arange(sizes.sum()) + np.repeat(self.starts[chosen] - new_starts, sizes)

    def take(self, chosen: np.ndarray) -> tuple["Groups", np.ndarray]:
        """These groups over their own columns alone, and which columns those are."""
        members = self.members[self.copies(chosen)]
        columns, positions = np.unique(members, return_inverse=True)
        if len(columns) == len(members):
            # Without overlap the columns can keep the order of the copies, which saves a product in each gradient.
            columns = members
            positions = np.arange(len(members))
        return Groups(positions, self.sizes[chosen], len(columns)), columns

    def each_copy(self, values: np.ndarray) -> np.ndarray:
        """Repeat each group's value for each of its copies."""
        return values.repeat(self.sizes, axis=0)

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Sum the values of each group's copies."""
        return np.add.reduceat(values, self.starts, axis=0)

    def norms(self, weights: np.ndarray) -> np.ndarray:
        """The |v_g| of equation 4.8, (groups, parts)."""
        return np.sqrt(self.sums(weights * weights))

    @cached_property
    def _summing_matrix(self) -> sparse.csr_array:
        copies = len(self.members)
        return sparse.csr_array((np.ones(copies), (self.members, np.arange(copies))), (self.columns, copies))

    def by_column(self, weights: np.ndarray) -> np.ndarray:
        """Sum each column's copies: the a_k = sum_g v_g of equations 4.7 and 4.8."""
        return weights if self.copies_are_columns else self._summing_matrix @ weights

    def by_copy(self, gradient: np.ndarray) -> np.ndarray:
        """Give each copy its column's gradient."""
        return gradient if self.copies_are_columns else gradient[self.members]

    def shrink(self, weights: np.ndarray, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The proximal step of equation 4.6, and the norms of its result. thresholds: (groups, parts)."""
        norms = self.norms(weights)
        new_norms = np.maximum(norms - thresholds, 0)
        return weights * self.each_copy(new_norms / (norms + 1e-300)), new_norms

    def violations(self, weights: np.ndarray, gradient: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        """(groups, parts): the distance from the negative gradient to the penalty's subgradients. 0 at an optimum."""
        norms = self.norms(weights)
        is_zero = norms == 0
        penalty_gradient = weights * self.each_copy(thresholds / (norms + is_zero))
        return np.maximum(self.norms(gradient + penalty_gradient) - thresholds * is_zero, 0)
