"""Numbers and dates as people write them. Each has two conventions, and some values are valid in both."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl

from data_pipeline.core.errors import InputError
from data_pipeline.core.options import ReadOptions, flag
from data_pipeline.dataset.schema import MISSING_NUMBERS
from data_pipeline.readers.cell_warnings import CellWarnings
from data_pipeline.readers.record_batch import RecordBatch


@dataclass(frozen=True)
class Notation:
    noun: str
    option: str
    conventions: tuple[str, str]
    parse: Callable[[pl.Series], tuple[pl.Series, pl.Series]]
    """Text to Float64 under each convention, with null where that fails."""

    def chosen(self, options: ReadOptions) -> str | None:
        value = getattr(options, self.option)
        return None if value == "auto" else value

    def ambiguity(self, cell: str) -> InputError:
        first, second = (f"{flag(self.option)} {convention}" for convention in self.conventions)
        return InputError(f"{cell}, which can be read in two ways. Pass {first} or {second}.")


def _parse_numbers(text: pl.Series) -> tuple[pl.Series, pl.Series]:
    if (integers := text.cast(pl.Int64, strict=False)).null_count() == text.null_count():
        return (plain := integers.cast(pl.Float64)), plain
    plain = text.cast(pl.Float64, strict=False).fill_nan(None)
    if plain.null_count() == text.null_count():
        if not text.str.contains(".", literal=True).any():
            return plain, plain
    else:
        text = text.str.normalize("NFKC").str.replace("\u2212", "-")

    def under(mark: str, other: str) -> pl.Series:
        group, point = f"[{other} '\u2019]", re.escape(mark)
        whole = rf"\d*|[1-9]\d{{0,2}}({group}\d{{3}})+|[1-9]\d?({group}\d\d)+{group}\d{{3}}"
        valid = text.str.contains(rf"^[+-]?({whole})({point}\d*)?([eE][+-]?\d+)?$")
        digits = text.to_frame("text").select(pl.when(valid).then("text")).to_series()
        return digits.str.replace_all(group, "").str.replace(mark, ".", literal=True).cast(pl.Float64, strict=False)

    with_point = plain if plain.null_count() == text.null_count() else plain.fill_null(under(".", ","))
    with_comma = under(",", ".")
    if (infinite := plain.is_infinite().fill_null(False)).any():
        with_comma = plain.zip_with(infinite, with_comma)
    return with_point, with_comma


_CLOCKS = ("", " %H:%M:%S%.f", " %H:%M", " %H:%M:%S%.f%#z", " %H:%M%#z", " %I:%M:%S %p", " %I:%M %p")
_MONTH_NAME = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]*"
_SHAPES = {
    # The shape of a date, and its format when the day comes first and when the month does.
    r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)": ("%Y-%m-%d", "%Y-%m-%d"),
    r"(\d\d?)[-/.](\d\d?)[-/.](\d{4})": ("%d-%m-%Y", "%m-%d-%Y"),
    r"(\d\d?)/(\d\d?)/(\d\d)": ("%d-%m-%y", "%m-%d-%y"),
    r"(\d\d)[-.](\d\d)[-.](\d\d)": ("%d-%m-%y", "%m-%d-%y"),
    rf"(\d\d?)\.?[- ]({_MONTH_NAME})[- ,]+(\d{{4}})": ("%d-%B-%Y", "%d-%B-%Y"),
    rf"(\d\d?)-({_MONTH_NAME})-(\d\d)": ("%d-%B-%y", "%d-%B-%y"),
    rf"({_MONTH_NAME})\.? (\d\d?),? (\d{{4}})": ("%B-%d-%Y", "%B-%d-%Y"),
}


def _parse_dates(text: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Seconds since 1970, in UTC where the text has an offset."""
    readings = [pl.repeat(None, len(text), dtype=pl.Float64, eager=True)] * 2
    for shape, formats in _SHAPES.items():
        pattern = rf"^{shape}(?:(?:T|,? +)(.+?)(?: UTC)?)?$"
        if not (matches := text.str.contains(pattern)).any():
            continue
        tidy = text.str.replace(pattern, "${1}-${2}-${3} ${4}").str.strip_chars_end()
        tidy = tidy.to_frame("text").select(pl.when(matches).then("text")).to_series()
        parsed = {day: _parse_clocks(tidy, day) for day in set(formats)}
        readings = [reading.fill_null(parsed[day]) for reading, day in zip(readings, formats, strict=True)]
        if readings[0].null_count() == text.null_count():
            break
    return readings[0], readings[1]


