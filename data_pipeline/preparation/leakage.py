"""Columns that are not what they seem: row numbers, ids that were rounded, and leaks of the target."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa

from data_pipeline.dataset.records import Rows
from data_pipeline.dataset.schema import MISSING, Schema
from data_pipeline.progress import warn

MIN_ROWS = 50
LARGEST_ROW_NUMBER = 1e9
"""Larger numbers that rise with the rows are times, in seconds since 1970."""
MIN_EXPECTED_REPEATS = 10
SAMPLE_ROWS = 20_000
SAMPLE_CELLS = 4_000_000
BINS = 64
MIN_OF_A_CLASS = 20
GIVES_CLASS_AWAY = 0.92
"""The recall averaged over the classes, with chance as 0."""
GIVES_VALUE_AWAY = 0.995
"""The share of the variance that is explained."""


def is_row_number(values: np.ndarray, rows: np.ndarray, total: int) -> bool:
    """Whether a column only numbers the table's `total` rows, judged by its values in the sampled `rows`."""
    if len(values) < MIN_ROWS or not (np.abs(values) < LARGEST_ROW_NUMBER).all() or (values % 1).any():
        return False
    steps = np.diff(values)
    span = np.ptp(values)
    in_step = np.mean(np.abs(steps) == np.diff(rows)) > 0.9  # also where each file starts afresh
    filtered = (steps > 0).all() and span < 20 * total
    would_repeat = len(values) ** 2 > 2 * MIN_EXPECTED_REPEATS * span  # if they were measured
    shuffled = span < 2 * total and would_repeat and len(np.unique(values)) == len(values)
    return bool(in_step or filtered or shuffled)


def row_number_columns(schema: Schema, sample: pa.Table, total: int, besides: Collection[str | None]) -> list[str]:
    """The columns that only number the rows. The sample has `row`, and the numeric features under their positions."""
    rows = sample["row"].to_numpy()
    numbers = {each.column: sample[str(i)] for i, each in enumerate(schema.features) if each.form == "number"}
    found = [name for name in numbers if name not in besides and is_row_number(numbers[name].to_numpy(), rows, total)]
    if len(found) == len(schema.columns):
        return []
    for column in found:
        warn(f"left out column {column!r}, which looks like a row number. To use it, name it with --numeric.", column)
    return found


def warn_of_rounded_ids(schema: Schema, sample: pa.Table) -> None:
    """Measurements too large for a float's whole numbers hardly ever repeat, and ids do."""
    for i in schema.numeric:
        column = schema.features[i].column
        values = sample[str(i)].to_numpy()
        long = values[(np.abs(values) >= 2.0**53) & (np.abs(values) <= 2.0**64)]
        if len(long) > max(MIN_ROWS, len(values) / 2, 2 * len(np.unique(long))):
            warn(
                f"column {column!r} is read as numbers, but seems to hold long ids that have lost digits as floats. "
                "Save ids as text or as integers.",
                column,
            )


def class_skill(groups: np.ndarray, labels: np.ndarray) -> float:
    """How well a row's group tells its class: 0 by chance, 1 without fail. Each half of the rows predicts the other."""
    classes, sizes = np.unique(labels, return_counts=True)
    classes = classes[sizes >= MIN_OF_A_CLASS]
    if len(classes) < 2:
        return 0.0
    kept = np.isin(labels, classes)
    groups = groups[kept]
    labels = np.searchsorted(classes, labels[kept])
    sizes = np.bincount(labels)
    is_right = np.zeros(len(labels), bool)
    even = slice(0, None, 2)
    odd = slice(1, None, 2)
    for learned, asked in ((even, odd), (odd, even)):
        pairs, counts = np.unique(groups[learned] * len(classes) + labels[learned], return_counts=True)
        pair_groups, pair_labels = np.divmod(pairs, len(classes))
        order = np.argsort(counts / sizes[pair_labels])
        likeliest = np.full(groups.max() + 1, sizes.argmax())
        likeliest[pair_groups[order]] = pair_labels[order]  # the last one written stays
        is_right[asked] = likeliest[groups[asked]] == labels[asked]
    recall = np.mean(np.bincount(labels, is_right) / sizes)
    chance = 1 / len(classes)
    return float((recall - chance) / (1 - chance))


def value_skill(groups: np.ndarray, values: np.ndarray) -> float:
    """The share of the variance that the mean of the other rows in a row's group explains."""
    values = values - values.mean()
    others = np.bincount(groups)[groups] - 1
    expected = (np.bincount(groups, values)[groups] - values) / np.maximum(others, 1)
    return float(1 - np.square(values - expected).sum() / np.square(values).sum()) if values.any() else 0.0


def mean_ranks(values: np.ndarray) -> np.ndarray:
    """Each value's rank, from 0 to below 1. Equal values share their mean rank."""
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[which] / len(values)


def warn_of_leaks(schema: Schema, training: Rows) -> None:
    """Warn of columns that give the target away, judged by training rows in random order."""
    count = min(len(training.row), SAMPLE_ROWS, SAMPLE_CELLS // len(schema.features))
    if count < MIN_ROWS:
        return
    rows = training.take(np.arange(count))
    target = schema.target
    warned = set()
    numbers = dict(zip(schema.numeric, rows.numbers.T, strict=True))
    target_ranks = mean_ranks(rows.target)  # so that a few large values do not decide
    for i, feature in enumerate(schema.features):
        groups = rows.codes[:, i].astype(np.int64)
        if i in numbers:
            bins = (mean_ranks(numbers[i]) * min(BINS, count // 10)).astype(np.int64)
            groups = np.where(groups == MISSING, 0, 1 + bins)
        if target.classes:
            leaks = class_skill(groups, rows.target) >= GIVES_CLASS_AWAY
        else:
            leaks = value_skill(groups, target_ranks) >= GIVES_VALUE_AWAY
        if leaks and feature.column not in warned:
            warned.add(feature.column)
            warn(
                f"column {feature.column!r} alone nearly gives the target {target.name!r} away. "
                "If it is not known at the time of prediction, leave it out with --ignore.",
                feature.column,
            )
