"""Find the column that tells when each row of a log happened, from its name and a sample of its values."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from data_pipeline.dataset.schema import Feature
from data_pipeline.encoding.values.column_survey import ColumnSurvey
from data_pipeline.encoding.values.notations import NUMBERS, Notation, Reading, read_times
from data_pipeline.encoding.values.times import CLOCK, EARLIEST_YEAR, NOTATIONS, OTHER_WORDS, TIME_WORDS, YEAR, words_of
from data_pipeline.errors import InputError
from data_pipeline.options import PrepareOptions
from data_pipeline.preparation.leakage import mean_ranks
from data_pipeline.preparation.splitters import cut_moments
from data_pipeline.readers.record_batch import RecordBatch

PERIOD_WORDS = re.compile(r"year|quarter|month|week|period|step")
NO_EVENT_WORDS = re.compile(
    r".*birth.*|dob|born|bday|geburt.*|geboorte.*|naissance|nacimiento|nascimento|nascita|exp|expir.*|until|due"
    r"|deadline|maturity|founded|built|manufactur.*|release.*|first|last|since|prev|previous|next"
)
"""A time with such a word in its name is an attribute of something, and not the time of the row."""
LESSER_WORDS = re.compile(
    r"sign.*|regist.*|join.*|hire.*|open.*|account|member.*|start.*|end.*|clos.*|updated?|modified|load.*|ingest.*"
    r"|etl|export.*|snapshot"
)
"""Such a time is taken only if the table has no better one."""
STAMP_WORDS = re.compile(r".*stamp|ts|dt|epoch|unix.*|date|datetime")
"""A plain number with such a word is a time. With a word such as `time` or `day` it may as well be a duration."""
DATE_PARTS = ("year", "month", "day")
MAX_MISSING_SHARE = 0.2
MIN_ORDER = 0.8
"""The correlation of a column's ranks with the rows' positions, from which the table counts as sorted by it."""
MAX_CYCLE = 31
"""A number with no more values than this may be an hour, a day of the month or the like."""
MIN_TRAINING_SHARE = 0.25
MIN_HELD_OUT_SHARE = 0.02
BEFORE_ALL = -1e300
"""The moment of a row that has no time, which therefore trains."""


def _parse_periods(text: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Numbers, and periods such as 2024-01, 2024-W03 and 2024Q1, as numbers in their order."""
    periods = text.str.extract_groups(r"^(\d{4})[-/_ ]?[A-Z]?(\d\d?)$").struct.unnest().cast(pl.Float64)
    in_order = text.cast(pl.Float64, strict=False).fill_null(100 * periods["1"] + periods["2"])
    return in_order, in_order


PERIODS = replace(NUMBERS, parse=_parse_periods)


@dataclass(frozen=True)
class TimeColumn:
    """A column that may order the rows in time, or a date in columns for its year, its month and its day."""

    names: tuple[str, ...]
    notation: Notation
    convention: str | None = None
    is_date: bool = False
    """Whether its values are seconds since 1970."""
    is_partition: bool = False
    is_named: bool = False
    """Whether the user has named the column. Every row then needs a time."""

    @property
    def name(self) -> str:
        return self.names[0]

    def read(self, batch: RecordBatch, options: PrepareOptions) -> np.ndarray:
        """Each row's time, or NaN."""
        times = np.zeros(len(batch))
        for name in self.names:
            values = Reading(batch.columns[name], self.notation, options.missing).under(self.convention)
            times = 100 * times + batch.by_row(name, values.to_numpy())
        return np.where(np.isfinite(times), times, np.nan)

    def moments(self, batch: RecordBatch, options: PrepareOptions) -> np.ndarray:
        """Each row's time, by which it is split."""
        if self.is_named:
            return read_times(batch, self.name, self.notation, self.convention, options)
        return np.nan_to_num(self.read(batch, options), nan=BEFORE_ALL)


def named_time(survey: ColumnSurvey, options: PrepareOptions) -> TimeColumn:
    tally = survey.as_times
    convention = tally.convention(options, survey.table_conventions)
    return TimeColumn((survey.name,), tally.notation if tally.read else PERIODS, convention, is_named=True)


def has_time_name(name: str) -> bool:
    """Whether the name alone suggests the time of an event."""
    words = words_of(name)
    if not words or OTHER_WORDS.fullmatch(words[-1]) or _has(NO_EVENT_WORDS, name):
        return False
    return _has(TIME_WORDS, name) or _has(PERIOD_WORDS, name)


