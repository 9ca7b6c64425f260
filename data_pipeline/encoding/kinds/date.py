"""A column of dates or times. It gives the moment as a number, and its month, day, weekday and hour as categories."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import polars as pl

from data_pipeline.core.errors import InputError
from data_pipeline.core.options import PrepareOptions
from data_pipeline.dataset.schema import Feature, Form
from data_pipeline.encoding.kinds.interface import FeatureStatistics, FittedFeature, ReadContext, SurveyedColumn
from data_pipeline.encoding.kinds.number import NumberKind
from data_pipeline.encoding.values.notations import read_values
from data_pipeline.encoding.values.survey import commonest
from data_pipeline.encoding.values.times import CLOCK, NOTATIONS, from_local, lacks_zone
from data_pipeline.readers.record_batch import RecordBatch

CALENDAR_FIELDS: tuple[Form, ...] = ("month", "day", "weekday", "hour")
"""Each is also the name of the Polars method that gives it. They are those of UTC."""
UTC_NAMES = (None, "UTC", "+00:00")


class DateKind(NumberKind):
    """Once they are read, a date's values are counted, fitted and encoded as numbers are."""

    forms = ("time", *CALENDAR_FIELDS)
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
        moment = Feature(column.name, column.name, "time", spelling, notation=notation, zone=zone)
        if column.forced_by == "numeric":  # which asks for the number alone
            return [moment]
        return [moment, *(replace(moment, name=f"{column.name}:{form}", form=form) for form in CALENDAR_FIELDS)]

    def read(self, batch: RecordBatch, features: Sequence[Feature], context: ReadContext) -> Iterator[pl.Series]:
        seconds = _read_seconds(batch, features[0], context)
        moments = (seconds * 1000).cast(pl.Int64).cast(pl.Datetime("ms"))
        for feature in features:
            if feature.form in CALENDAR_FIELDS:
                yield getattr(moments.dt, feature.form)().cast(pl.Float64)
            else:
                yield seconds

    def fit(self, feature: Feature, statistics: FeatureStatistics, options: PrepareOptions) -> FittedFeature | None:
        values = min(statistics.frequent.height, options.max_vocabulary)
        if feature.form in CALENDAR_FIELDS and values < 2:
            return None  # such as the hour of plain dates
        return super().fit(feature, statistics, options)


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
    """Since 1970 in UTC."""
    name = feature.column
    notation = NOTATIONS[feature.notation]
    seconds = read_values(batch, name, notation, feature.spelling, context.missing, context.options, context.warnings)
    if feature.zone in UTC_NAMES:
        return seconds
    is_local = lacks_zone(batch.columns[name], feature.notation) & seconds.is_not_null()
    if context.warnings:
        remark = f"which has no zone, so it is taken in that of training, {feature.zone}."
        context.warnings.add(batch, name, is_local.to_numpy(), remark)
    return from_local(seconds, str(feature.zone)).zip_with(is_local, seconds) if is_local.any() else seconds
