"""Choose and plan the split into training, validation and test rows, so that each task can tell where its rows go."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from data_pipeline.dataset.folder import SPLITS
from data_pipeline.dataset.schema import CALENDAR_FORMS, Feature, Schema, Split, SplitKind, new_split
from data_pipeline.encoding.labels import encode_labels, encode_weights
from data_pipeline.encoding.values.times import CLOCK
from data_pipeline.errors import InputError
from data_pipeline.preparation.event_time import event_time, time_candidates
from data_pipeline.preparation.inputs import Inputs, Job
from data_pipeline.preparation.journal import Advance, Journal
from data_pipeline.preparation.orderings import ByCopy, ByGroup, ByTime, Cuts, Ordering, plan_cuts
from data_pipeline.preparation.splitters import TRAIN, UNUSED, RandomSplitter, split_shares
from data_pipeline.preparation.steps.row_sample import (
    RowSample,
    has_strata,
    has_unexplained_copies,
    recurrence,
    sample_rows,
    strata_of,
)
from data_pipeline.preparation.steps.survey import KeptInput, Survey
from data_pipeline.progress import log
from data_pipeline.randomness import uniform
from data_pipeline.readers.record_batch import RecordBatch
from data_pipeline.storage.spills import ByteRange, read_spilled, spill

SAMPLED_MOMENTS = 200_000


class SplitBatch(NamedTuple):
    """A record batch, with each row's target, its split (TRAIN, VALID or TEST), and its position in the table."""

    batch: RecordBatch
    targets: np.ndarray
    splits: np.ndarray
    positions: np.ndarray


@dataclass(frozen=True)
class PlannedInput:
    """One task's rows, with all that is needed to give each its target, its split and its weight."""

    job: Job
    kept: KeptInput
    draft: Schema
    spilled_splits: Sequence[ByteRange]
    """Where the split of each row lies, for each record batch."""
    split_rows: Sequence[int]
    """How many rows go to each split."""
    split_column: str | None
    weight_spelling: str | None
    becomes: tuple[int, ...] = (0, 1, 2, UNUSED)
    """What each split is in the dataset that is being written."""

    def batches(self, advance: Advance) -> Iterator[SplitBatch]:
        first_position = self.kept.first_position
        spilled = read_spilled(self.kept.folder, self.spilled_splits)
        for batch, table in zip(self.kept.read(advance), spilled, strict=True):
            targets = encode_labels(batch, self.draft, self.draft.missing, self.job.options)
            positions = first_position + np.arange(len(batch))
            first_position += len(batch)
            splits = np.take(self.becomes, table["split"].to_numpy())
            is_used = splits != UNUSED
            if is_used.all():
                yield SplitBatch(batch, targets, splits, positions)
            elif is_used.any():
                yield SplitBatch(batch.filter(is_used), targets[is_used], splits[is_used], positions[is_used])

    def weights(self, batch: RecordBatch) -> np.ndarray:
        """(rows, 1), or (rows, 0) without a weight column, as `Rows` holds them."""
        name = self.job.roles.weight
        if name is None:
            return np.empty((len(batch), 0), dtype=np.float32)
        return encode_weights(batch, name, self.weight_spelling, self.job.options)[:, None]


def plan_split(job: Job, journal: Journal, survey: Survey, inputs: Inputs) -> tuple[Split, list[PlannedInput]]:
    """The split, and each task's part in it."""
    options = job.options
    draft = survey.draft
    sample, ordering = _choose_ordering(job, journal, survey, inputs)
    is_random = ordering is None or isinstance(ordering, ByCopy)
    wants_strata = options.split == "stratified" or (options.split == "auto" and has_strata(draft))
    if is_random and wants_strata and not draft.target.classes:
        raise InputError(f"--split stratified needs classes, but {draft.target.name!r} is a regression target.")
    counts = sample.stratum_rows if is_random and wants_strata else sample.stratum_rows.sum(axis=1, keepdims=True)
    stratum_rows = counts.sum(axis=0).tolist()

    cuts = None if ordering is None else _plan_cuts(job, journal, survey, ordering, stratum_rows)
    if cuts and isinstance(ordering, ByTime):
        draft = _for_later_rows(draft, sample, ordering, cuts)
    weight_spelling = None
    if job.roles.weight is not None:
        weight_spelling = survey.columns[job.roles.weight].numbers.convention(options, survey.conventions)
    rows_before = (counts.cumsum(axis=0) - counts).tolist()  # the main source's tasks come first
    tasks = [
        partial(_split_task, job, kept, draft, cuts, stratum_rows, before)
        for kept, before in zip_longest(survey.kept, rows_before, fillvalue=stratum_rows)
    ]
    column = ordering.name if isinstance(ordering, ByTime | ByGroup) else None
    planned = [
        PlannedInput(job, kept, draft, spilled, split_rows, column, weight_spelling)
        for kept, (spilled, split_rows) in zip(survey.kept, journal.run("split", tasks), strict=True)
    ]
    if isinstance(ordering, ByTime | ByGroup):
        return new_split(ordering.kind, column, asdict(options)), planned
    kind: SplitKind = "stratified" if wants_strata else "random"
    return new_split(kind, None, asdict(options), keeps_copies=ordering is not None), planned


