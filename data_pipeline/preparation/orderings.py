"""Splits that cut the rows at moments: their own times, or a random moment for each group or each set of copies."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from data_pipeline.dataset.schema import SplitKind
from data_pipeline.encoding.labels import encode_groups
from data_pipeline.encoding.seen_rows import row_hashes
from data_pipeline.encoding.values.column_survey import ColumnSurvey
from data_pipeline.encoding.values.notations import read_times
from data_pipeline.options import PrepareOptions
from data_pipeline.preparation.event_time import PERIODS, TimeColumn
from data_pipeline.preparation.splitters import (
    TEST,
    TRAIN,
    UNUSED,
    VALID,
    backtest_cuts,
    by_group_fold,
    cut_moments,
    split_shares,
)
from data_pipeline.randomness import uniform
from data_pipeline.readers.record_batch import RecordBatch

BEFORE_ALL = -1e300
"""The moment of a row that has no time, which therefore trains."""


@dataclass(frozen=True)
class ByTime:
    """The earliest rows train, and the latest test."""

    kind: ClassVar[SplitKind] = "time"
    column: TimeColumn
    is_named: bool = False
    """Whether the user has named the column. Every row then needs a time."""

    @classmethod
    def named(cls, survey: ColumnSurvey, conventions: set[str], options: PrepareOptions) -> Self:
        tally = survey.as_times
        notation = tally.notation if tally.read else PERIODS
        return cls(TimeColumn((survey.name,), notation, tally.convention(options, conventions)), is_named=True)

    @property
    def name(self) -> str:
        return self.column.name

    def moments(self, batch: RecordBatch, options: PrepareOptions) -> np.ndarray:
        if self.is_named:
            return read_times(batch, self.name, self.column.notation, self.column.convention, options)
        return np.nan_to_num(self.column.read(batch, options), nan=BEFORE_ALL)


class _AtRandom:
    """Rows of one key share a random moment."""

    def keys(self, batch: RecordBatch) -> np.ndarray:
        raise NotImplementedError

    def moments(self, batch: RecordBatch, options: PrepareOptions) -> np.ndarray:
        return uniform(self.keys(batch), options.seed, "split")


@dataclass(frozen=True)
class ByGroup(_AtRandom):
    """The rows of each value of one column stay together."""

    kind: ClassVar[SplitKind] = "group"
    name: str
    missing: tuple[str, ...]

    def keys(self, batch: RecordBatch) -> np.ndarray:
        return encode_groups(batch, self.name, self.missing)


@dataclass(frozen=True)
class ByCopy(_AtRandom):
    """Rows that are equal in all of these columns stay together."""

    names: tuple[str, ...]

    def keys(self, batch: RecordBatch) -> np.ndarray:
        return row_hashes(batch, self.names)


Ordering = ByTime | ByGroup | ByCopy


@dataclass(frozen=True)
class Cuts:
    """An ordering, and the moments at which it is cut."""

    ordering: Ordering
    of_strata: list[list[float]]
    """Where the validation, the unused and the test rows of each stratum start."""

    def splits(self, batch: RecordBatch, strata: np.ndarray, options: PrepareOptions) -> np.ndarray:
        moments = self.ordering.moments(batch, options)
        parts = (moments[:, None] >= np.array(self.of_strata)[strata]).sum(axis=1)
        splits = np.take([TRAIN, VALID, UNUSED, TEST], parts)
        if not isinstance(self.ordering, ByTime):
            return by_group_fold(splits, self.ordering.keys(batch), options.seed, options.fold)
        valid_start, _, test_start = self.of_strata[0]
        if valid_start == test_start and not options.fold:  # a log of two moments validates and tests on the later
            _, valid_share, test_share = split_shares(options)
            validates = uniform(batch.rows, options.seed, "split") * (valid_share + test_share) < valid_share
            return np.where((splits == TEST) & validates, VALID, splits)
        return splits


def plan_cuts(ordering: Ordering, samples: list[np.ndarray], options: PrepareOptions) -> Cuts:
    """Plan the moments at which the rows are cut, from some sampled moments of each stratum."""
    shares = split_shares(options)
    samples = [sample[sample > BEFORE_ALL] for sample in samples]
    if options.fold and isinstance(ordering, ByTime):
        return Cuts(ordering, [backtest_cuts(samples[0], shares, options.fold)])
    starts = [cut_moments(sample, shares) for sample in samples]
    return Cuts(ordering, [[valid_start, test_start, test_start] for valid_start, test_start in starts])
