"""Columns of numbers, vectors, exposures and offsets, with their bins and their scale.

A number gives a standardised value and a code: a common whole number's own, or that of its bin.
Under `--protocol bars` it gives only a code, for its bucket by the BARS benchmark's formula.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from math import inf, nan
from typing import ClassVar

import numpy as np
import polars as pl

from data_pipeline.dataset.drift import Profile
from data_pipeline.dataset.schema import FLAGS, LIMIT, LONGEST_VECTOR, OFFSET_FORMS, Feature, Form, Scale, fit_scale
from data_pipeline.encoding.kinds.feature_kind import Coder, FeatureKind, FeatureStatistics
from data_pipeline.encoding.onnx_graph import DOUBLE, OnnxGraph, Value
from data_pipeline.encoding.values.column_survey import ColumnSurvey, commonest
from data_pipeline.encoding.values.lists import split_vectors, without_missing
from data_pipeline.encoding.values.notations import NUMBERS, WITH_DECIMAL_POINT, ReadContext, read_values
from data_pipeline.encoding.values.vocabulary import EXACT_BELOW, as_flags, note_lost_digits
from data_pipeline.errors import InputError
from data_pipeline.options import PrepareOptions
from data_pipeline.readers.record_batch import CellWarnings, RecordBatch

BINS = 32
FLOAT32_ROUNDING = 2.0**-23
ROWS_PER_BIN = 200
COMMON_COUNT = 100
"""A value of a quantity needs this many rows for a code of its own. A rarer one does better in its bin."""
STRAY_SHARE = 0.001
INFINITE = "an infinite value, which is taken as the column's extreme."
OFFSET_HEADROOM = 16
"""An offset's scale is this much wider than the training rows' range, so that no new row is clipped."""


def fit_edges(sample: np.ndarray) -> tuple[float, ...]:
    """The inner edges of bins that hold about equally many values."""
    bins = min(BINS, len(sample) // ROWS_PER_BIN)
    if bins < 2:
        return ()
    edges = np.unique(np.quantile(sample, np.arange(1, bins) / bins, method="lower"))
    values = np.unique(sample)
    # An edge lies just below its value, which then keeps its bin when a program has saved it with fewer digits.
    below = np.r_[-np.inf, values][np.searchsorted(values, edges)]
    lowered = np.maximum(edges - np.abs(edges) * FLOAT32_ROUNDING, np.nextafter(below / 2 + edges / 2, np.inf))
    return tuple(np.where(edges == np.floor(edges), edges, lowered).tolist())


def behaves_like_ids(sample: np.ndarray, outcomes: np.ndarray) -> bool:
    """Whether the less common whole numbers of a column are unlike their neighbours, as ids are and quantities are not.

    Two neighbours are unlike if their counts, or their rows' mean outcomes, differ by 2.5 standard errors.
    Chance does that to about 2% of them; ids take 15%, counted by rows.
    """
    if (sample != np.floor(sample)).any():
        return False
    values, counts = np.unique(sample, return_counts=True)
    left = counts[:-1]
    right = counts[1:]
    weights = (left + right) * (np.minimum(left, right) < COMMON_COUNT)
    if not weights.any():
        return False
    steps = np.diff(np.bincount(np.searchsorted(values, sample), outcomes) / counts)
    # Measurements on a grid, such as distances, have uneven counts too. Ids fill their range, or next to none of it.
    on_a_grid = 0.01 < len(values) / (values[-1] - values[0] + 1) < 0.5
    by_count = ((left - right) ** 2 > 2.5**2 * (left + right)) & (not on_a_grid)
    by_outcome = steps**2 > 2.5**2 * outcomes.var() * (1 / left + 1 / right)
    return bool(np.average(by_count | by_outcome, weights=weights) > 0.15)


def bars_bucket(values: np.ndarray) -> np.ndarray:
    """floor(ln(x)^2) above 2, and the whole part of x otherwise, as in the BARS benchmark."""
    return np.where(values > 2, np.floor(np.log(np.maximum(values, 2)) ** 2), np.trunc(values))


class NumberCoder(Coder):
    """Looks a number up among those that have codes of their own, and otherwise finds its bin."""

    def __init__(self, feature: Feature, profile: Profile, known: pl.Series) -> None:
        super().__init__(feature, profile, known)
        self.order = np.append(self.known.arg_sort().to_numpy().astype(np.int32), -1)
        self.ascending = np.append(self.known.sort().to_numpy(), np.nan)
        self.has_long_ids = bool((self.known.abs() >= EXACT_BELOW[pl.Float32]).any())
        if feature.is_flag:
            self.flags = {spelling: int(digit) for spelling, digit in FLAGS.items()}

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
        numbers = values.to_numpy()
        slots = np.searchsorted(self.ascending, numbers)
        return self.codes_at(values, np.where(self.ascending[slots] == numbers, self.order[slots], -1))

    def buckets(self, values: pl.Series) -> np.ndarray:
        return np.searchsorted(self.feature.edges, values.to_numpy(), side="right")


class NumberKind(FeatureKind):
    """Takes a column in which every value is a number or missing, unless the numbers are written as ids are."""

    forms: ClassVar[tuple[str, ...]] = ("number", "bars")
    forced_by: ClassVar[tuple[str, ...]] = ("numeric",)
    coder = NumberCoder

    def infer(self, column: ColumnSurvey, options: PrepareOptions) -> list[Feature] | None:
        numbers = column.numbers
        if column.forced_by and numbers.unread:
            raise InputError(f"{numbers.first_unread}, which is not a number. Correct it, or pass it to --missing.")
        if not (column.forced_by or column.holds_numbers):
            return None
        unit = commonest(numbers.units)
        spelling = numbers.convention(options, {"point"} if unit in WITH_DECIMAL_POINT else column.table_conventions)
        form: Form = "bars" if options.protocol == "bars" else "number"
        return [Feature(column.name, column.name, form, spelling, unit=unit)]

    def read(self, batch: RecordBatch, features: Sequence[Feature], context: ReadContext) -> Iterator[pl.Series]:
        for feature in features:
            cells = _with_flags_as_digits(batch, feature.column, context.missing) if feature.is_flag else batch
            values = read_values(cells, feature.column, NUMBERS, feature.spelling, context, feature.unit)
            if feature.form == "bars":
                values = pl.Series(bars_bucket(values.to_numpy()), nan_to_null=True)
            yield values

    def countable(self, values: pl.Series, counts: np.ndarray) -> tuple[pl.Series, np.ndarray]:
        """The whole numbers, since those are so often ids or levels."""
        numbers = values.to_numpy()
        kept = (counts > 0) & (numbers == np.floor(numbers)) & (np.abs(numbers) < 2**53)
        return pl.Series(numbers[kept].astype(np.int64)).cast(pl.String), counts[kept]

    def fit(self, feature: Feature, statistics: FeatureStatistics, options: PrepareOptions) -> Feature:
        vocabulary = statistics.frequent.head(options.max_vocabulary)
        sample = statistics.sample
        if sample is None:
            return replace(feature, values=vocabulary.height)

        scale = fit_scale(sample)
        clipped_share = float(np.mean(np.abs(scale.apply(sample)) >= LIMIT)) if len(sample) else 0.0
        feature = replace(feature, scale=scale, clipped_share=clipped_share)
        if statistics.low <= statistics.high:
            feature = replace(feature, low=statistics.low, high=statistics.high)

        is_finite = np.isfinite(sample)
        sample = sample[is_finite]
        if feature.is_trend:  # each bin would be a period that never returns, and a stray early time is no period
            low = float(np.quantile(sample, STRAY_SHARE, method="lower")) if len(sample) else feature.low
            return replace(feature, values=vocabulary.height, low=low, edges=(), buckets=0)
        if not behaves_like_ids(sample, statistics.outcomes[is_finite]):
            common_values = int((vocabulary["count"].to_numpy() >= COMMON_COUNT).sum())
            vocabulary = vocabulary.head(common_values)
        has_own_code = pl.Series(sample).is_in(vocabulary["value"].cast(pl.Float64).implode()).to_numpy()
        edges = fit_edges(sample[~has_own_code])
        bins = len(edges) + 1 if edges else 0
        return replace(feature, values=vocabulary.height, edges=edges, buckets=bins)

    def to_onnx(self, graph: OnnxGraph, coder: Coder) -> Value:
        is_bars = coder.feature.form == "bars"
        is_percentage = coder.feature.unit == "%" and not is_bars
        number = number_input(graph, coder.column, "a number, with 1 for 100%" if is_percentage else "a number")
        return _onnx_bars_bucket(number, coder.known.to_list()) if is_bars else number


def _with_flags_as_digits(batch: RecordBatch, column: str, missing: tuple[str, ...]) -> RecordBatch:
    """Read true and false as digits, in a column that held only 0 and 1 in training."""
    text = batch.columns[column]
    if text.dtype != pl.String or text.cast(pl.Float64, strict=False).null_count() == text.null_count():
        return batch
    is_missing = text.str.to_lowercase().is_in(list(map(str.lower, missing))).fill_null(False)
    digits = as_flags(text).fill_null(text)
    return replace(batch, columns={column: text.zip_with(is_missing, digits)})


def number_input(graph: OnnxGraph, column: str, meaning: str) -> Value:
    """Add an input of numbers to the graph, and give them with NaN for each number that `--missing` names."""
    number = graph.input(column, DOUBLE, f"{meaning}; NaN if missing")
    for text in graph.schema.missing:
        with suppress(ValueError):
            if "nan" not in text.lower():
                number = number.equals(float(text)).choose(nan, number)
    return number


def _onnx_bars_bucket(number: Value, known: list[float]) -> Value:
    logarithm = number.apply("Log")
    whole_part = (number >= 0.0).choose(number // 1, number * -1.0 // 1 * -1.0)
    bucket = (number > 2.0).choose(logarithm * logarithm // 1, whole_part)
    for infinity, extreme in ((inf, max), (-inf, min)):
        bucket = number.equals(infinity).choose(extreme(known, default=infinity), bucket)
    return bucket


class VectorKind(NumberKind):
    """Takes lists of floats that all have one length. Lists of whole numbers are ids, unless `--numeric` says not."""

    forms = ("element",)

    def infer(self, column: ColumnSurvey, options: PrepareOptions) -> list[Feature] | None:
        name = column.name
        lists = column.lists
        length = lists.vector_length
        if length is None or not (column.forced_by or lists.has_fractions):
            return None
        if length > LONGEST_VECTOR:
            raise InputError(
                f"column {name!r} holds vectors of {length:,} numbers; the limit is {LONGEST_VECTOR:,}. Use --ignore."
            )
        return [Feature(f"{name}[{position}]", name, "element", position=position) for position in range(length)]

    def read(self, batch: RecordBatch, features: Sequence[Feature], context: ReadContext) -> Iterator[pl.Series]:
        name = features[0].column
        elements, lengths, is_other = split_vectors(without_missing(batch.text(name), context.missing))
        is_wrong = is_other | ~np.isin(lengths, (0, len(features)))
        if is_wrong.any():
            cell = batch.describe_cell(name, pl.Series(is_wrong))
            raise InputError(f"{cell}, which is not a vector of {len(features)} numbers, as those of training were.")
        vectors = np.full((len(features), len(lengths)), np.nan)
        vectors[:, lengths > 0] = elements.reshape(-1, len(features)).T
        for feature in features:
            yield pl.Series(vectors[feature.position], nan_to_null=True)

    def to_onnx(self, graph: OnnxGraph, coder: Coder) -> Value:
        length = sum(feature.column == coder.column for feature in graph.schema.features)
        vectors = graph.input(coder.column, DOUBLE, "a vector of numbers; NaN if missing", length)
        return vectors.apply("Gather", coder.feature.position, axis=1)


class OffsetKind(NumberKind):
    """A term that a model adds to its output as it is, and learns nothing from. An exposure's is its logarithm."""

    forms: ClassVar[tuple[str, ...]] = OFFSET_FORMS
    forced_by: ClassVar[tuple[str, ...]] = OFFSET_FORMS

    def infer(self, column: ColumnSurvey, options: PrepareOptions) -> list[Feature] | None:
        form: Form = "exposure" if column.forced_by == "exposure" else "offset"
        numbers = super().infer(column, options) if column.forced_by else None
        return numbers and [replace(numbers[0], form=form)]

    def read(self, batch: RecordBatch, features: Sequence[Feature], context: ReadContext) -> Iterator[pl.Series]:
        (feature,) = features
        (values,) = super().read(batch, features, context)
        is_exposure = feature.form == "exposure"
        terms = values.log() if is_exposure else values
        is_unusable = ~terms.is_finite().fill_null(False)
        if is_unusable.any():
            rule = "an exposure is a number above 0" if is_exposure else "an offset is a finite number"
            raise InputError(f"{batch.describe_cell(feature.column, is_unusable)}, but {rule}.")
        yield terms

    def fit(self, feature: Feature, statistics: FeatureStatistics, options: PrepareOptions) -> Feature:
        """The terms are centred, so a model's first outputs are near the mean label. No value has a code of its own."""
        assert statistics.sample is not None
        centre = float(statistics.sample.mean()) if len(statistics.sample) else 0.0
        width = OFFSET_HEADROOM * max(1.0, statistics.high - statistics.low)
        return replace(feature, scale=Scale(centre, width))

    def to_onnx(self, graph: OnnxGraph, coder: Coder) -> Value:
        number = number_input(graph, coder.column, f"the row's {coder.feature.form}")
        return number.apply("Log") if coder.feature.form == "exposure" else number
