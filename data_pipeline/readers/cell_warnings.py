"""Odd cells, counted as the pieces go by, so that each kind gives one warning for each column."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import polars as pl

from data_pipeline.core.warning import warn
from data_pipeline.readers.record_batch import RecordBatch


class CellWarning(NamedTuple):
    column: str | None
    kind: str
    message: str
    """About the first such cell."""
    rows: int
    """0 where they are not counted."""
    least_share: float = 0.0
    """It is not worth a warning in a smaller share of the rows."""


class CellWarnings:
    """The first cell of each kind in each column, and the number of rows that hold such a cell."""

    def __init__(self) -> None:
        self.found: dict[tuple[str | None, str], CellWarning] = {}
        self.rows = 0
        """Those that were encoded."""
        self.reported: set[tuple[str | None, str]] = set()

    def add(self, piece: RecordBatch, column: str, where: np.ndarray, remark: str, least_share: float = 0.0) -> None:
        """where: true or false for each of the column's entries. remark: what follows the cell in the message."""
        if where.any():
            message = f"{piece.cell(column, pl.Series(where))}, {remark}"
            self.note(CellWarning(column, remark, message, int(piece.counts(column)[where].sum()), least_share))

    def note(self, oddity: CellWarning) -> None:
        key = oddity.column, oddity.kind
        first = self.found.get(key)
        self.found[key] = first._replace(rows=first.rows + oddity.rows) if first else oddity

    def findings(self) -> tuple[int, list[CellWarning]]:
        """As plain JSON values."""
        return self.rows, list(self.found.values())

    def merge(self, findings: tuple[int, Iterable[list]]) -> None:
        """Take in the `findings` of the rows that come next."""
        self.rows += findings[0]
        for each in findings[1]:
            self.note(CellWarning(*each))

    def report(self) -> None:
        """Warn of those that are not yet reported."""
        for key, oddity in self.found.items():
            if key not in self.reported and oddity.rows >= oddity.least_share * self.rows:
                count = f" That is so in {oddity.rows:,} row(s)." if oddity.rows else ""
                warn(oddity.message + count, oddity.column)
        self.reported.update(self.found)
