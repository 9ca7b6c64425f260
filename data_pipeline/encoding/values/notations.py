"""Numbers, amounts and dates as people write them. Each has two conventions, and some values are valid in both."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import numpy as np
import polars as pl
import pyarrow as pa

from data_pipeline.dataset.schema import MISSING_NUMBERS
from data_pipeline.errors import InputError
from data_pipeline.options import ReadOptions, flag
from data_pipeline.readers.record_batch import CellWarnings, RecordBatch

CURRENCY = (
    r"[A-Z]{0,2}\$|[€£¥¢₹₩₽₺₪₫₱₦₴฿]|kr\.?|Rs\.?|zł|Kč"
    "|USD|EUR|GBP|JPY|CNY|INR|CHF|CAD|AUD|NZD|SGD|HKD|BRL|MXN|SEK|NOK|DKK|PLN|CZK|RUB|TRY|KRW|ZAR"
)
BEFORE = rf"^([-+(]?)({CURRENCY})\s*([-+(]?[0-9.,].*)$"
AFTER = rf"^(.*[0-9.,])\s*({CURRENCY}|%)(\)?)$"
"""The unit is the second group of both, and the other two groups are the number."""
ACCOUNTING_ZERO = rf"^(?:(?:{CURRENCY})\s*-|-\s*(?:{CURRENCY}))$"
"""Spreadsheets show an amount of nothing as a dash."""
IN_BRACKETS = r"^\([0-9][0-9.,]*\)$"
WITH_DECIMAL_POINT = ("$", "£", "¥", "₹", "Rs", "Rs.", "USD", "GBP", "JPY", "CNY", "INR")
"""Beside these, 1,234 is more than a thousand."""


def _in_plain_signs(text: pl.Series) -> pl.Series:
    return text.str.normalize("NFKC").str.replace("\u2212", "-")


def without_units(text: pl.Series) -> tuple[pl.Series, pl.Series | float]:
    """The bare numbers, and what to divide each by. An amount in brackets is negative."""
    has_unit = text.str.contains(f"{BEFORE}|{AFTER}|{ACCOUNTING_ZERO}|{IN_BRACKETS}").fill_null(False)
    if not has_unit.any():
        return text, 1.0
    bare = text.str.replace(BEFORE, "${1}${3}").zip_with(text.str.contains(BEFORE), text.str.replace(AFTER, "${1}${3}"))
    signed = bare.str.replace(r"^\((.*)\)$", "-${1}").str.replace(ACCOUNTING_ZERO, "0")
    return signed.zip_with(has_unit, text), 1 + 99 * text.str.contains("%", literal=True).cast(pl.Float64)


@dataclass(frozen=True)
class Notation:
    """Numbers or dates: how they are parsed, and what messages call them."""

    noun: str
    option: str
    """The option that chooses between the conventions."""
    conventions: tuple[str, str]
    parse: Callable[[pl.Series], tuple[pl.Series, pl.Series]]
    """Text to Float64 under each convention, with null where that fails."""

    def chosen(self, options: ReadOptions) -> str | None:
        value = getattr(options, self.option)
        return None if value == "auto" else value

    def ambiguity(self, cell: str) -> InputError:
        first, second = (f"{flag(self.option)} {convention}" for convention in self.conventions)
        return InputError(f"{cell}, which can be read in two ways. Pass {first} or {second}.")


def _parse_with_mark(text: pl.Series, decimal_mark: str, thousands_mark: str) -> pl.Series:
    """Digits may be grouped in threes, or in the Indian way."""
    group = f"[{thousands_mark} '\u2019]"
    point = re.escape(decimal_mark)
    whole = rf"\d*|[1-9]\d{{0,2}}({group}\d{{3}})+|[1-9]\d?({group}\d\d)+{group}\d{{3}}"
    is_valid = text.str.contains(rf"^[+-]?({whole})({point}\d*)?([eE][+-]?\d+)?$")
    ungrouped = text.zip_with(is_valid, text.clear(1)).str.replace_all(group, "")
    return ungrouped.str.replace(decimal_mark, ".", literal=True).cast(pl.Float64, strict=False)


def _parse_numbers(text: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Read numbers with a decimal point and a decimal comma. Where the mark cannot matter, both are one object."""
    integers = text.cast(pl.Int64, strict=False)
    if integers.null_count() == text.null_count():
        plain = integers.cast(pl.Float64)
        return plain, plain
    plain = text.cast(pl.Float64, strict=False).fill_nan(None)
    if plain.null_count() == text.null_count():
        has_point = text.str.contains(".", literal=True)
        if not has_point.any():
            return plain, plain
        if not text.str.contains(r"\.[0-9]{3}($|[eE])").any():  # so no point could separate thousands
            return plain, plain.zip_with(~has_point, plain.clear(1))
        with_point = plain
        divisors: pl.Series | float = 1.0
    else:
        text, divisors = without_units(_in_plain_signs(text))
        with_point = plain.fill_null(_parse_with_mark(text, ".", ",") / divisors)
    with_comma = _parse_with_mark(text, ",", ".") / divisors
    is_infinite = plain.is_infinite().fill_null(False)
    if is_infinite.any():
        with_comma = plain.zip_with(is_infinite, with_comma)
    return with_point, with_comma


