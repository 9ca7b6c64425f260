"""A column of dates or times. It gives the moment as a number, and its month, day, weekday and hour as categories."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, tzinfo
from functools import cache
from itertools import pairwise
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from data_pipeline.dataset.schema import CALENDAR_FORMS, DAY, Feature
from data_pipeline.encoding.kinds.feature_kind import Coder
from data_pipeline.encoding.kinds.number import NumberKind, number_input
from data_pipeline.encoding.onnx_graph import OnnxGraph, Value
from data_pipeline.encoding.values.column_survey import ColumnSurvey, commonest
from data_pipeline.encoding.values.notations import ReadContext, read_values
from data_pipeline.encoding.values.times import CLOCK, EPOCH, LARGEST_SECONDS, NOTATIONS, OFFSET, YEAR
from data_pipeline.errors import InputError
from data_pipeline.options import PrepareOptions
from data_pipeline.readers.record_batch import RecordBatch

DAYS_IN_400_YEARS = 146_097
DAYS_FROM_MARCH_OF_YEAR_0_TO_1970 = 719_468
SECONDS_IN = {"hh": 3600.0, "mm": 60.0, "ss": 1.0}
UNPACKED_SHIFT = 2.0**40
"""An input of packed digits also takes seconds since 1970 minus this, so that score.py can pass any time."""
UTC_NAMES = (None, "UTC", "+00:00")
TABLED_YEARS = (1900, 2200)
"""Outside these years a zone keeps the offset that it has at their ends."""


class DateKind(NumberKind):
    """The kind of dates and times. Once read, their values are counted, fitted and encoded as numbers are."""

    forms = ("time", *CALENDAR_FORMS)
    forced_by = ("numeric", "date")

    def infer(self, column: ColumnSurvey, options: PrepareOptions) -> list[Feature] | None:
        notation = _notation(column, options)
        if not (notation or column.holds_dates):
            if column.forced_by == "date":
                cell = column.dates.first_unread or f"column {column.name!r} holds nothing"
                raise InputError(f"{cell}, which is not a time. Correct it, or pass it to --missing.")
            return None
        spelling = column.dates.convention(options, column.table_conventions)
        zone = column.zone or commonest(column.offsets)
        moment = Feature(column.name, column.name, "time", spelling, notation=notation, zone=zone, is_local=True)
        return [moment, *self.companions(moment, column.forced_by)]

    def companions(self, feature: Feature, forced_by: str | None) -> list[Feature]:
        if feature.form != "time" or forced_by == "numeric":  # which asks for the number alone
            return []
        return [replace(feature.unfitted(), name=f"{feature.column}:{form}", form=form) for form in CALENDAR_FORMS]

    def read(self, batch: RecordBatch, features: Sequence[Feature], context: ReadContext) -> Iterator[pl.Series]:
        seconds = _read_seconds(batch, features[0], context)
        moments = (seconds * 1000).cast(pl.Int64).cast(pl.Datetime("ms"))
        for feature in features:
            if feature.form in CALENDAR_FORMS:
                yield getattr(moments.dt, feature.form)().cast(pl.Float64)
            else:
                yield seconds

    def to_onnx(self, graph: OnnxGraph, coder: Coder) -> Value:
        feature = coder.feature
        seconds = _seconds_input(graph, feature)
        if feature.is_local and feature.zone not in UTC_NAMES:
            changes, offsets = offsets_of(str(feature.zone))
            passed = seconds.count_reached(changes) if len(changes) else 0
            seconds = seconds + graph.constant(offsets).apply("Gather", passed)
        return _onnx_date_part(seconds, feature.form)


def _notation(column: ColumnSurvey, options: PrepareOptions) -> str | None:
    """The `Feature.notation` of a column of times that are not all written as dates."""
    if column.clocks.fits and not column.digits.has_numbers:
        return CLOCK
    if column.dates.unread or not column.digits.has_numbers:
        return None
    if column.forced_by == "date":
        return column.digits.forced_notation(column.name)
    if column.forced_by or options.protocol == "bars":
        return None
    return column.digits.notation(column.name, beside_dates=column.dates.read > 0)


def _read_seconds(batch: RecordBatch, feature: Feature, context: ReadContext) -> pl.Series:
    """Read a column as seconds since 1970, on the clocks of the column's zone or of UTC."""
    name = feature.column
    seconds = read_values(batch, name, NOTATIONS[feature.notation], feature.spelling, context)
    if feature.zone in UTC_NAMES:
        return seconds
    text = batch.columns[name].cast(pl.String)
    is_count = text.cast(pl.Float64, strict=False).is_not_null() & (feature.notation == EPOCH)  # the same everywhere
    is_local = seconds.is_not_null() & ~text.str.contains(OFFSET) & ~is_count
    if context.warnings:
        remark = f"which has no zone, so it is taken in that of training, {feature.zone}."
        context.warnings.add(batch, name, is_local.to_numpy(), remark)
    zone = str(feature.zone)
    in_utc = from_local(seconds, zone).zip_with(is_local, seconds) if is_local.any() else seconds
    return to_local(in_utc, zone) if feature.is_local else in_utc


