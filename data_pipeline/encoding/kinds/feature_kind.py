"""What a kind of column has to provide: how it is inferred, read, fitted, encoded and exported."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import polars as pl

from data_pipeline.dataset.drift import MIN_DIFFERENCE, Profile
from data_pipeline.dataset.schema import FIRST_VALUE, MISSING, RARE, Feature
from data_pipeline.encoding.onnx_graph import OnnxGraph, Value
from data_pipeline.encoding.values.column_survey import ColumnSurvey
from data_pipeline.encoding.values.notations import ReadContext
from data_pipeline.options import PrepareOptions
from data_pipeline.readers.record_batch import CellWarnings, RecordBatch

NEVER_VARIED = "but the column never varied in training, so this has no effect on a prediction."


@dataclass(frozen=True)
class FeatureStatistics:
    """What the training rows hold of one feature."""

    frequent: pl.DataFrame
    """`value` and `count` of its commonest values. One more than the cap on a vocabulary shows that it passes that."""
    sample: np.ndarray | None
    """The feature's values in a sample of the rows, if it has a number."""
    outcomes: np.ndarray
    """The sampled rows' targets. For classes, whether the row is of the commonest."""
    low: float
    high: float
    """The range of its numbers, or of a list's lengths. Where it has neither, `low` lies above `high`."""
    counted: float
    """The countable values in an average row."""


class FeatureKind(ABC):
    """One kind of column. The methods are in the order in which a preparation calls them."""

    forms: ClassVar[tuple[str, ...]]
    """The `Feature.form` of each feature that it makes. A stored feature finds its kind by this."""
    forced_by: ClassVar[tuple[str, ...]]
    """The options with which a user may ask for it."""
    coder: ClassVar[type["Coder"]]
    """The class that encodes a fitted feature."""

    @abstractmethod
    def infer(self, column: ColumnSurvey, options: PrepareOptions) -> list[Feature] | None:
        """The features that the column gives, without statistics, or None if it is of another kind."""

    def companions(self, feature: Feature, forced_by: str | None) -> list[Feature]:
        """The further features that may follow this one. A warm start tries again those that are not there."""
        return []

    @abstractmethod
    def read(self, batch: RecordBatch, features: Sequence[Feature], context: ReadContext) -> Iterator[pl.Series]:
        """Yield, for each feature of one column, the value of each of the column's entries. A missing one is null."""

    @abstractmethod
    def countable(self, values: pl.Series, counts: np.ndarray) -> tuple[pl.Series, np.ndarray]:
        """The values, as text, that may earn a code of their own, with their counts of training rows."""

    @abstractmethod
    def fit(self, feature: Feature, statistics: FeatureStatistics, options: PrepareOptions) -> Feature:
        """The feature as it is stored. Its vocabulary is the first `values` of the frequent ones."""

    @abstractmethod
    def to_onnx(self, graph: OnnxGraph, coder: "Coder") -> Value:
        """Add the feature's input to pipeline.onnx, with the nodes that do there what `read` and the coder do.

        Text gives its codes, (rows, the feature's entries) int64. Numbers are only read, as (rows,) doubles: they are
        coded for all features at once, since each node costs time.
        """


class Coder(ABC):
    """Gives codes to the values of one fitted feature, as `FeatureKind.read` gives them."""

    def __init__(self, feature: Feature, profile: Profile, known: pl.Series) -> None:
        """The known values are those that have codes of their own, in code order."""
        self.feature = feature
        self.column = feature.column
        self.profile = profile
        self.known = known if feature.is_text else known.cast(pl.Float64)
        self.flags: dict[str, int] = {}
        """What each spelling of true and false stands for: a position among the known values, or a number."""

    @property
    def never_varied(self) -> bool:
        return self.profile.constant is not None or self.feature.missing_share == 1

    @property
    def first_bucket(self) -> int:
        """The code of the first hash bucket or bin."""
        return FIRST_VALUE + self.feature.values

    @property
    def printed_missing(self) -> list[str]:
        """The texts, such as 'nan', that count as a missing value of this feature alone."""
        return []

    def as_in_training(self, batch: RecordBatch, values: pl.Series, warnings: CellWarnings) -> pl.Series:
        """A column that never varied keeps its one value, since the weights for any other are untrained."""
        if not self.never_varied:
            return values
        pinned = pl.repeat(self.profile.constant, len(values), dtype=values.dtype, eager=True)
        if self.feature.missing_share:
            pinned = values.zip_with(values.is_null(), pinned)
        differs = self.in_known_spelling(values).ne_missing(pinned).to_numpy()
        warnings.add(batch, self.column, differs, NEVER_VARIED, MIN_DIFFERENCE)
        return pinned

    @abstractmethod
    def codes(self, batch: RecordBatch, values: pl.Series, warnings: CellWarnings) -> np.ndarray:
        """The code of each value. A list has a row of codes: its own, and then those of its `length` entries."""

    @abstractmethod
    def buckets(self, values: pl.Series) -> np.ndarray:
        """The hash bucket or the bin, from 0, of each of some values that have no code of their own."""

    def in_known_spelling(self, values: pl.Series) -> pl.Series:
        """The values, with each that stands for a known one written as that is."""
        return values

    def codes_at(self, values: pl.Series, positions: np.ndarray) -> np.ndarray:
        """The values' codes, from their positions among the known values. An unknown value's is negative."""
        codes = np.where(positions < 0, RARE, FIRST_VALUE + positions)
        codes[values.is_null().to_numpy()] = MISSING
        if self.feature.buckets:
            is_rare = codes == RARE
            if is_rare.any():
                codes[is_rare] = self.first_bucket + self.buckets(values.filter(pl.Series(is_rare)))
        return codes
