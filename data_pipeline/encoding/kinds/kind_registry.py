"""The list of the kinds of column, and the only code that chooses between them."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import polars as pl

from data_pipeline.dataset.schema import Feature
from data_pipeline.encoding.kinds.category import CategoryKind
from data_pipeline.encoding.kinds.date import DateKind
from data_pipeline.encoding.kinds.feature_kind import FeatureKind
from data_pipeline.encoding.kinds.listing import ListKind, WholeListKind
from data_pipeline.encoding.kinds.number import NumberKind, OffsetKind, VectorKind
from data_pipeline.encoding.values.column_survey import ColumnSurvey
from data_pipeline.encoding.values.notations import ReadContext
from data_pipeline.options import PrepareOptions
from data_pipeline.readers.record_batch import RecordBatch

KINDS: list[FeatureKind] = [
    OffsetKind(),
    DateKind(),
    VectorKind(),
    NumberKind(),
    ListKind(),
    CategoryKind(),
    WholeListKind(),
]
"""A column is of the first kind that takes it."""
FORCING_OPTIONS = tuple(dict.fromkeys(option for kind in KINDS for option in kind.forced_by))
"""The fields of `PrepareOptions` that force columns to a kind."""
UNSURVEYED_OPTIONS = ("categorical", "text")
"""Those that leave nothing to infer, so that a column's survey may stay empty."""


def kind_of(feature: Feature) -> FeatureKind:
    return next(kind for kind in KINDS if feature.form in kind.forms)


def infer_features(column: ColumnSurvey, options: PrepareOptions) -> list[Feature]:
    """The features of one column, without statistics."""
    offers = (kind.infer(column, options) for kind in KINDS if column.forced_by in (None, *kind.forced_by))
    return next(features for features in offers if features is not None)


def read_features(batch: RecordBatch, features: Sequence[Feature], context: ReadContext) -> Iterator[pl.Series]:
    """Yield, for each feature in turn, the value of each entry of its column."""
    for (kind, _), of_one_column in groupby(features, key=lambda feature: (kind_of(feature), feature.column)):
        yield from kind.read(batch, list(of_one_column), context)
