"""A column of dates or times. It gives the moment as a number, and its month, day, weekday and hour as categories."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import polars as pl

from data_pipeline.dataset.schema import CALENDAR_FORMS, DAY, Feature
from data_pipeline.encoding.kinds.feature_kind import Coder, ReadContext, SurveyedColumn
from data_pipeline.encoding.kinds.number import NumberKind, number_input
from data_pipeline.encoding.onnx_graph import OnnxFeature, OnnxGraph, Value
from data_pipeline.encoding.values.column_survey import commonest
from data_pipeline.encoding.values.notations import read_values
from data_pipeline.encoding.values.times import (
    CLOCK,
    EPOCH,
    LARGEST_SECONDS,
    NOTATIONS,
    UTC_NAMES,
    from_local,
    lacks_zone,
    offsets_of,
    to_local,
)
from data_pipeline.errors import InputError
from data_pipeline.options import PrepareOptions
from data_pipeline.readers.record_batch import RecordBatch

DAYS_IN_400_YEARS = 146_097
DAYS_FROM_MARCH_OF_YEAR_0_TO_1970 = 719_468
SECONDS_IN = {"hh": 3600.0, "mm": 60.0, "ss": 1.0}
UNPACKED_SHIFT = 2.0**40
"""An input of packed digits also takes seconds since 1970 minus this, so that score.py can pass any time."""


class DateKind(NumberKind):
    """The kind of dates and times. Once read, their values are counted, fitted and encoded as numbers are."""

    forms = ("time", *CALENDAR_FORMS)
    forced_by = ("numeric", "date")

    def infer(self, column: SurveyedColumn, options: PrepareOptions) -> list[Feature] | None:
        survey = column.survey
        notation = _notation(column, options)
        if not (notation or survey.holds_dates):
            if column.forced_by == "date":
                cell = survey.dates.first_unread or f"column {column.name!r} holds nothing"
                raise InputError(f"{cell}, which is not a time. Correct it, or pass it to --missing.")
            return None
        spelling = survey.dates.convention(options, column.table_conventions)
        zone = survey.zone or commonest(survey.offsets)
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

    def to_onnx(self, graph: OnnxGraph, coder: Coder) -> OnnxFeature:
        feature = coder.feature
        seconds = _seconds_input(graph, feature)
        if feature.is_local and feature.zone not in UTC_NAMES:
            seconds = _onnx_local_seconds(seconds, str(feature.zone))
        return OnnxFeature(_onnx_date_part(seconds, feature.form), are_numbers=True)


def _notation(column: SurveyedColumn, options: PrepareOptions) -> str | None:
    """The `Feature.notation` of a column of times that are not all written as dates."""
    survey = column.survey
    if survey.clocks.fits and not survey.digits.has_numbers:
        return CLOCK
    if survey.dates.unread or not survey.digits.has_numbers:
        return None
    if column.forced_by == "date":
        return survey.digits.forced_notation(column.name)
    if column.is_forced or options.protocol == "bars":
        return None
    return survey.digits.notation(column.name, beside_dates=survey.dates.read > 0)


def _read_seconds(batch: RecordBatch, feature: Feature, context: ReadContext) -> pl.Series:
    """Read a column as seconds since 1970, on the clocks of the column's zone or of UTC."""
    name = feature.column
    notation = NOTATIONS[feature.notation]
    seconds = read_values(batch, name, notation, feature.spelling, context.missing, context.options, context.warnings)
    if feature.zone in UTC_NAMES:
        return seconds
    is_local = lacks_zone(batch.columns[name], feature.notation) & seconds.is_not_null()
    if context.warnings:
        remark = f"which has no zone, so it is taken in that of training, {feature.zone}."
        context.warnings.add(batch, name, is_local.to_numpy(), remark)
    zone = str(feature.zone)
    in_utc = from_local(seconds, zone).zip_with(is_local, seconds) if is_local.any() else seconds
    return to_local(in_utc, zone) if feature.is_local else in_utc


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


def _onnx_local_seconds(seconds: Value, zone: str) -> Value:
    """The ONNX form of `to_local`."""
    changes, offsets = offsets_of(zone)
    if not len(changes):
        return seconds + float(offsets[0])
    passed = seconds.count_reached(changes)
    return seconds + seconds.graph.constant(offsets).apply("Gather", passed)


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
