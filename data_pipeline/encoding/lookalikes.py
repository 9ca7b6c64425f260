"""Point out categories that differ only in how they were typed. They stay apart, since 'Aa' and 'aa' may mean to."""

import numpy as np
import polars as pl

from data_pipeline.dataset.schema import FIRST_VALUE, MISSING
from data_pipeline.readers.cell_warnings import CellWarning, CellWarnings
from data_pipeline.readers.record_batch import RecordBatch

KIND = "lookalike"
MOST_VALUES = 1000
"""A column with more holds ids, among which such pairs come by chance."""


def _plain(values: pl.Series) -> pl.Series:
    return values.str.normalize("NFKC").str.to_lowercase().str.strip_chars_end(".")


class Lookalikes:
    """Notes one such value for each column."""

    def __init__(self) -> None:
        self.forms: dict[str, tuple[pl.Series, np.ndarray]] = {}
        """A column's known values made plain, and the codes of the commonest of each."""

    def check(
        self,
        piece: RecordBatch,
        column: str,
        values: pl.Series,
        codes: np.ndarray,
        known: pl.Series,
        oddities: CellWarnings,
    ) -> None:
        """known: the values with their own codes, commonest first."""
        if (column, KIND) in oddities.found or not 0 < len(known) <= MOST_VALUES:
            return
        if column not in self.forms:
            self.forms[column] = (plain := _plain(known)), FIRST_VALUE + plain.is_first_distinct().arg_true().to_numpy()
        plain, usual = self.forms[column]
        if (settled := np.isin(codes, np.r_[MISSING, usual], kind="table")).all():
            return
        others = values.filter(pl.Series(~settled)).unique(maintain_order=True)
        if len(alike := others.filter(_plain(others).is_in(plain.implode()))):
            twin = known.filter(plain == _plain(alike)[0])[0]
            message = (
                f"{piece.cell(column, values == alike[0])}, which counts as another category than {twin!r}. "
                "If they are one, spell them alike."
            )
            oddities.note(CellWarning(column, KIND, message, 0))
