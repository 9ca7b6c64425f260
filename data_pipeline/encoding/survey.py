"""Decide from every value of a column whether it holds numbers, dates or text."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import polars as pl

from data_pipeline.core.errors import InputError
from data_pipeline.core.options import PrepareOptions
from data_pipeline.core.progress import log
from data_pipeline.core.warning import warn
from data_pipeline.encoding.spellings import DATES, NUMBERS, Notation, Reading
from data_pipeline.readers.record_batch import RecordBatch

IDENTIFIER = r"^[+-]?(0\d+|\d{16,})$"
"""Digits that a float would change: a leading zero, or more than it holds."""
WITH_UNIT = r"^[-+]?([$€£¥] ?[\d.,]+|[\d.,]+( ?[%$€£¥°]| ?[a-zµ]{1,3}| [A-Za-z]{1,5}))$"


class Trial:
    """How well one notation has read a column so far."""

    def __init__(self, notation: Notation) -> None:
        self.notation = notation
        self.read = self.unread = 0
        self.evidence: set[str] = set()
        self.first_unread = self.first_ambiguous = ""
        self.has_default = True

    @property
    def fits(self) -> bool:
        return self.read > 0 and not self.unread

    def add(self, piece: RecordBatch, name: str, missing: tuple[str, ...]) -> None:
        if self.unread > max(self.read, 100):
            return  # plainly something else, so the rest need not be parsed
        reading = Reading(piece.columns[name], self.notation, missing)
        counts = piece.counts(name)
        self.read += int(counts[~np.isnan(reading.under(None).to_numpy())].sum())
        self.evidence |= reading.evidence()
        if reading.unread.any():
            self.unread += int(counts[reading.unread.to_numpy()].sum())
            self.first_unread = self.first_unread or piece.cell(name, reading.unread)
        if reading.ambiguous.any():
            self.first_ambiguous = self.first_ambiguous or piece.cell(name, reading.ambiguous)
            self.has_default &= reading.has_default(piece.columns[name])

    def findings(self) -> list[Any]:
        return [
            self.read,
            self.unread,
            sorted(self.evidence),
            self.first_unread,
            self.first_ambiguous,
            self.has_default,
        ]

    def merge(self, findings: list[Any]) -> None:
        """Take in the `findings` of the rows that come next."""
        read, unread, evidence, first_unread, first_ambiguous, has_default = findings
        self.read, self.unread = self.read + read, self.unread + unread
        self.evidence.update(evidence)
        self.first_unread = self.first_unread or first_unread
        self.first_ambiguous = self.first_ambiguous or first_ambiguous
        self.has_default &= has_default

    def convention(self, options: PrepareOptions, elsewhere: set[str]) -> str | None:
        """The user's choice, else the column's own evidence, else that of the table's other columns."""
        evidence = self.evidence or elsewhere.intersection(self.notation.conventions)
        convention = self.notation.chosen(options) or (min(evidence) if len(evidence) == 1 else None)
        if convention is None and self.first_ambiguous and (self.evidence or not self.has_default):
            raise self.notation.ambiguity(self.first_ambiguous)
        return convention


class ColumnSurvey:
    def __init__(self, name: str, missing: tuple[str, ...]) -> None:
        self.name, self.missing = name, missing
        self.numbers, self.dates = Trial(NUMBERS), Trial(DATES)
        self.identifier = self.with_unit = ""
        self.seen = False

    def add(self, piece: RecordBatch) -> None:
        column = piece.columns[self.name]
        self.numbers.add(piece, self.name, self.missing)
        if column.dtype != pl.String:
            return
        if self.numbers.unread:
            self.dates.add(piece, self.name, self.missing)
        elif not self.identifier and (found := column.str.contains(IDENTIFIER)).any():
            self.identifier = piece.cell(self.name, found)
        if self.numbers.unread and not self.seen:
            self.seen, sample = True, piece.row_text(self.name).drop_nulls().head(1000)
            if sample.n_unique() > 20 and sample.str.contains(WITH_UNIT).sum() > 0.9 * len(sample):
                self.with_unit = piece.cell(self.name, column.str.contains(WITH_UNIT))

    def findings(self) -> list[Any]:
        return [self.numbers.findings(), self.dates.findings(), self.identifier, self.with_unit]

    def merge(self, findings: list[Any]) -> None:
        numbers, dates, identifier, with_unit = findings
        self.numbers.merge(numbers)
        self.dates.merge(dates)
        self.identifier, self.with_unit = self.identifier or identifier, self.with_unit or with_unit

    def decide(self, forced_numeric: bool = False) -> Trial | None:
        """The trial that reads the whole column, or None for text."""
        if self.dates.fits and not self.numbers.read:
            return self.dates
        if forced_numeric and self.numbers.unread:
            raise InputError(
                f"{self.numbers.first_unread}, which is not a number. Correct it, or pass it to --missing."
            )
        if forced_numeric or (self.numbers.fits and not self.identifier):
            return self.numbers
        return None

    def explain_text(self) -> None:
        """Say why a column that nearly holds numbers or dates is read as categories."""
        for trial in (self.numbers, self.dates):
            if trial.read > 4 * trial.unread > 0:
                warn(
                    f"{trial.first_unread}, which is not {trial.notation.noun}, so the column is read as categories. "
                    "If that value means missing, pass it to --missing.",
                    self.name,
                )
                return
        if self.with_unit:
            warn(f"{self.with_unit}, which is read as a category. To use it as a number, remove the unit.", self.name)
        elif self.identifier and not self.numbers.unread:
            log.info(f"{self.identifier}, so it is read as ids. --numeric reads it as numbers.")


def shared_evidence(surveys: Iterable[ColumnSurvey]) -> set[str]:
    """The conventions that the table's columns of numbers and dates are known to use."""
    return {name for survey in surveys if (trial := survey.decide()) for name in trial.evidence}
