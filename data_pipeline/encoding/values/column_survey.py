"""Decide from every value of a column whether it holds numbers, times, lists or text."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import polars as pl

from data_pipeline.encoding.values.lists import ListSurvey
from data_pipeline.encoding.values.notations import DATES, NUMBERS, Notation, Reading, numbers_among
from data_pipeline.encoding.values.observations import Observations
from data_pipeline.encoding.values.times import CLOCK, NOTATIONS, DigitSurvey, count_offsets
from data_pipeline.options import PrepareOptions
from data_pipeline.progress import log, warn
from data_pipeline.readers.record_batch import RecordBatch

IDENTIFIER = r"^[+-]?(0\d+|\d{16,})$"
"""Digits that a float would change: a leading zero, or more than it holds."""
WITH_UNIT = r"^[-+]?[\d.,]+( ?°| ?[a-zµ]{1,3}| [A-Za-z]{1,5})$"


class ParseTally(Observations):
    """How well one notation has read a column so far."""

    def __init__(self, notation: Notation) -> None:
        self.notation = notation
        self.read = 0
        self.unread = 0
        """Rows whose cell is neither missing nor valid in this notation."""
        self.evidence: set[str] = set()
        """The conventions that some value could only be read by."""
        self.first_unread = ""
        self.first_ambiguous = ""
        self.lacks_default = False
        self.units = Counter[str]()
        """The rows that have each currency or a percent sign."""

    @property
    def is_ruled_out(self) -> bool:
        """Whether the column plainly holds something else, so that the rest need not be parsed."""
        return self.unread > max(self.read, 100)

    @property
    def nearly_fits(self) -> bool:
        return self.read > 4 * self.unread

    @property
    def fits(self) -> bool:
        return self.read > 0 and not self.unread

    def add(self, batch: RecordBatch, name: str, missing: tuple[str, ...]) -> None:
        if self.is_ruled_out:
            return
        reading = Reading(batch.columns[name], self.notation, missing)
        counts = batch.counts(name)
        self.read += int(counts[~np.isnan(reading.under(None).to_numpy())].sum())
        self.evidence |= reading.evidence()
        if (units := reading.units()) is not None:
            by_unit = pl.DataFrame({"unit": units, "rows": counts}).drop_nulls().group_by("unit").sum()
            self.units.update(dict(by_unit.rows()))
        if reading.unread.any():
            self.unread += int(counts[reading.unread.to_numpy()].sum())
            self.first_unread = self.first_unread or batch.describe_cell(name, reading.unread)
        if reading.ambiguous.any():
            self.first_ambiguous = self.first_ambiguous or batch.describe_cell(name, reading.ambiguous)
            self.lacks_default |= not reading.has_default

    def convention(self, options: PrepareOptions, elsewhere: set[str]) -> str | None:
        """The user's choice, else the column's own evidence, else that of the table's other columns."""
        evidence = self.evidence or elsewhere.intersection(self.notation.conventions)
        convention = self.notation.chosen(options)
        if convention is None and len(evidence) == 1:
            (convention,) = evidence
        if convention is None and self.first_ambiguous and (self.evidence or self.lacks_default):
            raise self.notation.ambiguity(self.first_ambiguous)
        return convention


