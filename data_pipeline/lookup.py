"""Find values in a vocabulary, in a time that does not grow with it. Polars would index it again for each call."""

import numpy as np
import polars as pl


def _keys(values: pl.Series) -> np.ndarray:
    return (values.hash() if values.dtype == pl.String else values).to_numpy()


class Lookup:
    def __init__(self, known: pl.Series) -> None:
        keys = _keys(known)
        self.known, self.order = known, np.argsort(keys).astype(np.uint32)
        self.keys = keys[self.order]

    def __call__(self, values: pl.Series) -> np.ndarray:
        """Each value's place among the known ones, or -1."""
        places = np.full(len(values), -1, np.int32)
        if not len(self.keys):
            return places
        keys = _keys(values)
        waiting = np.argsort(keys)  # a search in order stays in the cache
        at = np.searchsorted(self.keys, keys[waiting])
        while len(waiting):  # again only for texts that share a hash
            hit = (at < len(self.keys)) & (self.keys.take(at, mode="clip") == keys[waiting])
            waiting, at = waiting[hit], at[hit]
            same = (self.known.gather(self.order[at]) == values.gather(waiting)).fill_null(False).to_numpy()
            places[waiting[same]] = self.order[at[same]]
            waiting, at = waiting[~same], at[~same] + 1
        return places
