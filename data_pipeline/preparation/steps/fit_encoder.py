"""Learn the encoder from the training rows, and store it: vocabularies, scales, bins and the target's statistics."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import fsum
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from data_pipeline.dataset.schema import CALENDAR_FORMS, DAY, MIN_IDS, Feature, Schema, Target
from data_pipeline.encoding.encoder import Encoder
from data_pipeline.encoding.kinds.feature_kind import FeatureStatistics
from data_pipeline.encoding.kinds.kind_registry import kind_of, read_features
from data_pipeline.encoding.values.notations import ReadContext
from data_pipeline.encoding.values.observations import Observations
from data_pipeline.encoding.values.vocabulary import Difference, unified
from data_pipeline.errors import InputError, listing
from data_pipeline.options import PrepareOptions
from data_pipeline.preparation.counting import ValueCounter, as_spilled, commonest, read_counts, total_partition
from data_pipeline.preparation.inputs import Job
from data_pipeline.preparation.journal import Advance, Journal, in_threads
from data_pipeline.preparation.leakage import row_number_columns, warn_of_rounded_ids
from data_pipeline.preparation.splitters import TRAIN, split_shares
from data_pipeline.preparation.steps.split_plan import PlannedInput
from data_pipeline.preparation.steps.survey import Survey
from data_pipeline.preparation.warm_start import HEAD_START, continued_encoder
from data_pipeline.progress import log, warn
from data_pipeline.randomness import uniform
from data_pipeline.storage.spills import ByteRange, by_key, read_spilled, spill

SAMPLE_ROWS = 200_000
SAMPLE_CELLS = 10_000_000
"""Scales and bins are learned from a sample of at most so many rows and numbers."""
MIN_DAYS = {"month": 2 * 365 - 31, "day": 365, "weekday": 6, "hour": 0}
"""The training period that each field needs in a log. In a shorter one it would only tell that period's days apart."""
LARGEST = 1e300
"""Stands for infinity in a stored range."""


class Statistics(Observations):
    """What the training rows hold. A feature's key is its position, as text."""

    def __init__(self) -> None:
        self.weights: list[float] = []
        """The total weight of each record batch."""
        self.labels: list[list[list[float]]] = []
        """For each record batch and target, its `_label_statistics`."""
        self.missing_rows = Counter[str]()
        self.counted = Counter[str]()
        self.ends = defaultdict[str, list[float]](list)
        """Each task's lowest and highest number of a feature, or length of a list."""
        self.counts: list[tuple[int, ByteRange]] = []
        """Where the counts of values are spilled, by partition."""
        self.sample: list[ByteRange] = []
        """Where the sampled rows are spilled: `target`, `row`, and the numeric features under their keys."""

    def widen(self, key: str, numbers: np.ndarray) -> None:
        known = np.append(self.ends[key], numbers[~np.isnan(numbers)]).clip(-LARGEST, LARGEST)
        self.ends[key] = [known.min(), known.max()] if len(known) else []