class ColumnSurvey(Observations):
    """What one column has held so far. The kinds of column infer from it."""

    def __init__(self, name: str, missing: tuple[str, ...]) -> None:
        self.name = name
        self.missing = missing
        self.numbers = ParseTally(NUMBERS)
        self.dates = ParseTally(DATES)
        """The tally of dates among the cells that are not plain numbers."""
        self.clocks = ParseTally(NOTATIONS[CLOCK])
        self.digits = DigitSurvey()
        self.offsets = Counter[str]()
        """The rows whose date has each offset from UTC."""
        self.zone: str | None = None
        """The zone that the column's type names, in a file that has types."""
        self.lists = ListSurvey()
        self.first_identifier = ""
        """A description of the first cell with digits that a float would change."""
        self.first_with_unit = ""
        """A description of the first number with a unit, if the column is full of those."""
        self._has_looked_for_units = False
        self.forced_by: str | None = None
        """The option with which the user has said what the column holds."""
        self.table_conventions: set[str] = set()
        """The decimal marks and date orders that the table's columns are known to use."""

    @property
    def holds_dates(self) -> bool:
        return self.dates.fits and not self.digits.has_numbers

    @property
    def is_nearly_plain(self) -> bool:
        """Whether it holds numbers or dates but for a few cells. Their commas and spaces then separate nothing."""
        return self.numbers.nearly_fits or self.dates.nearly_fits

    @property
    def holds_numbers(self) -> bool:
        return self.numbers.fits and not self.first_identifier

    @property
    def as_times(self) -> ParseTally:
        """The better reading of a column that orders the rows."""
        return self.dates if self.dates.read > self.numbers.read else self.numbers

    def add(self, batch: RecordBatch) -> None:
        column = batch.columns[self.name]
        self.numbers.add(batch, self.name, self.missing)
        if not self.dates.is_ruled_out:
            self._look_for_times(batch)
        if column.dtype != pl.String:
            return
        self.lists.add(batch, self.name, self.missing)
        if self.numbers.unread:
            self.clocks.add(batch, self.name, self.missing)
            if not self._has_looked_for_units:
                self._look_for_units(batch)
        elif not self.first_identifier:
            is_identifier = column.str.contains(IDENTIFIER)
            if is_identifier.any():
                self.first_identifier = batch.describe_cell(self.name, is_identifier)

    def _look_for_times(self, batch: RecordBatch) -> None:
        column = batch.columns[self.name]
        numbers = column.cast(pl.Float64, strict=False)
        is_missing = np.isin(numbers.to_numpy(), numbers_among(self.missing))
        self.digits.add(numbers.filter(~is_missing).drop_nulls().drop_nans())
        if numbers.null_count() > column.null_count():
            others = replace(batch, columns={self.name: column.set(numbers.is_not_null(), None)})
            self.dates.add(others, self.name, self.missing)
            if self.dates.read:
                self.offsets += count_offsets(others, self.name)

    def _look_for_units(self, batch: RecordBatch) -> None:
        self._has_looked_for_units = True
        sample = batch.row_text(self.name).drop_nulls().head(1000)
        if sample.n_unique() > 20 and sample.str.contains(WITH_UNIT).sum() > 0.9 * len(sample):
            self.first_with_unit = batch.describe_cell(self.name, batch.columns[self.name].str.contains(WITH_UNIT))

    def explain_text(self) -> None:
        """Say why a column that nearly holds numbers or dates is read as categories."""
        for tally in (self.numbers, self.dates):
            if tally.unread and tally.nearly_fits:
                warn(
                    f"{tally.first_unread}, which is not {tally.notation.noun}, so the column is read as categories. "
                    "If that value means missing, pass it to --missing.",
                    self.name,
                )
                return
        if self.dates.fits:
            warn(f"{self.numbers.first_unread}, among numbers, so the column is read as categories.", self.name)
        elif self.first_with_unit:
            advice = "To use it as a number, remove the unit."
            warn(f"{self.first_with_unit}, which is read as a category. {advice}", self.name)
        elif self.first_identifier and not self.numbers.unread:
            log.info(f"{self.first_identifier}, so it is read as ids. --numeric reads it as numbers.")


def commonest(rows: Counter[str]) -> str | None:
    """The text with the most rows. Of equally common ones, it is the first in the alphabet."""
    return max(sorted(rows), key=rows.__getitem__, default=None)


def share_conventions(surveys: Iterable[ColumnSurvey]) -> None:
    """Give all the columns of a table one set of `table_conventions`."""
    conventions: set[str] = set()
    for survey in surveys:
        survey.table_conventions = conventions
        if survey.holds_dates:
            conventions |= survey.dates.evidence
        elif survey.holds_numbers:
            conventions |= survey.numbers.evidence
