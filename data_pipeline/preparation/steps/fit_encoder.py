"""Learn the encoder from the training rows, and store it: vocabularies, scales, bins and the target's statistics."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import fsum
from typing import TypedDict

import numpy as np
import polars as pl
import pyarrow as pa

from data_pipeline.dataset.schema import CALENDAR_FORMS, DAY, MIN_IDS, Feature, Schema, Target
from data_pipeline.encoding.encoder import Encoder
from data_pipeline.encoding.kinds.feature_kind import FeatureStatistics, FittedFeature, ReadContext
from data_pipeline.encoding.kinds.kind_registry import kind_of, read_features
from data_pipeline.errors import InputError, listing
from data_pipeline.options import PrepareOptions
from data_pipeline.preparation.counting import ValueCounter, as_spilled, commonest, read_counts, total_partition
from data_pipeline.preparation.file_styles import Difference, unified
from data_pipeline.preparation.inputs import Job
from data_pipeline.preparation.journal import Advance, Journal, in_threads
from data_pipeline.preparation.leakage import row_number_columns, warn_of_rounded_ids
from data_pipeline.preparation.splitters import TRAIN, split_shares
from data_pipeline.preparation.steps.split_plan import PlannedInput
from data_pipeline.preparation.steps.survey import Survey
from data_pipeline.preparation.warm_start import continued_encoder, spill_known_values
from data_pipeline.progress import log, warn
from data_pipeline.randomness import uniform
from data_pipeline.readers.record_batch import RecordBatch
from data_pipeline.storage.spills import ByteRange, by_key, read_spilled, spill

SAMPLE_ROWS = 200_000
SAMPLE_CELLS = 10_000_000
"""Scales and bins are learned from a sample of at most so many rows and numbers."""
MIN_DAYS = {"month": 2 * 365 - 31, "day": 365, "weekday": 6, "hour": 0}
"""The training period that each field needs in a log. In a shorter one it would only tell that period's days apart."""
LARGEST = 1e300
"""Stands for infinity in a range, which JSON has to hold."""


class Statistics(TypedDict):
    """The statistics of one task's training rows, as plain JSON values."""

    total_weight: float
    labels: list[list[list[float]]]
    """For each record batch and target, its `_label_statistics`."""
    missing_rows: list[int]
    counted: list[int]
    lows: list[float]
    highs: list[float]
    """These four have an item for each feature."""
    counts: list[tuple[int, ByteRange]]
    """Where the counts of values are spilled, by partition."""
    sample: list[ByteRange]
    """Where the sampled rows are spilled: `target`, `row`, and the numeric features under their positions."""


