"""The task of the fit step: gather from some training rows what the encoder is learned from."""

from collections.abc import Mapping
from math import fsum
from typing import TypedDict

import numpy as np
import pyarrow as pa

from data_pipeline.core.randomness import uniform
from data_pipeline.dataset.folder import SPLITS
from data_pipeline.encoding.kinds.interface import ReadContext
from data_pipeline.encoding.kinds.registry import kind_of, read_features
from data_pipeline.preparation.checks.file_styles import Difference, unified
from data_pipeline.preparation.counting import ValueCounter
from data_pipeline.preparation.journal import Advance
from data_pipeline.preparation.splitters import TRAIN
from data_pipeline.preparation.steps.split import PlannedInput
from data_pipeline.readers.record_batch import RecordBatch
from data_pipeline.storage.spills import ByteRange, SpillWriter

LARGEST = 1e300
"""Stands for infinity in a range, which JSON has to hold."""


class Statistics(TypedDict):
    """Of one task's training rows, as plain JSON values."""

    split_rows: list[int]
    """How many of all its rows go to each split."""
    total_weight: float
    class_rows: list[int]
    moments: list[tuple[int, float, float]]
    """The rows, mean and variance of a regression target in each record batch."""
    lowest_target: float
    has_whole_targets: bool
    missing_rows: list[int]
    counted: list[int]
    lows: list[float]
    highs: list[float]
    """These four have an item for each feature."""
    counts: list[tuple[int, ByteRange]]
    """Where the counts of values are spilled, by partition."""
    sample: list[ByteRange]
    """Where the sampled rows are spilled: `target`, `row`, and the numeric features under their positions."""


def gather_statistics(
    planned: PlannedInput, differences: Mapping[str, Difference], sampled_share: float, advance: Advance
) -> Statistics:
    """differences: the columns that the files spell in different ways."""
    job = planned.job
    features = _FeatureTally(planned, differences)
    split_rows = np.zeros(len(SPLITS), np.int64)
    class_rows = np.zeros(len(planned.draft.target.classes), np.int64)
    moments = []
    lowest_target = LARGEST
    has_whole_targets = True
    weights = []
    samples = []
    for batch, targets, splits, positions in planned.batches(advance):
        split_rows += np.bincount(splits, minlength=len(SPLITS))
        is_training = splits == TRAIN
        if not is_training.any():
            continue
        weights.append(float(planned.weights(batch)[is_training].prod(axis=1).sum(dtype=np.float64)))

        sampled = np.flatnonzero(is_training & (uniform(positions, job.options.seed, "sample") < sampled_share))
        numbers = features.add(batch, is_training, sampled)
        samples.append(pa.table({"target": targets[sampled], "row": batch.rows[sampled], **numbers}))

        training_targets = targets[is_training]
        if planned.draft.target.classes:
            class_rows += np.bincount(training_targets.astype(np.int64), minlength=len(class_rows))
        else:
            moments.append((len(training_targets), training_targets.mean(), training_targets.var()))
            lowest_target = min(lowest_target, float(training_targets.min()))
            has_whole_targets &= not (training_targets % 1).any()

    writer = SpillWriter(job.scratch, f"sample-{planned.kept.number}")
    writer.write((0, sample) for sample in samples)
    return Statistics(
        split_rows=split_rows.tolist(),
        total_weight=fsum(weights),
        class_rows=class_rows.tolist(),
        moments=moments,
        lowest_target=lowest_target,
        has_whole_targets=has_whole_targets,
        missing_rows=features.missing_rows,
        counted=features.counted,
        lows=features.lows,
        highs=features.highs,
        counts=features.counter.finish(),
        sample=[where for _, where in writer.written],
    )


class _FeatureTally:
    """Each feature's counts of values, its missing rows and its range."""

    def __init__(self, planned: PlannedInput, differences: Mapping[str, Difference]) -> None:
        self.features = planned.draft.features
        self.context = ReadContext(planned.draft.missing, planned.job.options)
        self.differences = differences
        former = planned.job.former
        self.former_coders = {(each.feature.name, each.feature.form): each for each in former.coders} if former else {}
        self.counter = ValueCounter(planned.job.scratch, f"counts-{planned.kept.number}")
        self.missing_rows = [0] * len(self.features)
        self.counted = [0] * len(self.features)
        self.lows = [LARGEST] * len(self.features)
        self.highs = [-LARGEST] * len(self.features)

    def add(self, batch: RecordBatch, is_training: np.ndarray, sampled: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the numbers in the sampled rows, under the positions of their features."""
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
                self.counter.add(i, countable, their_counts)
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