def _split_task(
    job: Job,
    kept: KeptInput,
    draft: Schema,
    cuts: Cuts | None,
    stratum_rows: Sequence[int],
    rows_before: Sequence[int],
    advance: Advance,
) -> tuple[list[ByteRange], list[int]]:
    """Spill each row's split, and count the rows of each split. Without cuts, each row is split at random."""
    options = job.options
    at_random = RandomSplitter(stratum_rows, split_shares(options), options.seed, rows_before, options.fold)
    splits = []
    for batch in kept.read(advance):
        strata = strata_of(encode_labels(batch, draft, draft.missing, options), len(stratum_rows) > 1)
        if kept.table != TRAIN:
            splits.append(np.full(len(batch), kept.table))
        else:
            splits.append(cuts.splits(batch, strata, options) if cuts else at_random(strata))
    split_rows = [sum(int(np.count_nonzero(own == split)) for own in splits) for split in range(len(SPLITS))]
    tables = (pa.table({"split": own.astype(np.uint8)}) for own in splits)
    return spill(job.scratch, f"splits-{kept.number}", tables), split_rows


def _choose_ordering(job: Job, journal: Journal, survey: Survey, inputs: Inputs) -> tuple[RowSample, Ordering | None]:
    """The user's time; else the user's groups; else a time that is found; else any copies."""
    options = job.options
    roles = job.roles
    named = None if roles.time is None else ByTime.named(survey.columns[roles.time], survey.conventions, options)
    candidates = [named.column] if named else []
    if not named and options.split in ("auto", "time"):
        surveys = [each for name, each in survey.columns.items() if name != roles.weight]
        partitions = set(inputs.main.files[0].source.partition)
        candidates += time_candidates(surveys, survey.draft.features, partitions, survey.conventions, options)
    sample = sample_rows(job, journal, survey, candidates)
    found = None if named else event_time(sample.times, split_shares(options))

    if options.split == "time" and not (named or found):
        raise InputError(f"{job.source_name} has no column that looks like the time of each row. Pass --time-column.")
    if roles.group is not None and not named and options.split != "time":
        if found:
            log.info(f"--group-by decides the split. To test on the latest rows by {found.name!r}, pass --split time.")
        return sample, ByGroup(roles.group, survey.draft.missing)
    by_time = ByTime(found) if found else named
    if by_time and roles.group is not None:
        log.info(f"the rows are split by {by_time.name!r}, so a group of {roles.group!r} may span splits.")
    if by_time and options.fold and options.fold[2]:
        raise InputError("the folds of a log are periods of time, which cannot be drawn again. Leave --repeats out.")
    return sample, by_time or _by_copy(sample, survey.draft)


def _by_copy(sample: RowSample, draft: Schema) -> ByCopy | None:
    """A copy may have been given an id of its own, so a column whose values all differ is not compared."""
    rows = len(sample.targets)
    names = [
        name for name, cells in sample.cells.items() if name in sample.measured or pl.Series(cells).n_unique() < rows
    ]
    if not names:
        return None
    cells = np.stack([sample.cells[name] for name in names])
    classes = strata_of(sample.targets, has_strata(draft))
    return ByCopy(tuple(names)) if has_unexplained_copies(cells, sample.targets.view(np.uint64), classes) else None


def _plan_cuts(job: Job, journal: Journal, survey: Survey, ordering: Ordering, stratum_rows: list[int]) -> Cuts:
    """The moments at which to cut are found from a sample of each stratum."""
    shares = (SAMPLED_MOMENTS / len(stratum_rows) / np.maximum(stratum_rows, 1)).tolist()
    tasks = [partial(_sample_moments, job, kept, survey.draft, ordering, shares) for kept in survey.main]
    results = list(journal.run("order", tasks, [kept.bytes for kept in survey.main]))
    moments, strata = (np.concatenate(each) for each in zip(*results, strict=True))
    return plan_cuts(ordering, [moments[strata == stratum] for stratum in range(len(stratum_rows))], job.options)


def _sample_moments(
    job: Job, kept: KeptInput, draft: Schema, ordering: Ordering, shares: list[float], advance: Advance
) -> tuple[list[float], list[int]]:
    sampled_moments = []
    sampled_strata = []
    for batch in kept.read(advance):
        strata = strata_of(encode_labels(batch, draft, draft.missing, job.options), len(shares) > 1)
        is_sampled = uniform(batch.rows, job.options.seed, "time") < np.take(shares, strata)
        sampled_moments += ordering.moments(batch, job.options)[is_sampled].tolist()
        sampled_strata += strata[is_sampled].tolist()
    return sampled_moments, sampled_strata


def _for_later_rows(draft: Schema, sample: RowSample, ordering: ByTime, cuts: Cuts) -> Schema:
    """Mark what will not come again. The later half of the validation period shows that, without its labels."""
    times = dict(sample.times)[ordering.column]
    valid_start, valid_stop, *_ = cuts.of_strata[0]
    is_earlier = times < valid_start
    is_later = (times >= valid_start) & ((times < valid_stop) | (valid_start == valid_stop))
    if is_later.any():
        is_later &= times >= np.median(times[is_later])

    def marked(feature: Feature) -> Feature:
        is_ordering = ordering.column.names == (feature.column,) and feature.form == "number"
        if is_ordering or (feature.form == "time" and feature.notation != CLOCK):
            return replace(feature, is_trend=True, recurrence=0.0)
        if feature.form in CALENDAR_FORMS or feature.is_list or not (is_later.any() and is_earlier.any()):
            return feature
        cells = sample.cells[feature.column]
        return replace(feature, recurrence=recurrence(cells[is_earlier], cells[is_later]))

    return replace(draft, features=tuple(map(marked, draft.features)))