def fit_encoder(job: Job, journal: Journal, survey: Survey, planned: list[PlannedInput]) -> None:
    draft = planned[0].draft
    main = [each for each in planned if job.is_refit or each.kept.table == TRAIN]
    main_rows = sum(kept.labelled_rows for kept in (survey.kept if job.is_refit else survey.main))
    training_share = split_shares(job.options)[TRAIN]
    expected_rows = main_rows * (max(0.1, 1 - training_share) if job.is_refit else training_share)
    share = min(SAMPLE_ROWS, SAMPLE_CELLS // max(1, len(draft.numeric))) / expected_rows
    totals = np.sum([each.split_rows for each in planned], axis=0)
    training_rows = int(totals[TRAIN])
    if not job.is_refit:
        _refuse_empty_splits(job, totals, planned[0], main_rows)
    tasks = [partial(gather_statistics, each, survey.differences, share, len(main)) for each in main]
    gathered: list[Statistics] = list(journal.run("fit", tasks, [each.kept.bytes for each in main]))

    mean_weight = float(f"{sum(each['total_weight'] for each in gathered) / training_rows:.6g}")
    by_target = zip(*(labels for each in gathered for labels in each["labels"]), strict=True)
    targets = [replace(each, mean_weight=mean_weight) for each in map(_fit_target, draft.targets, by_target)]
    draft = replace(draft, rows=training_rows).with_targets(targets)
    for target in () if job.is_refit else targets:
        _review_target(job, target, planned[0])
    least = min_count(job.options, training_rows)
    all_rows = training_rows + (job.former.profiles[0].rows if job.former else 0)
    keeps_single_ids = not job.options.min_count and min_count(job.options, all_rows) == 2
    frequent = _frequent_values(job, journal, gathered, 1 if keeps_single_ids else least)
    if keeps_single_ids:
        frequent = _without_single_values(frequent, draft, job.options.max_vocabulary)
    sample = pa.concat_tables(read_spilled(job.scratch, [where for each in gathered for where in each["sample"]]))
    encoder = _fit_features(draft, gathered, frequent, sample, training_rows, job.options)
    if job.former:
        encoder = continued_encoder(job.former, encoder, job.options.forget_after, job.is_refit)
    known = job.former.schema.columns if job.former else []
    asked_for = {*known, *job.roles.forced, planned[0].split_column}
    row_numbers = row_number_columns(draft, sample, main_rows, asked_for)
    _without_idle_features(encoder, job.former.schema if job.former else None, row_numbers).save(job.out)
    if known and (new := [name for name in draft.columns if name not in [*known, *row_numbers]]):
        log.info(f"the model gains the column(s) {listing(new)}. --ignore leaves one out.")
    if not job.is_refit:
        warn_of_rounded_ids(draft, sample)


def min_count(options: PrepareOptions, rows: int) -> int:
    """The training rows that a value needs for a code of its own."""
    if options.min_count:
        return options.min_count
    if options.protocol == "bars" or rows >= 500_000:
        return 10
    return 5 if rows >= 100_000 else 2


def _refuse_empty_splits(job: Job, totals: np.ndarray, planned: PlannedInput, main_rows: int) -> None:
    is_wanted = split_shares(job.options) > 0
    if (totals[is_wanted] == 0).any() or totals[TRAIN] < 2:
        what = f"distinct values of {planned.split_column!r}" if planned.split_column else f"rows ({main_rows})"
        raise InputError(f"{job.source_name} has too few {what} to split into training, validation and test rows.")


def _label_statistics(target: Target, labels: np.ndarray) -> list[float]:
    """The rows of each class. Of a regression: the rows, their mean, variance and minimum, and the fractional ones."""
    labels = labels[~np.isnan(labels)]
    if target.classes:
        return np.bincount(labels.astype(np.int64), minlength=len(target.classes)).tolist()
    if not len(labels):
        return [0, 0, 0, LARGEST, 0]
    return [len(labels), labels.mean(), labels.var(), labels.min(), int(np.count_nonzero(labels % 1))]


def _fit_target(target: Target, statistics: Sequence[list[float]]) -> Target:
    if target.classes:
        return replace(target, counts=tuple(np.sum(statistics, axis=0).tolist()))
    sizes, means, variances, lows, fractions = np.array(statistics).T
    if not sizes.any():
        return replace(target, deviation=0.0)
    mean = np.average(means, weights=sizes)
    deviation = np.sqrt(np.average(variances + (means - mean) ** 2, weights=sizes))
    return replace(
        target, mean=float(mean), deviation=float(deviation), low=float(lows.min()), is_whole=not fractions.any()
    )


def _review_target(job: Job, target: Target, planned: PlannedInput) -> None:
    """Refuse a target that does not vary in the training rows, and name the classes that those lack."""
    varies = np.count_nonzero(target.counts) > 1 if target.classes else target.deviation > abs(target.mean) * 1e-14
    if not varies:
        split_by = f", which are split by {planned.split_column!r}" if planned.split_column else ""
        raise InputError(
            f"{job.source_name}: the target {target.name!r} is constant in the training rows{split_by}. "
            "Add rows, or choose another --split."
        )
    absent = [label for label, rows in zip(target.classes, target.counts, strict=True) if not rows]
    if absent:
        if job.former:
            outcome = "The model keeps what it knew of them, and its scores here may not cover them."
        else:
            outcome = "The scored model cannot predict them, and only the last pass can learn them."
        warn(f"the class(es) {listing(absent)} of {target.name!r} have no training rows. {outcome}", target.name)


def _frequent_values(job: Job, journal: Journal, gathered: list[Statistics], least: int) -> pl.DataFrame:
    """`feature`, `value` and `count` of each feature's commonest values, up to one more than the cap."""
    counts = [spilled for each in gathered for spilled in each["counts"]]
    if job.former:
        counts += spill_known_values(job.former, job.scratch, len(gathered))
    tasks = [partial(_total_counts, job, number, ranges, least) for number, ranges in by_key(counts).items()]
    return commonest(read_counts(job.scratch, journal.run("total", tasks)), job.options.max_vocabulary + 1)


def _without_single_values(frequent: pl.DataFrame, draft: Schema, most: int) -> pl.DataFrame:
    """Only an id keeps the values that occur once, so that an aggregate can hold their labels."""
    is_repeated = pl.col("count") > 1
    is_category = pl.col("feature").is_in([i for i, feature in enumerate(draft.features) if feature.form == "text"])
    is_id = ((is_repeated.sum() > MIN_IDS) & (pl.len() <= most)).over("feature")
    return frequent.filter(is_repeated | (is_category & is_id))


def _total_counts(job: Job, number: int, ranges: Sequence[ByteRange], least: int, advance: Advance) -> ByteRange:
    (where,) = spill(job.scratch, f"total-{number}", [as_spilled(total_partition(job.scratch, ranges, least))])
    return where


def _fit_features(
    draft: Schema,
    gathered: list[Statistics],
    frequent: pl.DataFrame,
    sample: pa.Table,
    training_rows: int,
    options: PrepareOptions,
) -> Encoder:
    lows = np.min([each["lows"] for each in gathered], axis=0).tolist()
    highs = np.max([each["highs"] for each in gathered], axis=0).tolist()
    missing_rows = np.sum([each["missing_rows"] for each in gathered], axis=0).tolist()
    counted = np.sum([each["counted"] for each in gathered], axis=0).tolist()
    starts = np.searchsorted(frequent["feature"].to_numpy(), np.arange(len(draft.features) + 1)).tolist()
    outcomes = sample["target"].to_numpy()
    if draft.target.classes:
        outcomes = (outcomes == np.argmax(draft.target.counts)).astype(np.float64)

    def fit(i: int, owner: int, advance: Advance) -> FittedFeature:
        feature = draft.features[i]
        statistics = FeatureStatistics(
            frequent=frequent[starts[owner] : starts[owner + 1]].drop("feature"),
            sample=sample[str(i)].to_numpy() if feature.has_number else None,
            outcomes=outcomes,
            low=lows[i],
            high=highs[i],
            counted=counted[i] / training_rows,
        )
        feature = replace(feature, missing_share=missing_rows[i] / training_rows)
        return kind_of(feature).fit(feature, statistics, options)

    fitted = list(in_threads([partial(fit, *each) for each in enumerate(draft.vocabulary_of)], abs))
    features = tuple(replace(feature, values=vocabulary.height) for feature, vocabulary in fitted)
    return Encoder(replace(draft, features=features), pl.concat(vocabulary for _, vocabulary in fitted))


def _without_idle_features(encoder: Encoder, former: Schema | None, row_numbers: list[str]) -> Encoder:
    """Leave out row numbers, and each new calendar field that is constant or that has seldom come round.

    In a warm start the period is that of the whole chain, so one day's rows can bring in the weekday.
    """
    features = encoder.schema.features
    former_names = {feature.name for feature in former.features} if former else set()
    moments = {feature.column: feature for feature in features if feature.form == "time"}

    def is_kept(feature: Feature) -> bool:
        if feature.form not in CALENDAR_FORMS or feature.name in former_names:
            return feature.column not in row_numbers
        moment = moments[feature.column]
        if not moment.is_trend or moment.low is None or moment.high is None:
            return feature.values > 1
        may_vary_between_runs = moment.is_restarted and (feature.form != "hour" or moment.high % DAY > 0)
        has_come_round = moment.high - moment.low >= MIN_DAYS[feature.form] * DAY
        return has_come_round and (feature.values > 1 or may_vary_between_runs)

    kept = [pair for pair in zip(features, encoder.vocabularies(), strict=True) if is_kept(pair[0])]
    kept_features, vocabularies = zip(*kept, strict=True)
    return Encoder(replace(encoder.schema, features=kept_features), pl.concat(vocabularies))


def gather_statistics(
    planned: PlannedInput, differences: Mapping[str, Difference], sampled_share: float, tasks: int, advance: Advance
) -> Statistics:
    """The statistics of one of so many `tasks`. `differences` has the columns that files spell in different ways."""
    job = planned.job
    features = _FeatureTally(planned, differences, tasks)
    labels = []
    weights = []
    samples = []
    for batch, targets, splits, positions in planned.batches(advance):
        is_training = splits == TRAIN
        if not is_training.any():
            continue
        weights.append(float(planned.weights(batch)[is_training].prod(axis=1).sum(dtype=np.float64)))

        sampled = np.flatnonzero(is_training & (uniform(positions, job.options.seed, "sample") < sampled_share))
        numbers = features.add(batch, is_training, sampled)
        by_target = targets.reshape(len(batch), -1).T
        samples.append(
            pa.table({"target": np.nan_to_num(by_target[0, sampled]), "row": batch.rows[sampled], **numbers})
        )
        labels.append(list(map(_label_statistics, planned.draft.targets, by_target[:, is_training])))

    return Statistics(
        total_weight=fsum(weights),
        labels=labels,
        missing_rows=features.missing_rows,
        counted=features.counted,
        lows=features.lows,
        highs=features.highs,
        counts=features.counter.finish(),
        sample=spill(job.scratch, f"sample-{planned.kept.number}", samples),
    )


class _FeatureTally:
    """Each feature's counts of values, its missing rows and its range."""

    def __init__(self, planned: PlannedInput, differences: Mapping[str, Difference], tasks: int) -> None:
        self.features = planned.draft.features
        self.vocabulary_of = planned.draft.vocabulary_of
        self.context = ReadContext(planned.draft.missing, planned.job.options)
        self.differences = differences
        former = planned.job.former
        self.former_coders = {(each.feature.name, each.feature.form): each for each in former.coders} if former else {}
        self.counter = ValueCounter(planned.job.scratch, f"counts-{planned.kept.number}", tasks)
        self.missing_rows = [0] * len(self.features)
        self.counted = [0] * len(self.features)
        self.lows = [LARGEST] * len(self.features)
        self.highs = [-LARGEST] * len(self.features)

    def add(self, batch: RecordBatch, is_training: np.ndarray, sampled: np.ndarray) -> dict[str, np.ndarray]:
        """Count a batch, and return the numbers in its sampled rows, under the positions of their features."""
        sample = {}
        for i, values in enumerate(read_features(batch, self.features, self.context)):
            feature = self.features[i]
            counts = batch.counts(feature.column, among=is_training)
            if values.null_count():
                self.missing_rows[i] += int(counts[values.is_null().to_numpy()].sum())
            if feature.is_list:
                self._widen_range(i, values.list.len().cast(float).to_numpy()[counts > 0])
            elif feature.is_text:
                values = unified(values, self.differences.get(feature.column))
            if known := self.former_coders.get((feature.name, feature.form)):
                values = known.in_known_spelling(values)
            countable, their_counts = kind_of(feature).countable(values, counts)
            if feature.recurrence:
                self.counter.add(self.vocabulary_of[i], countable, their_counts)
            self.counted[i] += int(their_counts.sum())
            if feature.has_number:
                numbers = values.to_numpy()
                self._widen_range(i, numbers[counts > 0])
                indices = batch.indices.get(feature.column)
                sample[str(i)] = numbers[sampled if indices is None else indices[sampled]]
        return sample

    def _widen_range(self, i: int, numbers: np.ndarray) -> None:
        numbers = numbers.clip(-LARGEST, LARGEST)
        self.lows[i] = float(np.fmin.reduce(numbers, initial=self.lows[i]))
        self.highs[i] = float(np.fmax.reduce(numbers, initial=self.highs[i]))
