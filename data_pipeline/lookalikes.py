"""Point out categories that differ only in how they were typed. They stay apart, since 'Aa' and 'aa' may mean to."""

from collections.abc import Callable

import numpy as np
import polars as pl

from data_pipeline.pieces import Piece
from data_pipeline.progress import log
from data_pipeline.schema import FIRST_VALUE, MISSING

MOST_VALUES = 1000
"""A column with more holds ids, among which such pairs come by chance."""


def _plain(values: pl.Series) -> pl.Series:
    return values.str.normalize("NFKC").str.to_lowercase().str.strip_chars_end(".")


class Lookalikes:
    """Warns once for each column."""

    def __init__(self, warn: Callable[[str], object] = log.warning, like: "Lookalikes | None" = None) -> None:
        """like: one for the same encoder."""
        self.warn = warn
        self.forms: dict[str, tuple[pl.Series, np.ndarray]] = like.forms if like else {}
        """A column's known values made plain, and the codes of the commonest of each."""
        self.warned: dict[str, str] = {}
        """The warning for each column."""

    def check(self, piece: Piece, column: str, values: pl.Series, codes: np.ndarray, known: pl.Series) -> None:
        """known: the values with their own codes, commonest first."""
        if column in self.warned or not 0 < len(known) <= MOST_VALUES:
            return
        if column not in self.forms:
            self.forms[column] = (plain := _plain(known)), FIRST_VALUE + plain.is_first_distinct().arg_true().to_numpy()
        plain, usual = self.forms[column]
        if (settled := np.isin(codes, np.r_[MISSING, usual], kind="table")).all():
            return
        others = values.filter(pl.Series(~settled)).unique(maintain_order=True)
        if len(alike := others.filter(_plain(others).is_in(plain.implode()))):
            twin = known.filter(plain == _plain(alike)[0])[0]
            self.warned[column] = (
                f"{piece.cell(column, values == alike[0])}, which counts as another category than {twin!r}. "
                "If they are one, spell them alike."
            )
            self.warn(self.warned[column])
