"""The codes of a log's users or items."""

import numpy as np
import polars as pl
import pyarrow as pa

from data_pipeline.encoding.vocabulary import Vocabulary


class Ids(Vocabulary):
    """An id's code is its place among the known ones."""

    def __init__(self, known: pa.ChunkedArray | pl.Series) -> None:
        super().__init__(pl.Series(known).cast(pl.String))

    def codes(self, ids: pl.Series) -> np.ndarray:
        """UNKNOWN for an id that the log does not have."""
        return self.match(ids.cast(pl.String))[0].astype(np.int64)
