"""An exposure or an offset: a number that a model adds to its output as it is, and learns nothing from."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
import polars as pl

from data_pipeline.dataset.schema import OFFSET_FORMS, Feature, Form, Scale
from data_pipeline.encoding.kinds.feature_kind import (
    Coder,
    FeatureStatistics,
    FittedFeature,
    ReadContext,
    SurveyedColumn,
)
from data_pipeline.encoding.kinds.number import NumberKind, number_input
from data_pipeline.encoding.onnx_graph import OnnxFeature, OnnxGraph
from data_pipeline.errors import InputError
from data_pipeline.options import PrepareOptions
from data_pipeline.readers.record_batch import RecordBatch

HEADROOM = 16
"""The scale is this much wider than the training rows' range, so that no new row is clipped."""


class OffsetKind(NumberKind):
    """An exposure is read as its logarithm, so both are terms of the output."""

    forms: ClassVar[tuple[str, ...]] = OFFSET_FORMS
    forced_by: ClassVar[tuple[str, ...]] = OFFSET_FORMS

    def infer(self, column: SurveyedColumn, options: PrepareOptions) -> list[Feature] | None:
        form: Form = "exposure" if column.forced_by == "exposure" else "offset"
        numbers = super().infer(column, options) if column.is_forced else None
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

    def countable(self, values: pl.Series, counts: np.ndarray) -> tuple[pl.Series, np.ndarray]:
        return pl.Series([], dtype=pl.String), counts[:0]

    def fit(self, feature: Feature, statistics: FeatureStatistics, options: PrepareOptions) -> FittedFeature:
        """The terms are centred, so a model's first outputs are near the mean label."""
        assert statistics.sample is not None
        centre = float(statistics.sample.mean()) if len(statistics.sample) else 0.0
        width = HEADROOM * max(1.0, statistics.high - statistics.low)
        return FittedFeature(replace(feature, scale=Scale(centre, width)), statistics.frequent)

    def to_onnx(self, graph: OnnxGraph, coder: Coder) -> OnnxFeature:
        number = number_input(graph, coder.column, f"the row's {coder.feature.form}")
        return OnnxFeature(number.apply("Log") if coder.feature.form == "exposure" else number, are_numbers=True)