def _parse_clocks(text: pl.Series, day: str) -> pl.Series:
    seconds = pl.repeat(None, len(text), dtype=pl.Float64, eager=True)
    for clock in _CLOCKS:
        seconds = seconds.fill_null(text.str.to_datetime(day + clock, strict=False).dt.epoch("ms") / 1000)
        if seconds.null_count() == text.null_count():
            break
    return seconds


NUMBERS = Notation("a number", "decimal", ("point", "comma"), _parse_numbers)
DATES = Notation("a date", "date_order", ("day-first", "month-first"), _parse_dates)


class Reading:
    """One column of a piece, read under both conventions of a notation."""

    def __init__(self, column: pl.Series, notation: Notation, missing: tuple[str, ...]) -> None:
        self.notation = notation
        if column.dtype != pl.String and notation is NUMBERS:
            self.first = self.second = column.cast(pl.Float64)
        else:
            column = column.cast(pl.String)
            self.first, self.second = notation.parse(column)
        self.unread = self.ambiguous = pl.Series(np.zeros(len(column), bool))
        # A call to Polars takes longer than a column's distinct values do, so plain numbers go through few.
        if self.first.null_count() > column.null_count():
            self.unread = column.is_not_null() & self.first.is_null() & self.second.is_null()
        if self.unread.any():
            self.unread &= ~column.str.to_lowercase().is_in([*MISSING_NUMBERS, *map(str.lower, missing)])
        if missing and (numbers := pl.Series(missing).cast(pl.Float64, strict=False).drop_nulls().unique().to_list()):
            self.first, self.second = self.first.replace(numbers, None), self.second.replace(numbers, None)
        if self.first is not self.second:
            self.ambiguous = (self.first != self.second).fill_null(False)

    def evidence(self) -> set[str]:
        """The conventions that some value could only be read by."""
        if self.first is self.second:
            return set()
        only = (self.first.is_not_null() & self.second.is_null(), self.second.is_not_null() & self.first.is_null())
        return {name for name, rows in zip(self.notation.conventions, only, strict=True) if rows.any()}

    def has_default(self, column: pl.Series) -> bool:
        """Whether the ambiguous values are all plain decimals such as 1.234, which need no asking about."""
        return self.notation is NUMBERS and not column.filter(self.ambiguous).str.contains(",", literal=True).any()

    def under(self, convention: str | None) -> pl.Series:
        if self.first is self.second:
            return self.first
        if convention == self.notation.conventions[1]:
            return self.second.fill_null(self.first)
        return self.first.fill_null(self.second)


def read_values(
    piece: RecordBatch,
    name: str,
    notation: Notation,
    trained: str | None,
    missing: tuple[str, ...],
    options: ReadOptions,
    oddities: CellWarnings | None = None,
) -> pl.Series:
    """A column as Float64 values or nulls.

    Ambiguous values follow the user's option, else the other values of this piece, else the training files.
    """
    column = piece.columns[name]
    reading = Reading(column, notation, missing)
    if reading.unread.any():
        raise InputError(
            f"{piece.cell(name, reading.unread)}, which is not {notation.noun}. "
            "Correct it, or pass it to --missing if it means that."
        )
    convention = notation.chosen(options)
    if convention is None and reading.ambiguous.any():
        evidence = reading.evidence()
        convention = evidence.pop() if len(evidence) == 1 else trained
        if convention is None and not reading.has_default(column):
            raise notation.ambiguity(piece.cell(name, reading.ambiguous))
        if oddities and trained != convention and (trained or convention == "comma"):
            remark = (
                f"which is read as {flag(notation.option)} {convention} would, since other values of the file are "
                "written so. Training had another convention: pass that option, so that every row is read alike."
            )
            oddities.add(piece, name, reading.ambiguous.to_numpy(), remark)
    return reading.under(convention)


def read_times(
    piece: RecordBatch, name: str, notation: Notation, trained: str | None, options: ReadOptions
) -> np.ndarray:
    """Each row's value in the column that orders the rows."""
    times = read_values(piece, name, notation, trained, options.missing, options)
    if (unusable := times.is_infinite().fill_null(True)).any():
        cause = "missing" if times.filter(unusable).is_null()[0] else "infinite"
        raise InputError(f"{piece.place(piece.first_row(name, unusable))}: the time in column {name!r} is {cause}.")
    return piece.by_row(name, times.to_numpy())
