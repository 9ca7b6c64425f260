"""Send each row to training, validation or test, in one pass and with no memory of the rows."""

from collections.abc import Sequence

import numpy as np

from data_pipeline.core.options import PrepareOptions
from data_pipeline.core.randomness import bits, permute

TRAIN = 0
VALID = 1
TEST = 2


def split_shares(options: PrepareOptions) -> np.ndarray:
    """The share of the main source that each split takes: none where it has files of its own."""
    fractions = np.array(options.fractions) * [1, not options.valid, not options.test]
    return fractions / fractions.sum()


class RandomSplitter:
    """Cuts a seeded permutation of each stratum at the shares, so sizes are exact. A plain split is one stratum."""

    def __init__(
        self,
        stratum_rows: Sequence[int],
        shares: np.ndarray,
        seed: int,
        rows_before: Sequence[int],
        fold: Sequence[int] = (),
    ) -> None:
        """rows_before: the rows of each stratum that precede those that this splitter gets. fold: as in `--fold`."""
        self.stratum_rows = stratum_rows
        self.seed = seed
        self.rows_before = list(rows_before)
        self.fold = fold
        held_out = np.floor(np.outer(stratum_rows, shares[VALID:]) + 0.5)
        # A split that rounding has left empty gets one row of the largest stratum.
        held_out[np.argmax(stratum_rows)] += (held_out.sum(axis=0) == 0) & (shares[VALID:] > 0)
        valid_rows, test_rows = held_out.T
        test_starts = np.array(stratum_rows) - test_rows
        self.cuts = np.stack([test_starts - valid_rows, test_starts], axis=1)
        """(strata, 2): where the validation rows and the test rows start in each permutation."""

    def __call__(self, strata: np.ndarray) -> np.ndarray:
        """The split of the next rows, given the stratum of each."""
        splits = np.empty(len(strata), dtype=np.int64)
        for stratum in np.flatnonzero(np.bincount(strata.astype(int))).tolist():
            rows = np.flatnonzero(strata == stratum)
            ordinals = self.rows_before[stratum] + np.arange(len(rows))
            self.rows_before[stratum] += len(rows)
            positions = permute(ordinals, self.stratum_rows[stratum], self.seed, "split", stratum)
            splits[rows] = np.searchsorted(self.cuts[stratum], positions, side="right")
            if self.fold:
                is_folded = splits[rows] != TEST
                splits[rows[is_folded]] = self._by_fold(stratum, positions[is_folded])
        return splits

    def _by_fold(self, stratum: int, positions: np.ndarray) -> np.ndarray:
        """All but the test rows are dealt out to the folds in turn, one stratum after the other."""
        own_fold, folds, draw = self.fold
        dealt_before = int(self.cuts[:stratum, 1].sum())
        turns = permute(positions, int(self.cuts[stratum, 1]), self.seed, "fold", draw, stratum)
        return np.where((dealt_before + turns) % folds == own_fold, VALID, TRAIN)


def by_group_fold(splits: np.ndarray, groups: np.ndarray, seed: int, fold: Sequence[int]) -> np.ndarray:
    """Each group but those of the test rows falls to a random fold. fold: as in `--fold`."""
    own_fold, folds, draw = fold
    is_own = bits(groups, seed, "fold", draw) % folds == own_fold
    return np.where(splits == TEST, TEST, np.where(is_own, VALID, TRAIN))


class TimeSplitter:
    """Cuts at two moments, so rows of one moment stay together and later splits are strictly later.

    A split by group is one of these too, in which each group has a random moment.
    """

    def __init__(self, sample: np.ndarray, shares: np.ndarray) -> None:
        moments, counts = np.unique(sample, return_counts=True)
        share_before = (np.cumsum(counts) - counts) / len(sample)
        starts = np.append(moments, np.inf)
        end = len(moments)
        self.cuts: list[float] = []
        """The moments at which the validation rows and the test rows start."""
        for split in (TEST, VALID):
            if shares[split] > 0 and end > 1:
                nearest = int(np.abs(share_before - shares[:split].sum()).argmin())
                earliest = 2 if split == TEST and shares[VALID] > 0 else 1  # each split before it needs a moment
                end = min(max(nearest, earliest), end - 1)
            self.cuts.insert(0, starts[end])

    def __call__(self, times: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.cuts, times, side="right")
