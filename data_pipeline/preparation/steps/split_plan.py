"""Choose and plan the split into training, validation and test rows, so that each task can tell where its rows go."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from data_pipeline.dataset.folder import SPLITS
from data_pipeline.dataset.schema import Schema, Split, SplitKind, new_split
from data_pipeline.encoding.labels import encode_groups, encode_weights
from data_pipeline.encoding.seen_rows import row_hashes
from data_pipeline.errors import InputError
from data_pipeline.options import PrepareOptions
from data_pipeline.preparation.event_time import BEFORE_ALL, TimeColumn, event_time, named_time, time_candidates
from data_pipeline.preparation.inputs import Job
from data_pipeline.preparation.journal import Advance, Journal
from data_pipeline.preparation.splitters import TEST, TRAIN, UNUSED, VALID, cut_moments, random_splits, split_shares
from data_pipeline.preparation.steps.row_sample import RowSample, has_strata, sample_rows, strata_of
from data_pipeline.preparation.steps.survey import KeptInput, Survey
from data_pipeline.progress import log
from data_pipeline.randomness import bits, uniform
from data_pipeline.readers.record_batch import RecordBatch
from data_pipeline.readers.table import Table
from data_pipeline.storage.spills import ByteRange, read_spilled, spill

SAMPLED_MOMENTS = 200_000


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

    def batches(self, advance: Advance) -> Iterator[tuple[RecordBatch, np.ndarray, np.ndarray, np.ndarray]]:
        """Each record batch, with its rows' targets, their splits, and their positions in the table."""
        batches = self.kept.read(self.draft, self.job.options, advance)
        spilled = read_spilled(self.kept.folder, self.spilled_splits)
        for (batch, targets, positions), table in zip(batches, spilled, strict=True):
            splits = np.take(self.becomes, table["split"].to_numpy())
            is_used = splits != UNUSED
            if is_used.all():
                yield batch, targets, splits, positions
            elif is_used.any():
                yield batch.filter(is_used), targets[is_used], splits[is_used], positions[is_used]

    def weights(self, batch: RecordBatch) -> np.ndarray:
        """(rows, 1), or (rows, 0) without a weight column, as `Rows` holds them."""
        name = self.job.roles.weight
        if name is None:
            return np.empty((len(batch), 0), dtype=np.float32)
        return encode_weights(batch, name, self.weight_spelling, self.job.options)[:, None]


@dataclass(frozen=True)
class SplitRule:
    """How the rows of the main source are split: each one at random, or by cutting them at moments."""

    kind: SplitKind
    column: str | None
    stratum_rows: list[int]
    keys: Callable[[RecordBatch], np.ndarray] | None
    """Gives each row's time, which is its moment. Or else a key, of a group or of copies, that draws a random one."""
    cuts: Sequence[list[float]] = ()
    """The moments at which the validation, the unused and the test rows of each stratum start."""

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return strata_of(targets, len(self.stratum_rows) > 1)

    def moments(self, keys: np.ndarray, options: PrepareOptions) -> np.ndarray:
        return keys if self.kind == "time" else uniform(keys, options.seed, "split")

    def cut(self, batch: RecordBatch, keys: np.ndarray, targets: np.ndarray, options: PrepareOptions) -> np.ndarray:
        """The split of each row."""
        is_past = self.moments(keys, options)[:, None] >= np.array(self.cuts)[self.strata(targets)]
        splits = np.take([TRAIN, VALID, UNUSED, TEST], is_past.sum(axis=1))
        if options.fold and self.kind != "time":  # each key but those of the test rows falls to a random fold
            own_fold, folds, draw = options.fold
            is_own = bits(keys, options.seed, "fold", draw) % folds == own_fold
            return np.where(splits == TEST, TEST, np.where(is_own, VALID, TRAIN))
        valid_start, _, test_start = self.cuts[0]
        if self.kind == "time" and valid_start == test_start and not options.fold:
            _, valid_share, test_share = split_shares(options)  # a log of two moments validates and tests on the later
            validates = uniform(batch.rows, options.seed, "split") * (valid_share + test_share) < valid_share
            return np.where((splits == TEST) & validates, VALID, splits)
        return splits


def plan_split(job: Job, journal: Journal, survey: Survey, main: Table) -> tuple[Split, list[PlannedInput]]:
    """The split, and each task's part in it."""
    options = job.options
    draft = survey.draft
    sample, time = _choose_time(job, journal, survey, main)
    rule = _choose_rule(job, draft, sample, time)
    if rule.keys:
        rule = replace(rule, cuts=_plan_cuts(job, journal, survey, rule))
    if time:
        draft = sample.for_later_rows(draft, time, rule.cuts[0])
    weight = survey.columns[job.roles.weight] if job.roles.weight else None
    weight_spelling = weight.numbers.convention(options, weight.table_conventions) if weight else None

    counts = sample.stratum_rows if rule.kind == "stratified" else sample.stratum_rows.sum(axis=1, keepdims=True)
    rows_before = (counts.cumsum(axis=0) - counts).tolist()
    rows_before += [rule.stratum_rows] * (len(survey.kept) - len(counts))  # the main source's tasks come first
    of_tasks = zip(survey.kept, rows_before, strict=True)
    tasks = [partial(_split_task, job, kept, draft, rule, before) for kept, before in of_tasks]
    planned = [
        PlannedInput(job, kept, draft, spilled, split_rows, rule.column, weight_spelling)
        for kept, (spilled, split_rows) in zip(survey.kept, journal.run("split", tasks), strict=True)
    ]
    totals = np.sum([each.split_rows for each in planned], axis=0)
    if (totals[split_shares(options) > 0] == 0).any() or totals[TRAIN] < 2:
        what = f"distinct values of {rule.column!r}" if rule.column else f"rows ({counts.sum()})"
        raise InputError(f"{job.source_name} has too few {what} to split into training, validation and test rows.")
    return new_split(rule.kind, rule.column, asdict(options), keeps_copies=bool(rule.keys and not rule.column)), planned


