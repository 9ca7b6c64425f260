"""Plan the split into training, validation and test rows, so that each task can tell where its own rows go."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from data_pipeline.core.errors import InputError
from data_pipeline.core.randomness import uniform
from data_pipeline.dataset.schema import Schema
from data_pipeline.encoding.labels import class_counts, encode_target
from data_pipeline.encoding.values.notations import NUMBERS, Notation, read_times, read_values
from data_pipeline.preparation.inputs import Job
from data_pipeline.preparation.journal import Advance, Journal
from data_pipeline.preparation.kept_batches import KeptInput
from data_pipeline.preparation.splitters import TRAIN, RandomSplitter, TimeSplitter, split_shares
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
class PlannedInput:
    """One task's rows, with all that is needed to give each its target, its split and its weight."""

    job: Job
    kept: KeptInput
    draft: Schema
    stratum_rows: Sequence[int]
    """The labelled rows of the main source: of each class for a stratified split, and otherwise of all."""
    rows_before: Sequence[int]
    """How many rows of each stratum precede these."""
    by_time: tuple[TimeColumn, TimeSplitter] | None
    weight_spelling: str | None

    def batches(self, advance: Advance) -> Iterator[SplitBatch]:
        options = self.job.options
        shares = split_shares(options)
        at_random = RandomSplitter(self.stratum_rows, shares, options.seed, self.rows_before, options.fold)
        for batch in self.kept.read(self.job.scratch, advance):
            targets = encode_target(batch, self.draft.target, self.draft.missing, options)
            if self.kept.table != TRAIN:
                splits = np.full(len(batch), self.kept.table)
            elif self.by_time:
                column, splitter = self.by_time
                splits = splitter(column.read(batch, self.job))
            else:
                splits = at_random(targets if options.split == "stratified" else np.zeros(len(batch)))
            yield SplitBatch(batch, targets, splits)

    def weights(self, batch: RecordBatch) -> np.ndarray:
        """(rows, 1), or (rows, 0) without a weight column, as `Rows` holds them."""
        name = self.job.roles.weight
        if name is None:
            return np.empty((len(batch), 0), dtype=np.float32)
        options = self.job.options
        weights = read_values(batch, name, NUMBERS, self.weight_spelling, options.missing, options)
        is_unusable = ((weights < 0) | (weights > 1e30)).fill_null(True)
        if is_unusable.any():
            raise InputError(f"{batch.describe_cell(name, is_unusable)}, but a weight is a number from 0 to 1e30.")
        return batch.by_row(name, weights.to_numpy()).astype(np.float32)[:, None]


def plan_split(job: Job, journal: Journal, survey: Survey) -> list[PlannedInput]:
    counts = _count_strata(job, survey)
    stratum_rows = counts.sum(axis=0).tolist()
    rows_before = (counts.cumsum(axis=0) - counts).tolist()
    weight_spelling = None
    if job.roles.weight is not None:
        weight_spelling = survey.columns[job.roles.weight].numbers.convention(job.options, survey.conventions)
    by_time = None
    if job.roles.time is not None:
        by_time = _plan_by_time(job, journal, survey, job.roles.time, sum(stratum_rows))
    return [
        PlannedInput(job, kept, survey.draft, stratum_rows, before, by_time, weight_spelling)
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


def _plan_by_time(job: Job, journal: Journal, survey: Survey, name: str, rows: int) -> tuple[TimeColumn, TimeSplitter]:
    """The moments at which to cut are found from a sample of the times."""
    tally = survey.columns[name].as_times
    column = TimeColumn(name, tally.notation, tally.convention(job.options, survey.conventions))
    main = [kept for kept in survey.kept if kept.table == TRAIN]
    tasks = [partial(_sample_times, job, kept, column, SAMPLED_TIMES / rows) for kept in main]
    samples = list(journal.run("order", tasks, [kept.bytes for kept in main]))
    return column, TimeSplitter(np.concatenate(samples), split_shares(job.options))


def _sample_times(job: Job, kept: KeptInput, column: TimeColumn, share: float, advance: Advance) -> list[float]:
    times = []
    for batch in kept.read(job.scratch, advance):
        is_sampled = uniform(batch.rows, job.options.seed, "time") < share
        times += column.read(batch, job)[is_sampled].tolist()
    return times
