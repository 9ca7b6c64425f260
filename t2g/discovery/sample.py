"""The training rows that discovery reads, in two parts: one to fit on, and one to score on."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from data_pipeline.core.randomness import bits
from data_pipeline.dataset.folder import Dataset, Rows
from data_pipeline.dataset.schema import MISSING, Schema

MAX_ROWS = 500_000
MIN_ROWS = 4096
MAX_SAMPLED_CELLS = 10_000_000
"""Rows times features times outputs, unless that leaves fewer than MIN_ROWS."""
MAX_OUTPUTS = 10
"""Of more classes than this, only the commonest are fitted."""
MIN_SCANNED_ROWS = 100
FITTED_SHARE = 0.6
VALIDATION_ROWS = 20_000


@dataclass(frozen=True)
class Levels:
    """A partition of the sample's rows."""

    of_row: np.ndarray
    """(rows,) int32, from 0."""
    values: np.ndarray
    """What each level stands for, such as a code."""

    @classmethod
    def of(cls, values: np.ndarray) -> "Levels":
        """values: integers from 0. Only those that occur get a level."""
        if values.max() > 8 * len(values):
            present, levels = np.unique(values, return_inverse=True)
            return cls(levels.astype(np.int32), present)
        occurs = np.bincount(values) > 0
        return cls((np.cumsum(occurs, dtype=np.int32) - 1)[values], np.flatnonzero(occurs))

    def __len__(self) -> int:
        return len(self.values)

    def means(self, values: np.ndarray) -> np.ndarray:
        """Of one value for each row, within each level."""
        return np.bincount(self.of_row, values) / np.bincount(self.of_row)


class Sample:
    """Under a time split the fitted rows are the earlier ones, so that only what lasts scores well."""

    def __init__(self, dataset: Dataset, schema: Schema, seed: int) -> None:
        """schema: the dataset's, with the target as the network sees it."""
        self.schema = schema
        features = len(schema.features)
        cells_per_row = features * min(schema.target.outputs, MAX_OUTPUTS)
        rows = dataset.sample("train", min(MAX_ROWS, max(MIN_ROWS, MAX_SAMPLED_CELLS // cells_per_row)), seed)
        self._validation = partial(dataset.sample, "valid", min(VALIDATION_ROWS, len(rows.row)), seed)
        times = _times(dataset, rows)
        self.is_in_time_order = times is not None
        if dataset.split["keeps_copies"]:  # which must not be both fitted and held out either
            times = rows.codes.astype(np.uint64) @ bits(np.arange(rows.codes.shape[1]), seed, "copies")
        self.rows = rows if times is None else rows.take(np.argsort(times, kind="stable"))
        self.count = len(rows.row)
        self.fitted = slice(0, round(FITTED_SHARE * self.count))
        self.held_out = slice(self.fitted.stop, self.count)
        self.whole = slice(0, self.count)
        self.one_level = Levels(np.zeros(self.count, np.int32), np.zeros(1))

        by_feature = np.ascontiguousarray(self.rows.codes[:, :features].T)
        self.codes = [Levels.of(codes) for codes in by_feature]
        self.numbers_by_row = np.minimum(self.rows.numbers, schema.latest_numbers)
        self.numbers = dict(zip(schema.numeric, np.ascontiguousarray(self.numbers_by_row.T), strict=True))

    @cached_property
    def validation(self) -> Rows:
        """Only their inputs are read, to see what comes again."""
        return self._validation()

    @property
    def can_be_scanned(self) -> bool:
        return self.count >= MIN_SCANNED_ROWS and len(self.codes) > 1

    def quantiles(self, feature: int, bins: int) -> Levels:
        """A numeric feature's codes in about so many groups, by their mean number. Missing values are one more."""
        codes = self.codes[feature]
        order = np.argsort(codes.means(self.numbers[feature]), kind="stable")
        counts = np.bincount(codes.of_row)[order]
        groups = np.empty(len(codes), np.int32)
        groups[order] = (np.cumsum(counts) - counts / 2) * bins // self.count
        groups[codes.values == MISSING] = bins
        present, levels = np.unique(groups, return_inverse=True)
        return Levels(levels.astype(np.int32)[codes.of_row], present)


def _times(dataset: Dataset, training: Rows) -> np.ndarray | None:
    """What orders the training rows in time, if the rows to predict come after them."""
    schema = dataset.schema
    is_by_time = dataset.split["kind"] == "time"
    for place, feature in enumerate(schema.features[i] for i in schema.numeric):
        if feature.column == dataset.split["column"] and (is_by_time or feature.is_trend):
            return training.numbers[:, place]
    return training.row if is_by_time else None
