"""Find values in a vocabulary, in a time that does not grow with it. Polars would index it again for each call."""

import numpy as np
import polars as pl


def _keys(values: pl.Series) -> np.ndarray:
    return values.hash().to_numpy()


class Lookup:
    """A hash table that is searched for many values at once: the sorted hashes, with an index by their top bits."""

    def __init__(self, known: pl.Series) -> None:
        keys = _keys(known)
        self.known = known
        self.order = np.argsort(keys).astype(np.int32)
        self.keys = np.append(keys[self.order], ~np.uint64(0))  # the largest key ends every search
        self.shift = 63 - len(keys).bit_length()
        sizes = np.bincount((keys >> self.shift).astype(np.intp), minlength=1 << (64 - self.shift))
        self.starts = (sizes.cumsum() - sizes).astype(np.int32)
        """Where the keys with each value of the top bits start."""

    def _search(self, keys: np.ndarray) -> np.ndarray:
        """As `searchsorted`, which would take a step for each bit of the size."""
        slots = self.starts.take((keys >> self.shift).view(np.int64))
        behind = np.flatnonzero(self.keys.take(slots) < keys)
        while len(behind):
            slots[behind] += 1
            behind = behind[self.keys.take(slots[behind]) < keys[behind]]
        return slots

    def _holds(self, slots: np.ndarray, keys: np.ndarray) -> np.ndarray:
        return (self.keys.take(slots) == keys) & (slots < len(self.order))

    def __call__(self, values: pl.Series) -> np.ndarray:
        """Each value's position among the known ones, or -1."""
        keys = _keys(values)
        slots = self._search(keys)
        positions = np.full(len(values), -1, np.int32)
        pending = np.flatnonzero(self._holds(slots, keys))
        while len(pending):  # again only for texts that share a hash
            candidates = self.order.take(slots[pending])
            is_same = self.known.gather(candidates).eq_missing(values.gather(pending)).to_numpy()
            positions[pending] = np.where(is_same, candidates, -1)
            pending = pending[~is_same]
            slots[pending] += 1
            pending = pending[self._holds(slots[pending], keys[pending])]
        return positions
