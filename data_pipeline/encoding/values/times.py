"""Times that are not written as dates (counts since 1970, packed digits, times of day), and offsets from UTC."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from data_pipeline.dataset.schema import DAY
from data_pipeline.encoding.values.notations import DATES, Notation
from data_pipeline.progress import warn
from data_pipeline.readers.record_batch import RecordBatch

EPOCH = "epoch"
CLOCK = "clock"
PACKED = ("YYYYMMDD", "YYYYMMDDhh", "YYYYMMDDhhmm", "YYYYMMDDhhmmss", "YYMMDDhh", "YYMMDD")
"""The patterns of packed digits. The first that fits a column is taken."""
LARGEST_SECONDS = 1e11
"""The year 5138. A larger count is of milliseconds, microseconds or nanoseconds."""
SENTINELS = (0, -1)
"""Counts that stand for 'never', and say nothing of what a column holds."""
EARLIEST_YEAR = 1980
LATEST_YEAR = 2099
YEAR = 365.25 * DAY
TIME_WORDS = re.compile(
    r".*time.*|.*stamp|(start|end|birth|event|log|order)?date(key)?|ts|dt|ds|at|when|day|hour|epoch|unix|utc|millis"
    r"|created|updated|modified|expires|seen"
)
OTHER_WORDS = re.compile(
    r".*id|key|no|num|number|code|phone|mobile|tel|account|ssn|sku|isbn|ip|hash|amount|price|revenue|total|count"
    r"|size|bytes|population|duration|elapsed"
)
"""Words of a column's name that speak for a time, and against one."""
OFFSET = r"(?::\d\d|[-T_ ]\d{6})(?:\.\d+)? ?(Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)(?:\[[\w/+-]+\]| UTC)?$"


def _epoch_seconds(counts: pl.Series) -> pl.Series:
    """Each count's unit follows from its size. One past the year 5138 in nanoseconds gives null."""
    values = counts.to_numpy()
    thousands = np.searchsorted(LARGEST_SECONDS * 1000.0 ** np.arange(4), np.abs(values), side="right")
    return pl.Series(values / np.array([1, 1e3, 1e6, 1e9, np.nan])[thousands], nan_to_null=True)


def _packed_seconds(pattern: str, numbers: pl.Series) -> pl.Series:
    digits = numbers.cast(pl.Int64, strict=False).cast(pl.String).str.zfill(len(pattern))
    fits = (digits.str.len_bytes() == len(pattern)) & (numbers == numbers.floor())
    century = "" if pattern.startswith("YYYY") else "20"
    moments = (century + digits).str.pad_end(14, "0").str.to_datetime("%Y%m%d%H%M%S", strict=False)
    return (moments.dt.epoch("ms") / 1000).set(~fits.fill_null(False), None)


def _numbers_or_dates(to_seconds: Callable[[pl.Series], pl.Series], text: pl.Series) -> tuple[pl.Series, pl.Series]:
    numbers = text.cast(pl.Float64, strict=False)
    seconds = to_seconds(numbers)
    if numbers.null_count() == text.null_count():
        return seconds, seconds
    day_first, month_first = DATES.parse(text)
    return seconds.fill_null(day_first), seconds.fill_null(month_first)