def _has(words: re.Pattern[str], name: str) -> bool:
    return any(map(words.fullmatch, words_of(name)))


def time_candidates(
    surveys: Sequence[ColumnSurvey], features: Sequence[Feature], partitions: set[str], options: PrepareOptions
) -> Iterator[TimeColumn]:
    """The columns of dates, and the other ones that are named as times. partitions: the keys of `key=value` folders."""
    dates = {feature.column: feature for feature in features if feature.form == "time"}
    for survey in surveys:
        name = survey.name
        if name in dates:
            if dates[name].notation != CLOCK and not _has(NO_EVENT_WORDS, name):
                yield TimeColumn((name,), NOTATIONS[dates[name].notation], dates[name].spelling, is_date=True)
        elif has_time_name(name):
            digits = survey.digits.notation(name, beside_dates=False)
            with suppress(InputError):  # dates that can be read in two ways
                if digits or survey.dates.nearly_fits:
                    convention = survey.dates.convention(options, survey.table_conventions)
                    yield TimeColumn((name,), NOTATIONS[digits], convention, is_date=True)
                else:
                    yield TimeColumn((name,), PERIODS, is_partition=name in partitions)
    numbers = {survey.name.casefold(): survey.name for survey in surveys if survey.numbers.fits}
    if set(DATE_PARTS[:2]) <= numbers.keys():
        yield TimeColumn(tuple(numbers[part] for part in DATE_PARTS if part in numbers), PERIODS)


def event_time(sampled: Sequence[tuple[TimeColumn, np.ndarray]], shares: np.ndarray) -> TimeColumn | None:
    """Choose the column that tells when each row happened, if one does.

    sampled: each candidate, with its values in some rows, in the table's order. shares: of the three splits.

    A doubtful column is taken, since a split by time cannot flatter.
    """
    usable = [(column, times) for column, times in sampled if _can_split(times, shares) and _is_time(column, times)]
    spans = {column: np.ptp(np.nanquantile(times, [0.01, 0.99])) for column, times in usable if column.is_date}
    shortest = min(spans.values(), default=0)

    def doubts(candidate: tuple[TimeColumn, np.ndarray]) -> tuple[float, ...]:
        """The dates of an event's subjects, such as when each signed up, reach further back than the log does."""
        column, times = candidate
        return (
            _has(LESSER_WORDS, column.name),
            not column.is_date,
            -len(column.names),
            round(np.isnan(times).mean(), 2),
            not all(map(TIME_WORDS.fullmatch, words_of(column.name))),
            spans.get(column, 0) > 2 * shortest,
            not _is_sorted(times),
            -len(np.unique(times)),
        )

    return min(usable, key=doubts)[0] if usable else None


def _can_split(times: np.ndarray, shares: np.ndarray) -> bool:
    known = times[~np.isnan(times)]
    if len(known) <= (1 - MAX_MISSING_SHARE) * len(times) or not np.ptp(known):
        return False
    held_out = np.mean(known >= cut_moments(known, shares)[0])
    return bool(min(MIN_HELD_OUT_SHARE, shares[1:].sum() / 2) <= held_out <= 1 - min(MIN_TRAINING_SHARE, shares[0] / 2))


def _is_time(column: TimeColumn, times: np.ndarray) -> bool:
    """A date that reaches back before there were logs, with no name or order to speak for it, is one of birth."""
    if column.is_partition or len(column.names) > 1 or _is_sorted(times):
        return True
    if column.is_date:
        return has_time_name(column.name) or np.nanquantile(times, 0.05) >= (EARLIEST_YEAR - 1970) * YEAR
    words = words_of(column.name)
    is_period = np.nanmin(times) > 100 * EARLIEST_YEAR and _has(PERIOD_WORDS, column.name)
    is_counter = len(words) == 1 and words != ["year"] and len(np.unique(times)) > MAX_CYCLE
    return bool(_has(STAMP_WORDS, column.name) or is_period or is_counter)


def _is_sorted(times: np.ndarray) -> bool:
    """Whether the times are sorted in either direction, but for some rows."""
    ranks = mean_ranks(times[~np.isnan(times)])
    return bool(abs(np.corrcoef(ranks, np.arange(len(ranks)))[0, 1]) >= MIN_ORDER)