def _split_task(
    job: Job, kept: KeptInput, draft: Schema, rule: SplitRule, rows_before: Sequence[int], advance: Advance
) -> tuple[list[ByteRange], list[int]]:
    """Spill each row's split, and count the rows of each split."""
    splits = []
    for batch, targets, _ in kept.read(draft, job.options, advance):
        if kept.table != TRAIN:
            splits.append(np.full(len(batch), kept.table))
        elif rule.keys:
            splits.append(rule.cut(batch, rule.keys(batch), targets, job.options))
        else:
            strata = rule.strata(targets)
            splits.append(random_splits(strata, rule.stratum_rows, rows_before, job.options))
            rows_before = (rows_before + np.bincount(strata, minlength=len(rows_before))).tolist()
    split_rows = [sum(int(np.count_nonzero(own == split)) for own in splits) for split in range(len(SPLITS))]
    tables = (pa.table({"split": own.astype(np.uint8)}) for own in splits)
    return spill(job.scratch, f"splits-{kept.number}", tables), split_rows


def _choose_time(job: Job, journal: Journal, survey: Survey, main: Table) -> tuple[RowSample, TimeColumn | None]:
    """Sample the rows, and choose the time that splits them: the user's, or one that is found unless groups decide."""
    options = job.options
    roles = job.roles
    named = None if roles.time is None else named_time(survey.columns[roles.time], options)
    candidates = [named] if named else []
    if not named and options.split in ("auto", "time"):
        surveys = [each for name, each in survey.columns.items() if name != roles.weight]
        candidates += time_candidates(surveys, survey.draft.features, set(main.files[0].source.partition), options)
    sample = sample_rows(job, journal, survey, candidates)
    time = named or event_time(sample.times, split_shares(options))

    if options.split == "time" and not time:
        raise InputError(f"{job.source_name} has no column that looks like the time of each row. Pass --time-column.")
    if time and roles.group is not None:
        if not named and options.split != "time":
            log.info(f"--group-by decides the split. To test on the latest rows by {time.name!r}, pass --split time.")
            return sample, None
        log.info(f"the rows are split by {time.name!r}, so a group of {roles.group!r} may span splits.")
    if time and options.fold and options.fold[2]:
        raise InputError("the folds of a log are periods of time, which cannot be drawn again. Leave --repeats out.")
    return sample, time


def _choose_rule(job: Job, draft: Schema, sample: RowSample, time: TimeColumn | None) -> SplitRule:
    """By time; else by the user's groups; else at random, keeping any copies together."""
    options = job.options
    group = job.roles.group
    stratum_rows = sample.stratum_rows.sum(axis=0).tolist()
    as_one = [sum(stratum_rows)]
    if time:
        return SplitRule("time", time.name, as_one, partial(time.moments, options=options))
    if group:
        return SplitRule("group", group, as_one, partial(encode_groups, name=group, missing=draft.missing))
    if options.split == "stratified" and not draft.target.classes:
        raise InputError(f"--split stratified needs classes, but {draft.target.name!r} is a regression target.")
    names = sample.copied_columns(draft)
    copies = partial(row_hashes, names=names) if names else None
    if options.split == "stratified" or (options.split == "auto" and has_strata(draft)):
        return SplitRule("stratified", None, stratum_rows, copies)
    return SplitRule("random", None, as_one, copies)


def _plan_cuts(job: Job, journal: Journal, survey: Survey, rule: SplitRule) -> list[list[float]]:
    """The moments at which to cut are found from a sample of each stratum."""
    tasks = [partial(_sample_moments, job, kept, survey.draft, rule) for kept in survey.main]
    results = list(journal.run("order", tasks, [kept.bytes for kept in survey.main]))
    moments, strata = (np.concatenate(each) for each in zip(*results, strict=True))
    samples = [moments[(strata == stratum) & (moments > BEFORE_ALL)] for stratum in range(len(rule.stratum_rows))]
    shares = split_shares(job.options)
    starts = [cut_moments(sample, shares) for sample in samples]
    if not (job.options.fold and rule.kind == "time"):
        return [[valid_start, test_start, test_start] for valid_start, test_start in starts]

    # A backtest has K + 1 periods before the test rows. Fold I validates on the one after the first I + 1.
    own_fold, folds, _ = job.options.fold
    _, test_start = starts[0]
    periods = [*cut_moments(samples[0][samples[0] < test_start], np.full(folds + 1, 1 / (folds + 1))), np.inf]
    return [np.minimum([periods[own_fold], periods[own_fold + 1], np.inf], test_start).tolist()]


def _sample_moments(job: Job, kept: KeptInput, draft: Schema, rule: SplitRule, advance: Advance) -> list[list[float]]:
    assert rule.keys
    shares = SAMPLED_MOMENTS / len(rule.stratum_rows) / np.maximum(rule.stratum_rows, 1)
    sampled_moments = []
    sampled_strata = []
    for batch, targets, _ in kept.read(draft, job.options, advance):
        strata = rule.strata(targets)
        is_sampled = uniform(batch.rows, job.options.seed, "time") < shares[strata]
        sampled_moments += rule.moments(rule.keys(batch), job.options)[is_sampled].tolist()
        sampled_strata += strata[is_sampled].tolist()
    return [sampled_moments, sampled_strata]
