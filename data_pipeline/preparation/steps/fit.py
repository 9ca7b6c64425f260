"""Learn the encoder from the training rows, and store it: vocabularies, scales, bins and the target's statistics."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl
import pyarrow as pa

from data_pipeline.core.errors import InputError
from data_pipeline.core.options import PrepareOptions
from data_pipeline.dataset.folder import SPLITS
from data_pipeline.dataset.schema import Schema, Target
from data_pipeline.encoding.encoder import Encoder
from data_pipeline.encoding.kinds.interface import FeatureStatistics
from data_pipeline.encoding.kinds.registry import kind_of
from data_pipeline.preparation.checks.suspects import warn_of_rounded_ids, warn_of_row_numbers
from data_pipeline.preparation.continuation import continued_encoder, spill_known_values
from data_pipeline.preparation.counting import commonest, total_partition
from data_pipeline.preparation.inputs import Job
from data_pipeline.preparation.journal import Advance, Journal
from data_pipeline.preparation.splitters import TRAIN, split_shares
from data_pipeline.preparation.steps.split import PlannedInput
from data_pipeline.preparation.steps.statistics import Statistics, gather_statistics
from data_pipeline.preparation.steps.survey import Survey
from data_pipeline.storage.spills import ByteRange, SpillWriter, by_key, read_spilled

SAMPLE_ROWS = 200_000
SAMPLE_CELLS = 10_000_000
"""Scales and bins are learned from a sample of at most so many rows and numbers."""


@dataclass(frozen=True)
class Fitted:
    """What the later steps need besides the stored encoder."""

    split_rows: np.ndarray
    """(tasks, splits): the rows that each task gives to each split."""
    row_number_columns: list[str]
    """Those that have been warned of."""


def fit_encoder(job: Job, journal: Journal, survey: Survey, planned: list[PlannedInput]) -> Fitted:
    main = [each for each in planned if each.kept.table == TRAIN]
    main_rows = sum(each.kept.labelled_rows for each in main)
    share = _sampled_share(survey.draft, main_rows * split_shares(job.options)[TRAIN])
    tasks = [partial(gather_statistics, each, survey.differences, share) for each in main]
    gathered: list[Statistics] = list(journal.run("fit", tasks, [each.kept.bytes for each in main]))

    split_rows = _count_split_rows(job, planned, gathered, main_rows)
    training_rows = int(split_rows[:, TRAIN].sum())
    target = _fit_target(job, survey.draft.target, gathered, training_rows)
    draft = replace(survey.draft, target=target, rows=training_rows)

    frequent = _frequent_values(job, journal, gathered, min_count(job.options, training_rows))
    sample = pa.concat_tables(read_spilled(job.scratch, [where for each in gathered for where in each["sample"]]))
    encoder = _fit_features(draft, gathered, frequent, sample, training_rows, job.options)
    if job.former:
        encoder = continued_encoder(job.former, encoder, job.options.forget_after)
    encoder.save(job.out)

    row_number_columns = warn_of_row_numbers(draft, sample, main_rows, job.roles.time)
    warn_of_rounded_ids(draft, sample)
    return Fitted(split_rows, row_number_columns)


def min_count(options: PrepareOptions, rows: int) -> int:
    """The training rows that a value needs for a code of its own."""
    if options.min_count:
        return options.min_count
    if options.protocol == "bars" or rows >= 500_000:
        return 10
    return 5 if rows >= 100_000 else 2


def _sampled_share(draft: Schema, training_rows: float) -> float:
    return min(SAMPLE_ROWS, SAMPLE_CELLS // max(1, len(draft.numeric))) / training_rows


def _count_split_rows(job: Job, planned: list[PlannedInput], gathered: list[Statistics], main_rows: int) -> np.ndarray:
    split_rows = np.zeros((len(planned), len(SPLITS)), np.int64)
    for i, each in enumerate(planned):
        if each.kept.table == TRAIN:
            split_rows[i] = gathered[i]["split_rows"]  # the main source's tasks come first
        else:
            split_rows[i, each.kept.table] = each.kept.labelled_rows
    totals = split_rows.sum(axis=0)
    is_wanted = split_shares(job.options) > 0
    if (totals[is_wanted] == 0).any() or totals[TRAIN] < 2:
        ordering = job.roles.time or job.roles.group
        what = f"distinct values of {ordering!r}" if ordering else f"rows ({main_rows})"
        raise InputError(f"{job.source_name} has too few {what} to split into training, validation and test rows.")
    return split_rows


def _fit_target(job: Job, target: Target, gathered: list[Statistics], training_rows: int) -> Target:
    mean_weight = sum(each["total_weight"] for each in gathered) / training_rows
    if not mean_weight:
        raise InputError(f"{job.source_name}: every training row has a weight of 0.")
    target = replace(target, mean_weight=float(f"{mean_weight:.6g}"))
    if target.classes:
        counts = np.sum([each["class_rows"] for each in gathered], axis=0)
        target = replace(target, counts=tuple(counts.tolist()))
        varies = np.count_nonzero(counts) > 1
    else:
        sizes, means, variances = np.array([moments for each in gathered for moments in each["moments"]]).T
        mean = np.average(means, weights=sizes)
        deviation = np.sqrt(np.average(variances + (means - mean) ** 2, weights=sizes))
        low = min(each["lowest_target"] for each in gathered)
        is_whole = all(each["has_whole_targets"] for each in gathered)
        target = replace(target, mean=float(mean), deviation=float(deviation), low=low, is_whole=is_whole)
        varies = deviation > abs(mean) * 1e-14
    if not varies:
        raise InputError(
            f"{job.source_name}: the target {target.name!r} is constant in the training rows. "
            "Add rows, or choose another --split."
        )
    return target


def _frequent_values(job: Job, journal: Journal, gathered: list[Statistics], least: int) -> pl.DataFrame:
    """`feature`, `value` and `count` of each feature's commonest values, up to one more than the cap."""
    counts = [spilled for each in gathered for spilled in each["counts"]]
    if job.former:
        counts += spill_known_values(job.former, job.scratch)
    partitions = list(by_key(counts).values())
    count = min(len(gathered), len(partitions))
    tasks = [partial(_total_counts, job, number, partitions[number::count], least) for number in range(count)]
    totals = read_spilled(job.scratch, (where for result in journal.run("total", tasks) for where in result))
    return commonest(map(pl.DataFrame, totals), job.options.max_vocabulary + 1)


