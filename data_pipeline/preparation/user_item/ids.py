"""The codes of a log's users or items."""

import numpy as np
import polars as pl
import pyarrow as pa

from data_pipeline.encoding.values.vocabulary import Vocabulary


class Ids(Vocabulary):
    """An id's code is its position among the known ones."""

    def __init__(self, known: pa.ChunkedArray | pl.Series) -> None:
        super().__init__(pl.Series(known).cast(pl.String))

    def codes(self, ids: pl.Series) -> np.ndarray:
        """UNKNOWN for an id that the log does not have."""
        positions, _ = self.match(ids.cast(pl.String))
        return positions.astype(np.int64)
