"""Send each row to training, validation or test, in one pass and with no memory of the rows."""

from collections.abc import Sequence

import numpy as np

from data_pipeline.core.options import PrepareOptions
from data_pipeline.core.randomness import permute

TRAIN, VALID, TEST = range(3)


def shares(options: PrepareOptions) -> np.ndarray:
    """The share of the main source that each split takes: none where it has files of its own."""
    parts = np.array(options.fractions) * [1, not options.valid, not options.test]
    return parts / parts.sum()


class RandomSplitter:
    """Cuts a seeded permutation of each stratum at the shares, so sizes are exact. A plain split is one stratum."""

    def __init__(
        self, sizes: Sequence[int], parts: np.ndarray, seed: int, before: Sequence[int], fold: Sequence[int] = ()
    ) -> None:
        """before: the rows of each stratum that precede those that this splitter gets. fold: as in `--fold`."""
        self.sizes, self.seed, self.seen, self.fold = sizes, seed, list(before), fold
        held = np.floor(np.outer(sizes, parts[1:]) + 0.5)
        largest = np.argmax(sizes)
        held[largest] += (held.sum(axis=0) == 0) & (parts[1:] > 0)
        self.cuts = np.array(sizes)[:, None] - np.stack([held.sum(axis=1), held[:, 1]], axis=1)

    def __call__(self, keys: np.ndarray) -> np.ndarray:
        """The split of the next rows, given the stratum of each."""
        splits = np.empty(len(keys), dtype=np.int64)
        for stratum in np.flatnonzero(np.bincount(keys.astype(int))).tolist():
            rows = np.flatnonzero(keys == stratum)
            ordinals = self.seen[stratum] + np.arange(len(rows))
            places = permute(ordinals, self.sizes[stratum], self.seed, "split", stratum)
            splits[rows] = np.searchsorted(self.cuts[stratum], places, side="right")
            if self.fold:
                (own, folds, draw), kept = self.fold, splits[rows] != TEST
                turns = permute(places[kept], int(self.cuts[stratum, 1]), self.seed, "fold", draw, stratum)
                splits[rows[kept]] = np.where((turns + int(self.cuts[:stratum, 1].sum())) % folds == own, VALID, TRAIN)
            self.seen[stratum] += len(rows)
        return splits


class TimeSplitter:
    """Cuts at two moments, so rows of one moment stay together and later splits are strictly later."""

    def __init__(self, sample: np.ndarray, parts: np.ndarray) -> None:
        moments, counts = np.unique(sample, return_counts=True)
        before = (np.cumsum(counts) - counts) / len(sample)
        starts = np.append(moments, np.inf)
        end = len(moments)
        cuts = []
        for split in (TEST, VALID):
            if parts[split] > 0 and end > 1:
                nearest = np.abs(before - parts[:split].sum()).argmin()
                earliest = 2 if split == TEST and parts[VALID] > 0 else 1
                end = min(max(int(nearest), earliest), end - 1)
            cuts.append(starts[end])
        self.cuts = cuts[::-1]

    def __call__(self, keys: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.cuts, keys, side="right")
