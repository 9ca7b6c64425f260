"""A column of dates or times. It gives the moment as a number, and its month, day, weekday and hour as categories."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import polars as pl

from data_pipeline.core.errors import InputError
from data_pipeline.core.options import PrepareOptions
from data_pipeline.dataset.schema import CALENDAR_FORMS, Feature
from data_pipeline.encoding.kinds.interface import ReadContext, SurveyedColumn
from data_pipeline.encoding.kinds.number import NumberKind
from data_pipeline.encoding.values.notations import read_values
from data_pipeline.encoding.values.survey import commonest
from data_pipeline.encoding.values.times import CLOCK, NOTATIONS
from data_pipeline.encoding.values.zones import UTC_NAMES, from_local, lacks_zone, to_local
from data_pipeline.readers.record_batch import RecordBatch


class DateKind(NumberKind):
    """Once they are read, a date's values are counted, fitted and encoded as numbers are."""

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
    """Since 1970, on the clocks of the column's zone or of UTC."""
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
