"""The rows of `t2g generate clicks` as a dataset folder, made without Polars, which GPU images often lack.

The generator's own law stands in for `prepare`'s survey: a value has a code if it is expected in `MIN_COUNT` rows.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa

from data_pipeline.dataset.folder import SPLITS, Dataset, Shard, write_manifest
from data_pipeline.dataset.records import Rows, as_table, packed, record_type
from data_pipeline.dataset.schema import ENCODER_FILE, FIRST_VALUE, MISSING, RARE, Feature, Scale, Schema, Target
from data_pipeline.preparation.splitters import write_shard
from data_pipeline.synthetic import VOCABULARIES, Drawn, draw_clicks, draw_labels

SEED = 0
MIN_COUNT = 10
SHARD_ROWS = 1 << 18
BINS = 64
BINS_IN_AN_OCTAVE = 4


def _features(training_rows: int) -> tuple[Feature, ...]:
    sample, _ = draw_clicks(np.arange(10_000), SEED)
    features = []
    for name, column in sample.items():
        if name[0] == "I":
            squashed = np.arcsinh(column.values)
            scale = Scale(heavy=True, mean=float(squashed.mean()), deviation=float(squashed.std()))
            features.append(Feature(name, name, "number", buckets=BINS, scale=scale))
        else:
            size = VOCABULARIES[int(name[1:]) - 1]
            frequent = int(training_rows / (MIN_COUNT * np.log(size + 1)))  # by Zipf's law
            features.append(Feature(name, name, "text", values=min(size, frequent)))
    return tuple(features)


def _codes(feature: Feature, column: Drawn) -> np.ndarray:
    if feature.scale:
        codes = FIRST_VALUE + np.minimum(BINS - 1, BINS_IN_AN_OCTAVE * np.log2(1 + column.values)).astype(np.int64)
    else:
        codes = np.where(column.values <= feature.values, FIRST_VALUE + column.values - 1, RARE)
    return np.where(column.empty, MISSING, codes).astype(np.int32)


def _rows(features: tuple[Feature, ...], numbers: range) -> Rows:
    row = np.arange(numbers.start, numbers.stop)
    columns, odds = draw_clicks(row, SEED)
    codes = [_codes(feature, columns[feature.name]) for feature in features]
    scaled = [np.where(columns[x.name].empty, 0, x.scale.apply(columns[x.name].values)) for x in features if x.scale]
    labels = draw_labels(row, SEED, odds).astype(np.float64)
    no_weights = np.empty((len(row), 0), np.float32)
    return Rows(np.stack(codes, axis=1), np.stack(scaled, axis=1, dtype=np.float32), labels, row, no_weights)


def write_click_dataset(folder: Path, training_rows: int, held_out_rows: int, shard_rows: int = SHARD_ROWS) -> Dataset:
    """held_out_rows: of each of the validation and test splits."""
    folder.mkdir(parents=True)
    features = _features(training_rows)
    starts = np.cumsum([0, *(feature.codes for feature in features)])
    narrow = record_type(Schema(features, Target("label", "binary", classes=("0", "1"))))

    def write(split: str, number: int, numbers: range) -> tuple[Shard, np.ndarray, int]:
        rows = _rows(features, numbers)
        counts = np.bincount((rows.codes + starts[:-1]).ravel(), minlength=starts[-1]).astype(np.int32)
        return write_shard(folder, split, number, as_table(packed(rows).astype(narrow))), counts, int(rows.target.sum())

    shards: dict[str, list[Shard]] = {split: [] for split in SPLITS}
    code_counts = np.zeros(starts[-1], np.int64)
    clicks = 0
    ends = np.cumsum([0, held_out_rows, held_out_rows, training_rows]).tolist()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for split, first, end in zip(("test", "valid", "train"), ends, ends[1:], strict=False):
            ranges = [range(start, min(end, start + shard_rows)) for start in range(first, end, shard_rows)]
            for shard, counts, positives in pool.map(write, [split] * len(ranges), range(len(ranges)), ranges):
                shards[split].append(shard)
                if split == "train":
                    code_counts += counts
                    clicks += positives

    target = Target("label", "binary", classes=("0", "1"), counts=(training_rows - clicks, clicks))
    Schema(features, target).save(folder)
    _write_vocabulary(folder, features, np.split(code_counts, starts[1:-1]))
    write_manifest(folder, shards, {})
    return Dataset(folder)


def _write_vocabulary(folder: Path, features: tuple[Feature, ...], code_counts: list[np.ndarray]) -> None:
    """A category's values are its ranks."""
    ranks = np.concatenate([np.arange(1, feature.values + 1) for feature in features])
    counts = [own[FIRST_VALUE:][: feature.values] for feature, own in zip(features, code_counts, strict=True)]
    table = pa.table({"value": pa.array(ranks).cast(pa.string()), "count": np.concatenate(counts)})
    with (folder / ENCODER_FILE).open("wb") as file, pa.ipc.new_file(file, table.schema) as writer:
        writer.write_table(table)
