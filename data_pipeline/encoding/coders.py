"""From one feature's values to its codes: a coder for text, and one for numbers."""

import zlib

import numpy as np
import polars as pl

from data_pipeline.dataset.drift import LEAST_DIFFERENCE
from data_pipeline.dataset.profiles import Profile
from data_pipeline.dataset.schema import FIRST_VALUE, MISSING, RARE, Feature
from data_pipeline.encoding.lookalikes import Lookalikes
from data_pipeline.encoding.lookup import Lookup
from data_pipeline.encoding.respelling import EXACT_BELOW, note_lost_digits, without_zero_fraction
from data_pipeline.encoding.vocabulary import Vocabulary
from data_pipeline.readers.cell_warnings import CellWarnings
from data_pipeline.readers.record_batch import RecordBatch

NEVER_VARIED = "but the column never varied in training, so this has no effect on a prediction."
INFINITE = "an infinite value, which is taken as the column's extreme."
AMBIGUOUS = "which could be another spelling of more than one value of training. Write it as training did."


class Coder:
    """What the two coders share. Values are those of a piece's entries, as `extract` gives them."""

    def __init__(self, feature: Feature, profile: Profile, known: pl.Series) -> None:
        self.feature, self.column, self.profile, self.known = feature, feature.column, profile, known

    def as_in_training(self, piece: RecordBatch, values: pl.Series, oddities: CellWarnings) -> pl.Series:
        """A column that never varied keeps its one value, since the weights for any other are untrained."""
        constant, missing_share = self.profile.constant, self.feature.missing_share
        if constant is None and missing_share < 1:
            return values
        pinned = pl.repeat(constant, len(values), dtype=values.dtype, eager=True)
        if missing_share:
            pinned = values.zip_with(values.is_null(), pinned)
        oddities.add(piece, self.column, self._differ(values, pinned), NEVER_VARIED, LEAST_DIFFERENCE)
        return pinned

    def codes(self, piece: RecordBatch, values: pl.Series, oddities: CellWarnings) -> np.ndarray:
        raise NotImplementedError

    def _differ(self, values: pl.Series, pinned: pl.Series) -> np.ndarray:
        return values.ne_missing(pinned).to_numpy()

    def _buckets(self, values: pl.Series) -> np.ndarray:
        """The bucket of each value that has no code of its own."""
        raise NotImplementedError

    def _codes(self, values: pl.Series, places: np.ndarray) -> np.ndarray:
        codes = np.where(places < 0, RARE, FIRST_VALUE + places)
        codes[values.is_null().to_numpy()] = MISSING
        if self.feature.buckets and (rest := codes == RARE).any():
            codes[rest] = FIRST_VALUE + self.feature.values + self._buckets(values.filter(pl.Series(rest)))
        return codes


class TextCoder(Coder):
    """A known value has its own code. Past the cap on the vocabulary, the others are hashed."""

    def __init__(self, feature: Feature, profile: Profile, known: pl.Series, lookalikes: Lookalikes) -> None:
        super().__init__(feature, profile, known)
        self.vocabulary, self.lookalikes = Vocabulary(known), lookalikes

    def as_in_training(self, piece: RecordBatch, values: pl.Series, oddities: CellWarnings) -> pl.Series:
        if self.profile.empty_code != MISSING:
            values = values.set(piece.columns[self.column].is_null(), "")
        return super().as_in_training(piece, values, oddities)

    def codes(self, piece: RecordBatch, values: pl.Series, oddities: CellWarnings) -> np.ndarray:
        places, ambiguous = self.vocabulary.match(values)
        codes = self._codes(values, places)
        oddities.add(piece, self.column, ambiguous, AMBIGUOUS)
        note_lost_digits(piece, self.column, oddities)
        self.lookalikes.check(piece, self.column, values, codes, self.known, oddities)
        return codes

    def _differ(self, values: pl.Series, pinned: pl.Series) -> np.ndarray:
        return super()._differ(values, pinned) & (self.vocabulary.match(values)[0] < 0)

    def _buckets(self, values: pl.Series) -> np.ndarray:
        distinct = values.unique()
        spelled = distinct if len(self.vocabulary.with_zero_fraction) else without_zero_fraction(distinct)
        # CRC-32, because Polars's own hash changes between versions.
        hashed = [zlib.crc32(value) % self.feature.buckets for value in spelled.cast(pl.Binary).to_list()]
        return values.replace_strict(distinct, pl.Series(hashed)).to_numpy()


class NumberCoder(Coder):
    """A common whole number has its own code, and any other takes that of its bin."""

    def __init__(self, feature: Feature, profile: Profile, known: pl.Series) -> None:
        super().__init__(feature, profile, known)
        self.lookup = Lookup(known)
        self.has_long_ids = bool((known.abs() >= EXACT_BELOW[pl.Float32]).any())

    def as_in_training(self, piece: RecordBatch, values: pl.Series, oddities: CellWarnings) -> pl.Series:
        if (infinite := np.isinf(values.to_numpy())).any():
            oddities.add(piece, self.column, infinite, INFINITE)
            if self.feature.scale is None and len(self.known):  # a scale clips it, and a category has no scale
                values = values.replace([-np.inf, np.inf], [self.known.min(), self.known.max()])
        return super().as_in_training(piece, values, oddities)

    def codes(self, piece: RecordBatch, values: pl.Series, oddities: CellWarnings) -> np.ndarray:
        if self.has_long_ids and piece.columns[self.column].dtype == pl.Float32:
            note_lost_digits(piece, self.column, oddities)
        return self._codes(values, self.lookup(values))

    def _buckets(self, values: pl.Series) -> np.ndarray:
        return np.searchsorted(self.feature.edges, values.to_numpy(), side="right")
