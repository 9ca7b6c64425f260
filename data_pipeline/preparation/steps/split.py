"""Plan the split into training, validation and test rows, so that each task can tell where its own rows go."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from data_pipeline.core.errors import InputError
from data_pipeline.core.progress import log
from data_pipeline.core.randomness import uniform
from data_pipeline.dataset.schema import Schema
from data_pipeline.encoding.extras import encode_groups, encode_weights
from data_pipeline.encoding.labels import class_counts, encode_target
from data_pipeline.encoding.values.notations import Notation, read_times
from data_pipeline.preparation.inputs import Job
from data_pipeline.preparation.journal import Advance, Journal
from data_pipeline.preparation.kept_batches import KeptInput
from data_pipeline.preparation.splitters import TRAIN, RandomSplitter, TimeSplitter, by_group_fold, split_shares
from data_pipeline.preparation.steps.survey import Survey
from data_pipeline.readers.record_batch import RecordBatch

SAMPLED_TIMES = 200_000


class SplitBatch(NamedTuple):
    """A record batch, with each row's target and its split: TRAIN, VALID or TEST."""

    batch: RecordBatch
    targets: np.ndarray
    splits: np.ndarray


@dataclass(frozen=True)
class TimeColumn:
    """How to read the column that orders the rows."""

    name: str
    notation: Notation
    convention: str | None

    def read(self, batch: RecordBatch, job: Job) -> np.ndarray:
        return read_times(batch, self.name, self.notation, self.convention, job.options)


@dataclass(frozen=True)
class GroupColumn:
    """The column of the groups, as one that orders the rows: each group at a random moment."""

    name: str
    missing: tuple[str, ...]

    def keys(self, batch: RecordBatch) -> np.ndarray:
        return encode_groups(batch, self.name, self.missing)

    def read(self, batch: RecordBatch, job: Job) -> np.ndarray:
        return uniform(self.keys(batch), job.options.seed, "split")


OrderingColumn = TimeColumn | GroupColumn


@dataclass(frozen=True)
class PlannedInput:
    """One task's rows, with all that is needed to give each its target, its split and its weight."""

    job: Job
    kept: KeptInput
    draft: Schema
    stratum_rows: Sequence[int]
    """The labelled rows of the main source: of each class for a stratified split, and otherwise of all."""
    rows_before: Sequence[int]
    """How many rows of each stratum precede these."""
    in_order: tuple[OrderingColumn, TimeSplitter] | None
    weight_spelling: str | None

    def batches(self, advance: Advance) -> Iterator[SplitBatch]:
        options = self.job.options
        shares = split_shares(options)
        at_random = RandomSplitter(self.stratum_rows, shares, options.seed, self.rows_before, options.fold)
        for batch in self.kept.read(self.job.scratch, advance):
            targets = encode_target(batch, self.draft.target, self.draft.missing, options)
            if self.kept.table != TRAIN:
                splits = np.full(len(batch), self.kept.table)
            elif self.in_order:
                column, splitter = self.in_order
                splits = splitter(column.read(batch, self.job))
                if options.fold and isinstance(column, GroupColumn):
                    splits = by_group_fold(splits, column.keys(batch), options.seed, options.fold)
            else:
                splits = at_random(targets if options.split == "stratified" else np.zeros(len(batch)))
            yield SplitBatch(batch, targets, splits)

    def weights(self, batch: RecordBatch) -> np.ndarray:
        """(rows, 1), or (rows, 0) without a weight column, as `Rows` holds them."""
        name = self.job.roles.weight
        if name is None:
            return np.empty((len(batch), 0), dtype=np.float32)
        return encode_weights(batch, name, self.weight_spelling, self.job.options)[:, None]


def plan_split(job: Job, journal: Journal, survey: Survey) -> list[PlannedInput]:
    counts = _count_strata(job, survey)
    stratum_rows = counts.sum(axis=0).tolist()
    rows_before = (counts.cumsum(axis=0) - counts).tolist()
    weight_spelling = None
    if job.roles.weight is not None:
        weight_spelling = survey.columns[job.roles.weight].numbers.convention(job.options, survey.conventions)
    column = _ordering_column(job, survey)
    in_order = None if column is None else (column, _plan_cuts(job, journal, survey, column, sum(stratum_rows)))
    return [
        PlannedInput(job, kept, survey.draft, stratum_rows, before, in_order, weight_spelling)
        for kept, before in zip(survey.kept, rows_before, strict=True)
    ]


def _count_strata(job: Job, survey: Survey) -> np.ndarray:
    """(tasks, strata): the rows that each task gives to the split. Those of a separate source do not count."""
    target = survey.draft.target
    if job.options.split != "stratified":
        counts = np.array([[kept.labelled_rows] for kept in survey.kept])
    elif target.classes:
        counts = np.array([class_counts(spellings, target) for spellings in survey.label_counts])
    else:
        raise InputError(f"--split stratified needs classes, but {target.name!r} is a regression target.")
    counts[[kept.table != TRAIN for kept in survey.kept]] = 0
    return counts


def _ordering_column(job: Job, survey: Survey) -> OrderingColumn | None:
    roles = job.roles
    if roles.time is None:
        return None if roles.group is None else GroupColumn(roles.group, survey.draft.missing)
    if roles.group is not None:
        log.info(f"the rows are split by {roles.time!r}, so a group of {roles.group!r} may span splits.")
    tally = survey.columns[roles.time].as_times
    return TimeColumn(roles.time, tally.notation, tally.convention(job.options, survey.conventions))


def _plan_cuts(job: Job, journal: Journal, survey: Survey, column: OrderingColumn, rows: int) -> TimeSplitter:
    """The moments at which to cut are found from a sample of the times."""
    main = [kept for kept in survey.kept if kept.table == TRAIN]
    tasks = [partial(_sample_times, job, kept, column, SAMPLED_TIMES / rows) for kept in main]
    samples = list(journal.run("order", tasks, [kept.bytes for kept in main]))
    return TimeSplitter(np.concatenate(samples), split_shares(job.options))


def _sample_times(job: Job, kept: KeptInput, column: OrderingColumn, share: float, advance: Advance) -> list[float]:
    times = []
    for batch in kept.read(job.scratch, advance):
        is_sampled = uniform(batch.rows, job.options.seed, "time") < share
        times += column.read(batch, job)[is_sampled].tolist()
    return times
