"""Find values in a vocabulary, in a time that does not grow with it. Polars would index it again for each call."""

import numpy as np
import polars as pl


def _keys(values: pl.Series) -> np.ndarray:
    return values.hash().to_numpy()


class Lookup:
    def __init__(self, known: pl.Series) -> None:
        keys = _keys(known)
        self.known, self.order = known, np.argsort(keys).astype(np.int32)
        self.keys, self.shift = np.append(keys[self.order], ~np.uint64(0)), 63 - len(keys).bit_length()
        sizes = np.bincount((keys >> self.shift).astype(np.intp), minlength=1 << (64 - self.shift))
        self.starts = (sizes.cumsum() - sizes).astype(np.int32)
        """Where the keys with each value of the top bits start."""

    def _search(self, keys: np.ndarray) -> np.ndarray:
        """As `searchsorted`, which would take a step for each bit of the size."""
        at = self.starts.take((keys >> self.shift).view(np.int64))
        behind = np.flatnonzero(self.keys.take(at) < keys)
        while len(behind):
            at[behind] += 1
            behind = behind[self.keys.take(at[behind]) < keys[behind]]
        return at

    def __call__(self, values: pl.Series) -> np.ndarray:
        """Each value's place among the known ones, or -1."""
        places, at = np.full(len(values), -1, np.int32), self._search(keys := _keys(values))
        waiting = np.flatnonzero((self.keys.take(at) == keys) & (at < len(self.order)))
        while len(waiting):  # again only for texts that share a hash
            found = self.order.take(at[waiting])
            same = self.known.gather(found).eq_missing(values.gather(waiting)).to_numpy()
            places[waiting], waiting = np.where(same, found, -1), waiting[~same]
            at[waiting] += 1
            waiting = waiting[(self.keys.take(at[waiting]) == keys[waiting]) & (at[waiting] < len(self.order))]
        return places