def _total_counts(
    job: Job, number: int, partitions: Sequence[Sequence[ByteRange]], least: int, advance: Advance
) -> list[ByteRange]:
    writer = SpillWriter(job.scratch, f"total-{number}", "lz4")
    totals = (total_partition(job.scratch, partition, least) for partition in partitions)
    writer.write((0, frame.to_arrow(compat_level=pl.CompatLevel.oldest())) for frame in totals)
    return [where for _, where in writer.written]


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
    frequent_by_feature = frequent.partition_by("feature", as_dict=True, include_key=False)
    no_values = frequent.drop("feature").clear()
    outcomes = sample["target"].to_numpy()
    if draft.target.classes:
        outcomes = (outcomes == np.argmax(draft.target.counts)).astype(np.float64)

    features = []
    vocabularies = []
    for i, feature in enumerate(draft.features):
        statistics = FeatureStatistics(
            frequent=frequent_by_feature.get((i,), no_values),
            sample=sample[str(i)].to_numpy() if feature.has_number else None,
            outcomes=outcomes,
            low=lows[i],
            high=highs[i],
            counted=counted[i] / training_rows,
        )
        feature = replace(feature, missing_share=missing_rows[i] / training_rows)
        fitted = kind_of(feature).fit(feature, statistics, options)
        if fitted is not None:
            features.append(replace(fitted.feature, values=fitted.vocabulary.height))
            vocabularies.append(fitted.vocabulary)
    return Encoder(replace(draft, features=tuple(features)), pl.concat(vocabularies))
