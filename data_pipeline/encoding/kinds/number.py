"""A column of numbers. It gives a standardised number and a code: a common whole number's own, or that of its bin.

Under `--protocol bars` it gives only a code, for its bucket by the BARS benchmark's formula.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
import polars as pl

from data_pipeline.core.errors import InputError
from data_pipeline.core.options import PrepareOptions
from data_pipeline.dataset.profiles import Profile
from data_pipeline.dataset.schema import LIMIT, Feature, Form
from data_pipeline.encoding.kinds.interface import (
    Coder,
    FeatureKind,
    FeatureStatistics,
    FittedFeature,
    ReadContext,
    SurveyedColumn,
)
from data_pipeline.encoding.values.amounts import WITH_DECIMAL_POINT
from data_pipeline.encoding.values.lookup import Lookup
from data_pipeline.encoding.values.notations import NUMBERS, read_values
from data_pipeline.encoding.values.quantities import COMMON_COUNT, behaves_like_ids, fit_edges, fit_scale
from data_pipeline.encoding.values.respelling import EXACT_BELOW, as_flags, note_lost_digits
from data_pipeline.encoding.values.survey import commonest
from data_pipeline.readers.cell_warnings import CellWarnings
from data_pipeline.readers.record_batch import RecordBatch

STRAY_SHARE = 0.001
INFINITE = "an infinite value, which is taken as the column's extreme."


def bars_bucket(values: np.ndarray) -> np.ndarray:
    """floor(ln(x)^2) above 2, and the whole part of x otherwise, as in the BARS benchmark."""
    return np.where(values > 2, np.floor(np.log(np.maximum(values, 2)) ** 2), np.trunc(values))


class NumberKind(FeatureKind):
    """Takes a column in which every value is a number or missing, unless the numbers are written as ids are."""

    forms: ClassVar[tuple[str, ...]] = ("number", "bars")
    forced_by: ClassVar[tuple[str, ...]] = ("numeric",)

    def infer(self, column: SurveyedColumn, options: PrepareOptions) -> list[Feature] | None:
        numbers = column.survey.numbers
        if column.is_forced and numbers.unread:
            raise InputError(f"{numbers.first_unread}, which is not a number. Correct it, or pass it to --missing.")
        if not (column.is_forced or column.survey.holds_numbers):
            return None
        unit = commonest(numbers.units)
        spelling = numbers.convention(options, {"point"} if unit in WITH_DECIMAL_POINT else column.table_conventions)
        form: Form = "bars" if options.protocol == "bars" else "number"
        return [Feature(column.name, column.name, form, spelling, unit=unit)]

    def read(self, batch: RecordBatch, features: Sequence[Feature], context: ReadContext) -> Iterator[pl.Series]:
        for feature in features:
            cells = _with_flags_as_digits(batch, feature.column, context.missing) if feature.is_flag else batch
            reading = (context.missing, context.options, context.warnings)
            values = read_values(cells, feature.column, NUMBERS, feature.spelling, *reading, unit=feature.unit)
            if feature.form == "bars":
                values = pl.Series(bars_bucket(values.to_numpy()), nan_to_null=True)
            yield values

    def countable(self, values: pl.Series, counts: np.ndarray) -> tuple[pl.Series, np.ndarray]:
        """The whole numbers, since those are so often ids or levels."""
        numbers = values.to_numpy()
        kept = (counts > 0) & (numbers == np.floor(numbers)) & (np.abs(numbers) < 2**53)
        return pl.Series(numbers[kept].astype(np.int64)).cast(pl.String), counts[kept]

    def fit(self, feature: Feature, statistics: FeatureStatistics, options: PrepareOptions) -> FittedFeature:
        vocabulary = statistics.frequent.head(options.max_vocabulary)
        sample = statistics.sample
        if sample is None:
            return FittedFeature(feature, vocabulary)

        scale = fit_scale(sample)
        clipped_share = float(np.mean(np.abs(scale.apply(sample)) >= LIMIT)) if len(sample) else 0.0
        feature = replace(feature, scale=scale, clipped_share=clipped_share)
        if statistics.low <= statistics.high:
            feature = replace(feature, low=statistics.low, high=statistics.high)

        is_finite = np.isfinite(sample)
        sample = sample[is_finite]
        if feature.is_trend:  # each bin would be a period that never returns, and a stray early time is no period
            low = float(np.quantile(sample, STRAY_SHARE, method="lower")) if len(sample) else feature.low
            return FittedFeature(replace(feature, low=low, edges=(), buckets=0), vocabulary)
        if not behaves_like_ids(sample, statistics.outcomes[is_finite]):
            common_values = int((vocabulary["count"].to_numpy() >= COMMON_COUNT).sum())
            vocabulary = vocabulary.head(common_values)
        has_own_code = np.isin(sample, vocabulary["value"].cast(pl.Float64).to_numpy())
        edges = fit_edges(sample[~has_own_code])
        bins = len(edges) + 1 if edges else 0
        return FittedFeature(replace(feature, edges=edges, buckets=bins), vocabulary)

    def coder(self, feature: Feature, profile: Profile, vocabulary: pl.Series) -> Coder:
        return NumberCoder(feature, profile, vocabulary.cast(pl.Float64))


def _with_flags_as_digits(batch: RecordBatch, column: str, missing: tuple[str, ...]) -> RecordBatch:
    """For a column that held only 0 and 1 in training, which another program may spell as true and false."""
    text = batch.columns[column]
    if text.dtype != pl.String or text.cast(pl.Float64, strict=False).null_count() == text.null_count():
        return batch
    is_missing = text.str.to_lowercase().is_in(list(map(str.lower, missing))).fill_null(False)
    digits = as_flags(text).fill_null(text)
    return replace(batch, columns={column: text.zip_with(is_missing, digits)})


class NumberCoder(Coder):
    """Looks a number up among those that have codes of their own, and otherwise finds its bin."""

    def __init__(self, feature: Feature, profile: Profile, known: pl.Series) -> None:
        super().__init__(feature, profile, known)
        self.lookup = Lookup(known)
        self.has_long_ids = bool((known.abs() >= EXACT_BELOW[pl.Float32]).any())

    def as_in_training(self, batch: RecordBatch, values: pl.Series, warnings: CellWarnings) -> pl.Series:
        is_infinite = np.isinf(values.to_numpy())
        if is_infinite.any():
            warnings.add(batch, self.column, is_infinite, INFINITE)
            if self.feature.scale is None and len(self.known):  # a scale clips it, and a category has no scale
                values = values.replace([-np.inf, np.inf], [self.known.min(), self.known.max()])
        if self.feature.is_trend:
            values = pl.Series(self.feature.capped(values.to_numpy()), nan_to_null=True)
        return super().as_in_training(batch, values, warnings)

    def codes(self, batch: RecordBatch, values: pl.Series, warnings: CellWarnings) -> np.ndarray:
        if self.has_long_ids and batch.columns[self.column].dtype == pl.Float32:
            note_lost_digits(batch, self.column, warnings)
        return self.codes_at(values, self.lookup(values))

    def buckets(self, values: pl.Series) -> np.ndarray:
        return np.searchsorted(self.feature.edges, values.to_numpy(), side="right")

    def flag_meanings(self) -> dict[str, int]:
        return {"0": 0, "1": 1} if self.feature.is_flag else {}