@cache
def offsets_of(zone: str) -> tuple[np.ndarray, np.ndarray]:
    """When a zone's clocks change, and its offset from UTC before the first change and after each, all in seconds.

    zone: such as Europe/Paris or +05:30. Arrow's own tables end in 2037.
    """
    clocks: tzinfo | None = datetime.strptime(zone, "%z").tzinfo if zone[0] in "+-" else ZoneInfo(zone)

    def offset(moment: int) -> float:
        ahead = datetime.fromtimestamp(moment, clocks).utcoffset()
        return ahead.total_seconds() if ahead else 0.0

    def first_change(start: int, stop: int) -> int:
        return start + bisect_left(range(start, stop), True, key=lambda moment: offset(moment) != offset(start))

    first, last = (int((year - 1970) * YEAR) for year in TABLED_YEARS)
    weeks = pairwise(range(first, last, 7 * DAY))
    changes = [first_change(start, stop) for start, stop in weeks if offset(start) != offset(stop)]
    return np.array(changes, float), np.array([offset(moment) for moment in (first, *changes)])


def to_local(seconds: pl.Series, zone: str) -> pl.Series:
    """Seconds since 1970 on the clocks of a zone, from those of UTC."""
    changes, offsets = offsets_of(zone)
    return seconds + pl.Series(offsets[np.searchsorted(changes, seconds.to_numpy(), side="right")])


def from_local(seconds: pl.Series, zone: str) -> pl.Series:
    """The inverse of `to_local`. An hour that came twice, or never, is taken by the offset before the change."""
    changes, offsets = offsets_of(zone)
    local_changes = changes + np.maximum(offsets[:-1], offsets[1:])
    return seconds - pl.Series(offsets[np.searchsorted(local_changes, seconds.to_numpy(), side="right")])


def _seconds_input(graph: OnnxGraph, feature: Feature) -> Value:
    """Add an input of times to the graph, and give their seconds. A time that training had as a number is one here."""
    notation = feature.notation
    if notation == EPOCH:
        meaning = "a time in seconds, milliseconds, microseconds or nanoseconds since 1970"
        return _onnx_epoch_seconds(number_input(graph, feature.column, meaning))
    if notation == CLOCK:
        return number_input(graph, feature.column, "a time of day in seconds since midnight")
    if notation and feature.zone in UTC_NAMES:
        return _onnx_packed_seconds(number_input(graph, feature.column, f"a time as the number {notation}"), notation)
    meaning = f"a time in seconds since 1970, taking one without a zone as {feature.zone or 'UTC'}"
    return number_input(graph, feature.column, meaning)


def _onnx_date_part(seconds: Value, form: str) -> Value:
    """The month and the day are by Howard Hinnant's `civil_from_days`, whose years start in March."""
    if form == "time":
        return seconds
    if form == "hour":
        return seconds % DAY // 3600
    days = seconds // DAY
    if form == "weekday":
        return (days + 3.0) % 7 + 1.0  # 1970 began on a Thursday
    day_of_era = (days + float(DAYS_FROM_MARCH_OF_YEAR_0_TO_1970)) % DAYS_IN_400_YEARS
    year_of_era = (day_of_era - day_of_era // 1460 + day_of_era // 36_524 - day_of_era // 146_096) // 365
    day_of_year = day_of_era - (year_of_era * 365.0 + year_of_era // 4 - year_of_era // 100)
    months_since_march = (day_of_year * 5.0 + 2.0) // 153
    if form == "month":
        return (months_since_march + 2.0) % 12 + 1.0
    return day_of_year - (months_since_march * 153.0 + 2.0) // 5 + 1.0


def _onnx_epoch_seconds(count: Value) -> Value:
    """Convert seconds, milliseconds, microseconds or nanoseconds, which differ in size."""
    size = count.apply("Abs")
    seconds = count
    for thousands in (1, 2, 3):
        seconds = (size >= LARGEST_SECONDS * 1000.0 ** (thousands - 1)).choose(count / 1000.0**thousands, seconds)
    return seconds


def _onnx_packed_seconds(digits: Value, pattern: str) -> Value:
    """Convert a number such as 2024013115, of a pattern such as YYYYMMDDhh, by Hinnant's `days_from_civil`."""
    fields = {}
    for field in re.finditer(r"(.)\1+", pattern):
        fields[field[0]] = digits // 10 ** (len(pattern) - field.end()) % 10 ** len(field[0])
    civil_year = fields["YYYY"] if "YYYY" in fields else fields["YY"] + 2000.0
    year = (fields["MM"] > 2.0).choose(civil_year, civil_year - 1.0)
    day_of_year = ((fields["MM"] + 9.0) % 12 * 153.0 + 2.0) // 5 + fields["DD"] - 1.0
    days = year * 365.0 + year // 4 - year // 100 + year // 400 + day_of_year
    seconds = (days - float(DAYS_FROM_MARCH_OF_YEAR_0_TO_1970)) * float(DAY)
    for name, length in SECONDS_IN.items():
        if name in fields:
            seconds = seconds + fields[name] * length
    return (digits >= 0.0).choose(seconds, digits + UNPACKED_SHIFT)
