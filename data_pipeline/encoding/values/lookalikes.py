"""Point out categories that differ only in how they were typed. They stay apart, since 'Aa' and 'aa' may mean to."""

from functools import cached_property

import numpy as np
import polars as pl

from data_pipeline.dataset.schema import FIRST_VALUE, MISSING
from data_pipeline.readers.cell_warnings import CellWarning, CellWarnings
from data_pipeline.readers.record_batch import RecordBatch

KIND = "lookalike"
MOST_VALUES = 1000
"""A column with more holds ids, among which such pairs come by chance."""


def _normalised(values: pl.Series) -> pl.Series:
    return values.str.normalize("NFKC").str.to_lowercase().str.strip_chars_end(".")


class Lookalikes:
    """Notes the first value of a column that looks like another of its categories."""

    def __init__(self, column: str, known: pl.Series) -> None:
        """known: the values that have codes of their own, commonest first."""
        self.column = column
        self.known = known

    @cached_property
    def _known_normalised(self) -> pl.Series:
        return _normalised(self.known)

    @cached_property
    def _usual_codes(self) -> np.ndarray:
        """The code for missing, and that of the commonest in each set of lookalikes."""
        commonest = self._known_normalised.is_first_distinct().arg_true().to_numpy()
        return np.r_[MISSING, FIRST_VALUE + commonest]

    def note(self, batch: RecordBatch, values: pl.Series, codes: np.ndarray, warnings: CellWarnings) -> None:
        if (self.column, KIND) in warnings.found or not 0 < len(self.known) <= MOST_VALUES:
            return
        is_usual = np.isin(codes, self._usual_codes, kind="table")
        if is_usual.all():
            return
        others = values.filter(pl.Series(~is_usual)).unique(maintain_order=True)
        alike = others.filter(_normalised(others).is_in(self._known_normalised.implode()))
        if len(alike):
            usual = self.known.filter(self._known_normalised == _normalised(alike)[0])[0]
            cell = batch.describe_cell(self.column, values == alike[0])
            message = f"{cell}, which counts as another category than {usual!r}. If they are one, spell them alike."
            warnings.note(CellWarning(self.column, KIND, message, 0))