def _parse_clock(text: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Read a time of day as that time on the first day of 1970."""
    is_clock = text.str.contains(r"^\d\d?:\d\d").fill_null(False)
    seconds, _ = DATES.parse(("1970-01-01 " + text).set(~is_clock, None))
    return seconds, seconds


def _of_digits(noun: str, to_seconds: Callable[[pl.Series], pl.Series]) -> Notation:
    return replace(DATES, noun=f"a date or {noun}", parse=partial(_numbers_or_dates, to_seconds))


NOTATIONS: dict[str | None, Notation] = {
    None: DATES,
    CLOCK: replace(DATES, noun="a time of day", parse=_parse_clock),
    EPOCH: _of_digits("a count of seconds since 1970", _epoch_seconds),
    **{pattern: _of_digits(f"a time written as {pattern}", partial(_packed_seconds, pattern)) for pattern in PACKED},
}
"""The notations of times, by `Feature.notation`."""


class DigitSurvey:
    """Whether the plain numbers of a column could be times."""

    def __init__(self) -> None:
        self.patterns = list(PACKED)
        """The patterns that every number fits."""
        self.low = np.inf
        self.high = -np.inf
        """The range of the numbers as seconds since 1970, without the sentinels."""
        self.largest = -1.0
        """The largest size of a number as it is written. It is negative until there is a number."""

    @property
    def has_numbers(self) -> bool:
        return self.largest >= 0

    def add(self, numbers: pl.Series) -> None:
        """Take in some numbers, which are Float64 without nulls."""
        values = numbers.to_numpy()
        if not len(values):
            return
        low, high = values.min(), values.max()
        self.largest = max(self.largest, float(max(-low, high)))
        self.patterns = [pattern for pattern in self.patterns if _fits(pattern, numbers, low, high)]
        if self.patterns or self.low >= (EARLIEST_YEAR - 1970) * YEAR:  # otherwise they are plainly no times
            seconds = _epoch_seconds(numbers.filter(~np.isin(values, SENTINELS))).fill_null(0).to_numpy()
            self.low = float(seconds.min(initial=self.low))
            self.high = float(seconds.max(initial=self.high))

    def findings(self) -> list[Any]:
        return [self.patterns, self.low, self.high, self.largest]

    def merge(self, findings: list[Any]) -> None:
        patterns, low, high, largest = findings
        self.patterns = [pattern for pattern in self.patterns if pattern in patterns]
        self.low = min(self.low, low)
        self.high = max(self.high, high)
        self.largest = max(self.largest, largest)

    def forced_notation(self, column: str) -> str:
        if self.patterns:
            return self.patterns[0]
        if self.low < (EARLIEST_YEAR - 1970) * YEAR or self.high >= (LATEST_YEAR + 1 - 1970) * YEAR:
            years = f"outside the years {EARLIEST_YEAR} to {LATEST_YEAR}"
            warn(f"column {column!r} is read as counts since 1970, and so has times {years}. Check its unit.", column)
        return EPOCH

    def notation(self, column: str, beside_dates: bool) -> str | None:
        """How the numbers are times, if they clearly are. Ids look much the same, so the column's name counts too."""
        words = words_of(column)
        is_named_as_other = bool(words and OTHER_WORDS.fullmatch(words[-1]))
        is_expected = beside_dates or any(map(TIME_WORDS.fullmatch, words))
        if self.low >= self.high and not beside_dates:
            return None
        for pattern in self.patterns:
            if is_expected or (pattern.startswith("YYYY") and not is_named_as_other):
                return pattern
        first_year, last_year = 1970 + self.low / YEAR, 1970 + self.high / YEAR
        if is_named_as_other and not beside_dates:
            return None
        if is_expected:
            return EPOCH if first_year >= EARLIEST_YEAR and last_year < LATEST_YEAR + 1 else None
        is_recent = first_year >= 2005 and last_year < 2035 and self.high - self.low >= DAY
        return EPOCH if is_recent and self.largest < 1000 * LARGEST_SECONDS else None


def _fits(pattern: str, numbers: pl.Series, low: float, high: float) -> bool:
    """A year of four digits lies from 1900 to 2099, or is the 9999 that stands for 'no end'."""
    if not 10 ** (len(pattern) - 2) <= low <= high < 10 ** len(pattern):
        return False
    if pattern.startswith("YYYY"):
        years = numbers // 10 ** (len(pattern) - 4)
        if not (years.is_between(1900, 2099) | (years == 9999)).all():
            return False
    return not _packed_seconds(pattern, numbers).null_count()


def words_of(name: str) -> list[str]:
    """The words of a column's name, in lower case."""
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def count_offsets(batch: RecordBatch, name: str) -> Counter[str]:
    """The rows of a column of dates that have each offset, which is spelt as +05:30."""
    offsets = pl.DataFrame({"offset": batch.columns[name].str.extract(OFFSET), "rows": batch.counts(name)})
    rows = Counter[str]()
    for offset, count in offsets.drop_nulls().group_by("offset").sum().iter_rows():
        digits = offset.replace(":", "").ljust(5, "0") if offset[0] in "+-" else "+0000"
        rows[f"{digits[:3]}:{digits[3:]}"] += count
    return rows