def fit_encoder(job: Job, journal: Journal, survey: Survey, planned: list[PlannedInput]) -> None:
    draft = planned[0].draft
    main = [each for each in planned if job.is_refit or each.kept.table == TRAIN]
    main_rows = sum(kept.labelled_rows for kept in (survey.kept if job.is_refit else survey.main))
    training_share = split_shares(job.options)[TRAIN]
    expected_rows = main_rows * (max(0.1, 1 - training_share) if job.is_refit else training_share)
    share = min(SAMPLE_ROWS, SAMPLE_CELLS // max(1, len(draft.numeric))) / expected_rows
    training_rows = sum(each.split_rows[TRAIN] for each in planned)
    tasks = [partial(_statistics_task, each, survey.differences, share, len(main)) for each in main]
    gathered = Statistics()
    for findings in journal.run("fit", tasks, [each.kept.bytes for each in main]):
        gathered.merge(findings)

    mean_weight = float(f"{fsum(gathered.weights) / training_rows:.6g}")
    by_target = zip(*gathered.labels, strict=True)
    targets = [replace(each, mean_weight=mean_weight) for each in map(_fit_target, draft.targets, by_target)]
    draft = replace(draft, rows=training_rows).with_targets(targets)
    for target in () if job.is_refit else targets:
        _review_target(job, target, planned[0])
    least = min_count(job.options, training_rows)
    all_rows = training_rows + (job.former.profiles[0].rows if job.former else 0)
    keeps_single_ids = not job.options.min_count and min_count(job.options, all_rows) == 2
    frequent = _frequent_values(job, journal, gathered.counts, len(main), 1 if keeps_single_ids else least)
    if keeps_single_ids:
        frequent = _without_single_values(frequent, draft, job.options.max_vocabulary)
    sample = pa.concat_tables(read_spilled(job.scratch, gathered.sample))
    encoder = _fit_features(draft, gathered, frequent, sample, job.options)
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
        outcome = "The scored model learns nothing of them here, and its scores may not cover them."
        warn(f"the class(es) {listing(absent)} of {target.name!r} have no training rows. {outcome}", target.name)


def _frequent_values(job: Job, journal: Journal, counts: list[Any], counters: int, least: int) -> pl.DataFrame:
    """`feature`, `value` and `count` of each feature's commonest values, up to one more than the cap."""
    if job.former:
        counter = ValueCounter(job.scratch, "counts-former", counters)
        for feature, known in enumerate(job.former.vocabularies()):
            counter.add(feature, known["value"], np.full(known.height, HEAD_START))
        counts = counts + counter.finish()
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
    draft: Schema, gathered: Statistics, frequent: pl.DataFrame, sample: pa.Table, options: PrepareOptions
) -> Encoder:
    assert draft.rows
    training_rows = draft.rows
    starts = np.searchsorted(frequent["feature"].to_numpy(), np.arange(len(draft.features) + 1)).tolist()
    outcomes = sample["target"].to_numpy()
    if draft.target.classes:
        outcomes = (outcomes == np.argmax(draft.target.counts)).astype(np.float64)
    owned = [frequent[starts[owner] : starts[owner + 1]].drop("feature") for owner in draft.vocabulary_of]

    def fit(i: int, advance: Advance) -> Feature:
        key = str(i)
        feature = replace(draft.features[i], missing_share=gathered.missing_rows[key] / training_rows)
        statistics = FeatureStatistics(
            frequent=owned[i],
            sample=sample[key].to_numpy() if feature.has_number else None,
            outcomes=outcomes,
            low=min(gathered.ends[key], default=LARGEST),
            high=max(gathered.ends[key], default=-LARGEST),
            counted=gathered.counted[key] / training_rows,
        )
        return kind_of(feature).fit(feature, statistics, options)

    features = tuple(in_threads([partial(fit, i) for i in range(len(owned))], abs))
    vocabulary = pl.concat(own.head(feature.values) for own, feature in zip(owned, features, strict=True))
    return Encoder(replace(draft, features=features), vocabulary)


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


def _statistics_task(
    planned: PlannedInput, differences: Mapping[str, Difference], sampled_share: float, tasks: int, advance: Advance
) -> dict[str, Any]:
    """The statistics of one of so many `tasks`. `differences` is the survey's."""
    job = planned.job
    draft = planned.draft
    vocabulary_of = draft.vocabulary_of
    former_coders = {(each.feature.name, each.feature.form): each for each in job.former.coders} if job.former else {}
    counter = ValueCounter(job.scratch, f"counts-{planned.kept.number}", tasks)
    gathered = Statistics()
    samples = []
    for batch, targets, splits, positions in planned.batches(advance):
        is_training = splits == TRAIN
        if not is_training.any():
            continue
        by_target = targets.reshape(len(batch), -1).T
        gathered.labels.append(list(map(_label_statistics, draft.targets, by_target[:, is_training])))
        gathered.weights.append(float(planned.weights(batch)[is_training].prod(axis=1).sum(dtype=np.float64)))
        sampled = np.flatnonzero(is_training & (uniform(positions, job.options.seed, "sample") < sampled_share))
        sample = {"target": np.nan_to_num(by_target[0, sampled]), "row": batch.rows[sampled]}

        for i, values in enumerate(read_features(batch, draft.features, ReadContext(draft.missing, job.options))):
            feature = draft.features[i]
            counts = batch.counts(feature.column, among=is_training)
            if values.null_count():
                gathered.missing_rows[str(i)] += int(counts[values.is_null().to_numpy()].sum())
            if feature.is_list:
                gathered.widen(str(i), values.list.len().cast(float).to_numpy()[counts > 0])
            elif feature.is_text:
                values = unified(values, differences.get(feature.column))
            elif feature.has_number:
                numbers = values.to_numpy()
                gathered.widen(str(i), numbers[counts > 0])
                indices = batch.indices.get(feature.column)
                sample[str(i)] = numbers[sampled if indices is None else indices[sampled]]
            if known := former_coders.get((feature.name, feature.form)):
                values = known.in_known_spelling(values)
            countable, their_counts = kind_of(feature).countable(values, counts)
            if feature.recurrence:
                counter.add(vocabulary_of[i], countable, their_counts)
            gathered.counted[str(i)] += int(their_counts.sum())
        samples.append(pa.table(sample))

    gathered.counts = counter.finish()
    gathered.sample = spill(job.scratch, f"sample-{planned.kept.number}", samples)
    return gathered.findings()