_CLOCKS = ("", " %H:%M:%S%.f", " %H:%M", " %H:%M:%S%.f%#z", " %H:%M%#z", " %I:%M:%S %p", " %I:%M %p")
_MONTH_NAME = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]*"
DATE_REWRITES = {
    # Packed digits, a web server's log, SAS, a leading weekday as in mail and HTTP, and an hour without minutes.
    r"^(\d{4})(\d\d)(\d\d)[-T_ ](\d\d)(\d\d)(\d\d)": "${1}-${2}-${3} ${4}:${5}:${6}",
    rf"^(\d\d)/({_MONTH_NAME})/(\d{{4}})[: ]": "${1}-${2}-${3} ",
    rf"^(\d\d?)({_MONTH_NAME})(\d{{4}}|\d\d)[: ]": "${1}-${2}-${3} ",
    rf"^(\d\d?)({_MONTH_NAME})(\d{{4}}|\d\d)$": "${1}-${2}-${3}",
    r"^(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*,? ": "",
    r"^(\d{4}-\d\d-\d\d[T ]\d\d)$": "${1}:00",
}
DATE_SHAPES = {
    # The shape of a date, and its format when the day comes first and when the month does.
    r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)": ("%Y-%m-%d", "%Y-%m-%d"),
    r"(\d\d?)[-/.](\d\d?)[-/.](\d{4})": ("%d-%m-%Y", "%m-%d-%Y"),
    r"(\d\d?)/(\d\d?)/(\d\d)": ("%d-%m-%y", "%m-%d-%y"),
    r"(\d\d)[-.](\d\d)[-.](\d\d)": ("%d-%m-%y", "%m-%d-%y"),
    rf"(\d\d?)\.?[- ]({_MONTH_NAME})[- ,]+(\d{{4}})": ("%d-%B-%Y", "%d-%B-%Y"),
    rf"(\d\d?)-({_MONTH_NAME})-(\d\d)": ("%d-%B-%y", "%d-%B-%y"),
    rf"({_MONTH_NAME})\.? (\d\d?),? (\d{{4}})": ("%B-%d-%Y", "%B-%d-%Y"),
}


TYPED_TIME = r"^[0-9]{4}-[0-9]{2}-[0-9]{2}([ T][0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]{1,9})?)?$"
MICROSECONDS_END = len("2000-01-01 00:00:00.000000")
AFTER_DATE = r"(?:(?:T|,? +)(.+?)(?: UTC| GMT|\[[\w/+-]+\])?)?"


