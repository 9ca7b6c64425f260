"""Send each row to training, validation or test, in one pass and with no memory of the rows."""

from collections.abc import Sequence

import numpy as np

from data_pipeline.options import PrepareOptions
from data_pipeline.randomness import bits, permute

TRAIN = 0
VALID = 1
TEST = 2
UNUSED = 3
"""The rows after the validation period of a backtest's fold, up to the test rows."""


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
        """`rows_before` are each stratum's rows that precede this splitter's, and `fold` is as in `--fold`."""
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
    if not fold:
        return splits
    own_fold, folds, draw = fold
    is_own = bits(groups, seed, "fold", draw) % folds == own_fold
    return np.where(splits == TEST, TEST, np.where(is_own, VALID, TRAIN))


def cut_moments(sample: np.ndarray, shares: np.ndarray) -> list[float]:
    """The moments at which each part but the first starts. Rows of one moment stay together, in one part.

    Groups and copies are split in this way too, each at a random moment. A part may be empty if moments are too few.
    """
    moments, counts = np.unique(sample, return_counts=True)
    share_before = (np.cumsum(counts) - counts) / len(sample)
    starts = np.append(moments, np.inf)
    end = len(moments)
    cuts: list[float] = []
    for part in range(len(shares) - 1, 0, -1):
        if shares[part] > 0 and end > 1:
            nearest = int(np.abs(share_before - shares[:part].sum()).argmin())
            earliest = int(np.count_nonzero(shares[:part]))  # each part before it needs a moment
            end = min(max(nearest, earliest), end - 1)
        cuts.insert(0, float(starts[end]))
    return cuts


def backtest_cuts(sample: np.ndarray, shares: np.ndarray, fold: Sequence[int]) -> list[float]:
    """Where the validation, the unused and the test rows start. fold: as in `--fold`.

    The rows before the test rows are cut into K + 1 periods. Fold I validates on the one after the first I + 1.
    """
    own_fold, folds, _ = fold
    _, test_start = cut_moments(sample, shares)
    periods = [*cut_moments(sample[sample < test_start], np.full(folds + 1, 1 / (folds + 1))), np.inf]
    return np.minimum([periods[own_fold], periods[own_fold + 1], np.inf], test_start).tolist()
