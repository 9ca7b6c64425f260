"""Learn the encoder from training rows: vocabularies, scales, bins and the target's statistics."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from data_pipeline.core.errors import InputError
from data_pipeline.core.options import PrepareOptions
from data_pipeline.dataset.schema import LIMIT, Feature, Schema, Target
from data_pipeline.encoding.encoder import DATE_PARTS, Encoder, countable, extract
from data_pipeline.encoding.quantities import COMMON_COUNT, behaves_like_ids, fit_edges, fit_scale
from data_pipeline.preparation.checks.file_styles import Difference, unified
from data_pipeline.preparation.counting import ValueCounter
from data_pipeline.readers.record_batch import RecordBatch
from data_pipeline.storage.spills import SpillWriter, read_spilled

SAMPLE_ROWS = 200_000
SAMPLE_CELLS = 10_000_000
LARGEST = 1e300
"""Stands for infinity in a range, which JSON has to hold."""


def min_count(options: PrepareOptions, rows: int) -> int:
    usual = 10 if options.protocol == "bars" or rows >= 500_000 else 5 if rows >= 100_000 else 2
    return options.min_count or usual


def sampled_share(draft: Schema, rows: float) -> float:
    """Of about `rows` training rows, the share that scales and bins are learned from."""
    return min(SAMPLE_ROWS, SAMPLE_CELLS // max(1, len(draft.numeric))) / rows


def gather_statistics(
    training: Iterable[tuple[RecordBatch, np.ndarray, np.ndarray, np.ndarray]],
    draft: Schema,
    differences: Mapping[str, Difference],
    options: PrepareOptions,
    folder: Path,
    name: str,
) -> dict[str, Any]:
    """What `fit_encoder` needs of one part. training: pieces, targets, and masks of training and sampled rows.

    differences: the columns that the files spell in different ways.
    """
    counter, writer = ValueCounter(folder, f"{name}-counts"), SpillWriter(folder, f"{name}-sample")
    nulls, classes = [0] * len(draft.features), np.zeros(len(draft.target.classes), dtype=np.int64)
    samples, moments, numeric = [], [], set(draft.numeric)
    lows, highs = [LARGEST] * len(draft.features), [-LARGEST] * len(draft.features)
    for piece, targets, kept, sampled in training:
        sample = {"target": targets[sampled], "row": piece.rows[sampled]}
        targets, sampled = targets[kept], np.flatnonzero(sampled)
        for i, values in enumerate(extract(piece, draft.features, draft.missing, options)):
            counts = piece.counts(column := draft.features[i].column, kept)
            nulls[i] += int(counts[values.is_null().to_numpy()].sum()) if values.null_count() else 0
            spelled = unified(values, differences.get(column)) if values.dtype == pl.String else values
            counter.add(i, *countable(spelled, counts))
            if i in numeric:
                numbers = values.to_numpy()
                sample[str(i)] = numbers[piece.places[column][sampled] if column in piece.places else sampled]
                held = numbers[counts > 0].clip(-LARGEST, LARGEST)
                lows[i] = float(np.fmin.reduce(held, initial=lows[i]))
                highs[i] = float(np.fmax.reduce(held, initial=highs[i]))
        samples.append((0, pa.table(sample)))
        if draft.target.classes:
            classes += np.bincount(targets.astype(np.int64), minlength=len(classes))
        else:
            moments.append((len(targets), targets.mean(), targets.var()))
    writer.write(samples)
    spilled = {"counts": counter.finish(), "sample": [extent for _, extent in writer.extents]}
    return spilled | {"nulls": nulls, "classes": classes.tolist(), "moments": moments, "lows": lows, "highs": highs}


def read_sample(parts: Sequence[dict[str, Any]], folder: Path) -> pa.Table:
    """The sampled training rows, in order: `row`, `target`, and the draft's numeric features by their places."""
    return pa.concat_tables(read_spilled(folder, (extent for part in parts for extent in part["sample"])))


def fit_encoder(
    parts: Sequence[dict[str, Any]],
    frequent: pl.DataFrame,
    rows: int,
    draft: Schema,
    options: PrepareOptions,
    sample: pa.Table,
) -> Encoder:
    """frequent: each feature's commonest values. One more than the cap shows that a column passes it."""
    lows = np.min([part["lows"] for part in parts], axis=0).tolist()
    highs = np.max([part["highs"] for part in parts], axis=0).tolist()
    nulls = np.sum([part["nulls"] for part in parts], axis=0).tolist()
    groups, outcomes = frequent.partition_by("feature", as_dict=True, include_key=False), sample["target"].to_numpy()
    if draft.target.classes:
        outcomes = (outcomes == np.argmax(draft.target.counts)).astype(np.float64)
    features, vocabularies = [], []
    for i, feature in enumerate(draft.features):
        vocabulary = groups.get((i,), frequent.drop("feature").clear())
        passes_cap = feature.form == "text" and vocabulary.height > options.max_vocabulary
        vocabulary = vocabulary.head(options.max_vocabulary)
        if feature.form in DATE_PARTS[1:] and vocabulary.height < 2:
            continue  # such as the hour of plain dates
        feature = replace(feature, buckets=options.hash_buckets * passes_cap, missing_share=nulls[i] / rows)
        if feature.kind == "numeric":
            feature, vocabulary = _fit_number(feature, vocabulary, sample[str(i)].to_numpy(), outcomes)
            if lows[i] <= highs[i]:
                feature = replace(feature, low=lows[i], high=highs[i])
        features.append(replace(feature, values=vocabulary.height))
        vocabularies.append(vocabulary)
    return Encoder(replace(draft, features=tuple(features), rows=rows), pl.concat(vocabularies))


def fit_target(parts: Sequence[dict[str, Any]], target: Target, source: str) -> Target:
    if target.classes:
        counts = np.sum([part["classes"] for part in parts], axis=0)
        fitted, varies = replace(target, counts=tuple(counts.tolist())), np.count_nonzero(counts) > 1
    else:
        sizes, means, variances = np.array([moments for part in parts for moments in part["moments"]]).T
        mean = np.average(means, weights=sizes)
        deviation = np.sqrt(np.average(variances + (means - mean) ** 2, weights=sizes))
        fitted, varies = replace(target, mean=float(mean), deviation=float(deviation)), deviation > abs(mean) * 1e-14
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
    scale = fit_scale(sample)
    clipped_share = float(np.mean(np.abs(scale.apply(sample)) >= LIMIT)) if len(sample) else 0.0
    finite = np.isfinite(sample)
    sample = sample[finite]
    if not behaves_like_ids(sample, outcomes[finite]):
        vocabulary = vocabulary.head(int((vocabulary["count"].to_numpy() >= COMMON_COUNT).sum()))
    edges = fit_edges(sample[~np.isin(sample, vocabulary["value"].cast(pl.Float64).to_numpy())])
    buckets = len(edges) + 1 if edges else 0
    return replace(feature, scale=scale, edges=edges, buckets=buckets, clipped_share=clipped_share), vocabulary