def _parse_dates(text: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Seconds since 1970, in UTC where the text has an offset."""
    if text.str.contains(TYPED_TIME).all():
        with suppress(pa.ArrowInvalid):  # Arrow parses these several times as fast
            moments = text.str.head(MICROSECONDS_END).to_arrow().cast(pa.timestamp("us"))
            seconds = pl.Series(moments).dt.epoch("ms") / 1000
            return seconds, seconds
    readings = [pl.repeat(None, len(text), dtype=pl.Float64, eager=True)] * 2
    if text.str.contains("|".join(DATE_REWRITES)).any():
        for pattern, replacement in DATE_REWRITES.items():
            text = text.str.replace(pattern, replacement)
    for shape, formats in DATE_SHAPES.items():
        pattern = f"^{shape}{AFTER_DATE}$"
        matches = text.str.contains(pattern)
        if not matches.any():
            continue
        tidy = text.str.replace(pattern, "${1}-${2}-${3} ${4}").str.strip_chars_end()
        tidy = tidy.zip_with(matches, tidy.clear(1))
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


@cache
def numbers_among(texts: tuple[str, ...]) -> list[float]:
    return pl.Series(texts, dtype=pl.String).cast(pl.Float64, strict=False).drop_nulls().unique().to_list()


class Reading:
    """One column of a record batch, read under the `first` and the `second` convention of a notation."""

    def __init__(self, column: pl.Series, notation: Notation, missing: tuple[str, ...]) -> None:
        self.notation = notation
        self.column = column
        if column.dtype != pl.String and notation == NUMBERS:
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
        if missing_numbers := numbers_among(missing):
            self.first = self.first.replace(missing_numbers, None)
            self.second = self.second.replace(missing_numbers, None)
        if self.first is not self.second:
            self.ambiguous = (self.first != self.second).fill_null(False)

    def evidence(self) -> set[str]:
        """The conventions that some value could only be read by."""
        if self.first is self.second:
            return set()
        only = (self.first.is_not_null() & self.second.is_null(), self.second.is_not_null() & self.first.is_null())
        return {name for name, rows in zip(self.notation.conventions, only, strict=True) if rows.any()}

    def units(self) -> pl.Series | None:
        """Each number's currency or percent sign, if any has one."""
        if self.notation != NUMBERS or self.first is self.second:
            return None
        if self.column.cast(pl.Float64, strict=False).null_count() == self.column.null_count():
            return None
        text = _in_plain_signs(self.column)
        return text.str.extract(BEFORE, 2).fill_null(text.str.extract(AFTER, 2))

    @property
    def has_default(self) -> bool:
        """Whether the ambiguous values are all plain decimals such as 1.234, which need no asking about."""
        return self.notation == NUMBERS and not self.column.filter(self.ambiguous).str.contains(",").any()

    def under(self, convention: str | None) -> pl.Series:
        """The values by that convention. A value that only the other one can read is read by the other."""
        if self.first is self.second:
            return self.first
        if convention == self.notation.conventions[1]:
            return self.second.fill_null(self.first)
        return self.first.fill_null(self.second)


@dataclass(frozen=True)
class ReadContext:
    """What is needed to read cells as values, besides the features."""

    missing: tuple[str, ...]
    """The user's own spellings of a missing value."""
    options: ReadOptions
    warnings: CellWarnings | None = None


def read_values(
    batch: RecordBatch, name: str, notation: Notation, usual: str | None, context: ReadContext, unit: str | None = None
) -> pl.Series:
    """A column as Float64 values or nulls. usual, unit: the convention and the unit of training. Others get a warning.

    Ambiguous values follow the user's option, else the other values of this record batch, else the training files.
    """
    warnings = context.warnings
    reading = Reading(batch.columns[name], notation, context.missing)
    if reading.unread.any():
        raise InputError(
            f"{batch.describe_cell(name, reading.unread)}, which is not {notation.noun}. "
            "Correct it, or pass it to --missing if it means that."
        )
    if warnings and (units := reading.units()) is not None:
        of_training = f"most numbers of training had {unit!r}" if unit else "the numbers of training had no unit"
        remark = f"but {of_training}. Currencies are not converted, and 1% is 0.01."
        warnings.add(batch, name, (units.is_not_null() & units.ne_missing(unit)).to_numpy(), remark)
    convention = notation.chosen(context.options)
    if convention is None and reading.ambiguous.any():
        evidence = reading.evidence()
        convention = evidence.pop() if len(evidence) == 1 else usual
        if convention is None and not reading.has_default:
            raise notation.ambiguity(batch.describe_cell(name, reading.ambiguous))
        if warnings and usual != convention and (usual or convention == "comma"):
            remark = (
                f"which is read as {flag(notation.option)} {convention} would, since other values of the file are "
                "written so. Training had another convention: pass that option, so that every row is read alike."
            )
            warnings.add(batch, name, reading.ambiguous.to_numpy(), remark)
    return reading.under(convention)


def read_times(
    batch: RecordBatch, name: str, notation: Notation, trained: str | None, options: ReadOptions
) -> np.ndarray:
    """Each row's value in the column that orders the rows."""
    times = read_values(batch, name, notation, trained, ReadContext(options.missing, options))
    is_unusable = times.is_infinite().fill_null(True)
    if is_unusable.any():
        cause = "missing" if times.filter(is_unusable).is_null()[0] else "infinite"
        location = batch.location(batch.first_row(name, is_unusable))
        raise InputError(f"{location}: the time in column {name!r} is {cause}.")
    return batch.by_row(name, times.to_numpy())
