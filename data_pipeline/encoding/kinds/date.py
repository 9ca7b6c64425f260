"""A column of dates or times. It gives the moment as a number, and its month, day, weekday and hour as categories."""

from collections.abc import Iterator, Sequence

import polars as pl

from data_pipeline.core.options import PrepareOptions
from data_pipeline.dataset.schema import Feature, Form
from data_pipeline.encoding.kinds.interface import FeatureStatistics, FittedFeature, ReadContext, SurveyedColumn
from data_pipeline.encoding.kinds.number import NumberKind
from data_pipeline.encoding.values.notations import DATES, read_values
from data_pipeline.readers.record_batch import RecordBatch

CALENDAR_FIELDS: tuple[Form, ...] = ("month", "day", "weekday", "hour")
"""Each is also the name of the Polars method that gives it."""


class DateKind(NumberKind):
    """Once they are read, a date's values are counted, fitted and encoded as numbers are."""

    forms = ("time", *CALENDAR_FIELDS)

    def infer(self, column: SurveyedColumn, options: PrepareOptions) -> list[Feature] | None:
        if not column.survey.holds_dates:
            return None
        spelling = column.survey.dates.convention(options, column.table_conventions)
        moment = Feature(column.name, column.name, "time", spelling)
        if column.is_forced:  # --numeric asks for the number alone
            return [moment]
        return [moment, *(Feature(f"{column.name}:{form}", column.name, form, spelling) for form in CALENDAR_FIELDS)]

    def read(self, batch: RecordBatch, features: Sequence[Feature], context: ReadContext) -> Iterator[pl.Series]:
        first = features[0]
        seconds = read_values(
            batch, first.column, DATES, first.spelling, context.missing, context.options, context.warnings
        )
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
