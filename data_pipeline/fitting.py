"""Learn the encoder from training rows: vocabularies, scales, bins and the target's statistics."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from data_pipeline.counting import ValueCounter
from data_pipeline.encoder import DATE_PARTS, Encoder, countable, extract
from data_pipeline.errors import InputError
from data_pipeline.options import PrepareOptions
from data_pipeline.quantities import COMMON_COUNT, behaves_like_ids, fit_edges, fit_scale
from data_pipeline.randomness import uniform
from data_pipeline.schema import Feature, Schema, Target
from data_pipeline.table import Piece

SAMPLE_ROWS = 200_000
SAMPLE_CELLS = 10_000_000


def default_min_count(rows: int) -> int:
    return 2 if rows < 100_000 else 5 if rows < 500_000 else 10


class EncoderFitter:
    """Takes training rows piece by piece. The result does not depend on where the pieces end."""

    def __init__(self, draft: Schema, rows: int, options: PrepareOptions, scratch: Path) -> None:
        """rows: about how many will come, which sets the share that is sampled for scales and bins."""
        self.draft, self.options = draft, options
        self.counter = ValueCounter(scratch)
        self.sampled_share = min(SAMPLE_ROWS, SAMPLE_CELLS // max(1, len(draft.numeric))) / rows
        self.samples: dict[int, list[np.ndarray]] = {i: [] for i in draft.numeric}
        self.sampled_targets: list[np.ndarray] = []
        self.nulls = [0] * len(draft.features)
        self.class_counts = np.zeros(len(draft.target.classes), dtype=np.int64)
        self.moments: list[tuple[int, float, float]] = []
        self.rows = 0

    def add(self, piece: Piece, targets: np.ndarray) -> None:
        sampled = uniform(self.rows + np.arange(len(piece)), self.options.seed, "sample") < self.sampled_share
        for i, values in enumerate(extract(piece, self.draft.features, self.draft.missing, self.options)):
            self.nulls[i] += values.null_count()
            self.counter.add(i, countable(values))
            if i in self.samples:
                self.samples[i].append(values.to_numpy()[sampled])
        self.sampled_targets.append(targets[sampled])
        if self.draft.target.classes:
            self.class_counts += np.bincount(targets.astype(np.int64), minlength=len(self.class_counts))
        else:
            self.moments.append((len(targets), targets.mean(), targets.var()))
        self.rows += len(piece)

    def finish(self, source: str) -> Encoder:
        options = self.options
        least = options.min_count or (10 if options.protocol == "bars" else default_min_count(self.rows))
        # One more than the cap shows whether a column passes it.
        frequent = self.counter.frequent(least, options.max_vocabulary + 1)
        groups = frequent.partition_by("feature", as_dict=True, include_key=False)
        outcomes = np.concatenate(self.sampled_targets)
        if self.draft.target.classes:
            outcomes = (outcomes == self.class_counts.argmax()).astype(np.float64)
        features, vocabularies = [], []
        for i, draft in enumerate(self.draft.features):
            vocabulary = groups.get((i,), frequent.drop("feature").clear())
            passes_cap = draft.form == "text" and vocabulary.height > options.max_vocabulary
            vocabulary = vocabulary.head(options.max_vocabulary)
            if draft.form in DATE_PARTS[1:] and vocabulary.height < 2:
                continue  # such as the hour of plain dates
            feature = replace(draft, buckets=options.hash_buckets * passes_cap, missing_share=self.nulls[i] / self.rows)
            if i in self.samples:
                feature, vocabulary = _fit_number(feature, vocabulary, np.concatenate(self.samples[i]), outcomes)
            features.append(replace(feature, values=vocabulary.height))
            vocabularies.append(vocabulary)
        schema = replace(self.draft, features=tuple(features), target=self._target(source))
        return Encoder(schema, pl.concat(vocabularies))

    def _target(self, source: str) -> Target:
        target = self.draft.target
        if target.classes:
            fitted = replace(target, counts=tuple(self.class_counts.tolist()))
            varies = np.count_nonzero(self.class_counts) > 1
        else:
            sizes, means, variances = np.array(self.moments).T
            mean = np.average(means, weights=sizes)
            deviation = np.sqrt(np.average(variances + (means - mean) ** 2, weights=sizes))
            fitted = replace(target, mean=float(mean), deviation=float(deviation))
            varies = deviation > abs(mean) * 1e-14
        if not varies:
            raise InputError(
                f"{source}: the target {target.name!r} is constant in the training rows. "
                "Add rows, or choose another --split."
            )
        return fitted


def _fit_number(
    feature: Feature, vocabulary: pl.DataFrame, sample: np.ndarray, outcomes: np.ndarray
) -> tuple[Feature, pl.DataFrame]:
    """The feature with its scale and bins, and the values that keep a code of their own."""
    present = ~np.isnan(sample)
    sample = sample[present]
    if not behaves_like_ids(sample, outcomes[present]):
        vocabulary = vocabulary.head(int((vocabulary["count"].to_numpy() >= COMMON_COUNT).sum()))
    edges = fit_edges(sample[~np.isin(sample, vocabulary["value"].cast(pl.Float64).to_numpy())])
    return replace(feature, scale=fit_scale(sample), edges=edges, buckets=len(edges) + 1 if edges else 0), vocabulary
