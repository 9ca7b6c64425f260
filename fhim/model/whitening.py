"""Correlation within a group, which the search for factors has to allow for.

Among correlated columns the gradient's noise lies along a few strong directions, and drowns an interaction along any
other. The group also has fewer dimensions than columns, so chance explains less than its size suggests.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from fhim.model.coding import Coding, Matrix
from fhim.model.penalty import Groups

RIDGE = 1.0
"""Directions with less variance than this are raised only in part."""
ABOVE_CHANCE = 1.25
"""A group is whitened if its largest variance is this many times that of independent columns."""
MAX_COLUMNS = 512


class Whitening(NamedTuple):
    """A change of basis within each group, under which its columns are nearer to independent."""

    matrix: sparse.csr_array | None
    """(copies, copies): symmetric, with a block for each group. None if no group needs it."""
    dimensions: np.ndarray
    """(groups,): the number of independent columns whose noise each group's then resembles."""
    spreads: np.ndarray
    """(groups,): the deviation along each group's strongest direction, before the change."""
    covariance: sparse.csr_array | None = None
    """(copies, copies): that within the groups, before the change."""

    def deviations(self, factors: np.ndarray) -> np.ndarray:
        """(rank,): those of the factors' sums of columns, as if the groups were independent of each other."""
        times_covariance = factors if self.covariance is None else self.covariance @ factors
        return np.sqrt(np.abs((factors * times_covariance).sum(axis=0)))

    def of_block(self, block: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Products between two sets of copies, in the new basis."""
        if self.matrix is None:
            return block
        return self.matrix[left][:, left] @ block @ self.matrix[right][:, right]

    def weights(self, direction: np.ndarray, copies: np.ndarray) -> np.ndarray:
        """A direction in the new basis, as weights of the copies with a length of 1."""
        if self.matrix is None:
            return direction
        weights = self.matrix[copies][:, copies] @ direction
        return weights / np.linalg.norm(weights)


def whitening(
    X: Matrix, shares: np.ndarray, count: float, coding: Coding, groups: Groups, wanted: np.ndarray, sizes: np.ndarray
) -> Whitening:
    """shares: the rows' weights. wanted: a mask of the groups to look at. sizes: the roots of their dimensions."""
    dimensions = np.square(sizes)
    candidates = np.flatnonzero(wanted & (groups.sizes <= MAX_COLUMNS))
    if len(candidates) and sparse.issparse(X):
        X = X.tocsc()
    spreads = np.ones(len(groups))
    blocks = {}
    covariances = {}
    for group in candidates.tolist():
        columns = groups.members[groups.starts[group] :][: groups.sizes[group]]
        covariance = _covariance(X[:, columns], shares, coding.take(columns))
        variances, directions = np.linalg.eigh(covariance)
        by_chance = (1 + (len(columns) / count) ** 0.5) ** 2
        if variances[-1] < ABOVE_CHANCE * by_chance:
            continue
        # The scale gives the sum of squared noise the mean and the variance of a chi-squared (Satterthwaite).
        evened = variances / (variances + RIDGE)
        scale = evened.sum() / np.square(evened).sum()
        dimensions[group] = scale * evened.sum()
        blocks[group] = (directions * np.sqrt(scale / (variances + RIDGE))) @ directions.T
        spreads[group] = variances[-1] ** 0.5
        covariances[group] = covariance
    if not blocks:
        return Whitening(None, dimensions, spreads)
    return Whitening(_block_diagonal(blocks, groups), dimensions, spreads, _block_diagonal(covariances, groups))


def _block_diagonal(blocks: dict[int, np.ndarray], groups: Groups) -> sparse.csr_array:
    """With the identity for the groups that have no block."""
    has_block = np.isin(np.arange(len(groups)), list(blocks))
    copies = np.flatnonzero(groups.each_copy(has_block))
    given = sparse.block_diag(list(blocks.values()), format="coo")
    identity = sparse.diags_array(1.0 - groups.each_copy(has_block))
    return sparse.csr_array((given.data, (copies[given.row], copies[given.col])), identity.shape) + identity


def _covariance(X: Matrix, shares: np.ndarray, coding: Coding) -> np.ndarray:
    """That of the standardised columns."""
    moments = (X.T * shares) @ X
    mean = shares @ X
    covariance = (moments.toarray() if sparse.issparse(moments) else moments) - np.outer(mean, mean)
    return covariance * np.outer(coding.unit, coding.unit)
