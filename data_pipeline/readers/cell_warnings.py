"""Doubtful cells, counted as the record batches go by, so that each kind gives one warning for each column."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import polars as pl

from data_pipeline.core.warning import warn
from data_pipeline.readers.record_batch import RecordBatch


class CellWarning(NamedTuple):
    """One kind of doubtful cell in one column."""

    column: str | None
    kind: str
    message: str
    """About the first such cell."""
    rows: int
    """How many rows hold such a cell, or 0 where they are not counted."""
    least_share: float = 0.0
    """It is not worth a warning in a smaller share of the rows."""


class CellWarnings:
    """The first cell of each kind in each column, and the number of rows that hold such a cell."""

    def __init__(self) -> None:
        self.found: dict[tuple[str | None, str], CellWarning] = {}
        self.reported: set[tuple[str | None, str]] = set()
        self.encoded_rows = 0

    def add(self, batch: RecordBatch, column: str, where: np.ndarray, remark: str, least_share: float = 0.0) -> None:
        """where: true or false for each of the column's entries. remark: what follows the cell in the message."""
        if where.any():
            message = f"{batch.describe_cell(column, pl.Series(where))}, {remark}"
            rows = int(batch.counts(column)[where].sum())
            self.note(CellWarning(column, remark, message, rows, least_share))

    def note(self, warning: CellWarning) -> None:
        key = warning.column, warning.kind
        first = self.found.get(key)
        self.found[key] = first._replace(rows=first.rows + warning.rows) if first else warning

    def findings(self) -> tuple[int, list[CellWarning]]:
        """The state as plain JSON values."""
        return self.encoded_rows, list(self.found.values())

    def merge(self, findings: tuple[int, Iterable[list]]) -> None:
        """Take in the `findings` of the rows that come next."""
        encoded_rows, warnings = findings
        self.encoded_rows += encoded_rows
        for fields in warnings:
            self.note(CellWarning(*fields))

    def report(self) -> None:
        """Warn of those that are not yet reported."""
        for key, warning in self.found.items():
            if key not in self.reported and warning.rows >= warning.least_share * self.encoded_rows:
                count = f" That is so in {warning.rows:,} row(s)." if warning.rows else ""
                warn(warning.message + count, warning.column)
        self.reported.update(self.found)
