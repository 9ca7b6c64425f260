"""The effects of single columns and of pairs, as a report draws them."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from data_pipeline.dataset.records import Rows
from data_pipeline.dataset.schema import FIRST_VALUE, MISSING, Feature
from t2g.explain.probe import Pair, Probe, first_rows, in_place_of_others

ANCHORS = 12
LIST_ANCHORS = 2
MIN_ROWS = 300
MAX_ROWS = 4000
BINS = 8
CATEGORIES = 10
MAX_DATE_PARTS = 31
MISSING_LABEL = "(missing)"
OTHER_LABEL = "(other)"
CURVE_BINS = 16
MIN_ANCHORS = 4
MAX_ANCHORS = 512
MAX_CURVE_ROWS = 20_000


@dataclass(frozen=True)
class Axis:
    """One side of the grid: a feature's commonest values, or ranges of its numbers."""

    name: str
    labels: list[str]
    cell: np.ndarray
    """Each row's place among the labels."""


@dataclass(frozen=True)
class Effect:
    """What a pair adds to the model's output in each cell of the grid."""

    left: Axis
    right: Axis
    values: np.ndarray
    """(left labels, right labels), NaN where no row has both."""
    unit: str


def _number_axis(feature: Feature, numbers: np.ndarray, present: np.ndarray, most: int) -> tuple[list[str], np.ndarray]:
    values = np.sort(numbers[present])
    starts = np.unique(values)
    if len(starts) > max(most, CATEGORIES):
        starts = np.unique(values[np.arange(most) * len(values) // most])
    bins = [values[(values >= low) & (values < high)] for low, high in pairwise([*starts, np.inf])]
    labels = [" to ".join(dict.fromkeys(map(feature.shown_number, (own[0], own[-1])))) for own in bins]
    return labels, np.searchsorted(starts, numbers, side="right") - 1


def _category_axis(feature: Feature, codes: np.ndarray, vocabulary: pa.ChunkedArray) -> tuple[list[str], np.ndarray]:
    in_vocabulary = (codes >= FIRST_VALUE) & (codes < FIRST_VALUE + feature.values)
    own, counts = np.unique(codes[in_vocabulary], return_counts=True)
    most = CATEGORIES if feature.is_text else MAX_DATE_PARTS
    own = own[np.argsort(-counts, kind="stable")[:most]]
    labels = vocabulary.take(own - FIRST_VALUE).to_pylist()
    if not feature.is_text:
        order = np.argsort(list(map(int, labels)))
        own = own[order]
        labels = [labels[i] for i in order]
    matches = np.column_stack([codes[:, None] == own, np.ones(len(codes), dtype=bool)])
    return [*map(feature.shown_value, labels), OTHER_LABEL], matches.argmax(axis=1)


def _list_axis(probe: Probe, rows: Rows, index: int, vocabulary: pa.ChunkedArray) -> tuple[list[str], np.ndarray]:
    """The values that move the output most. A row belongs to the first of them that it holds."""
    schema = probe.schema
    codes = rows.codes[:, schema.lists[index]]
    outputs = in_place_of_others(probe, rows, first_rows(rows, LIST_ANCHORS), [int(schema.column_of[index])])
    holders, places = np.nonzero((codes >= FIRST_VALUE) & (codes < FIRST_VALUE + schema.features[index].values))
    own, which, counts = np.unique(codes[holders, places], return_inverse=True, return_counts=True)
    shifts = np.zeros((len(own), outputs.shape[1]))
    np.add.at(shifts, which, (outputs - outputs.mean(axis=0))[holders])
    own = own[np.argsort(-np.square(shifts).sum(axis=1) / counts, kind="stable")[:CATEGORIES]]
    labels = [f"has {value}" for value in vocabulary.take(own - FIRST_VALUE).to_pylist()]
    matches = np.column_stack([(codes[:, :, None] == own).any(axis=1), np.ones(len(codes), dtype=bool)])
    return [*labels, OTHER_LABEL], matches.argmax(axis=1)


def axis_of(probe: Probe, rows: Rows, index: int, vocabulary: pa.ChunkedArray, bins: int = BINS) -> Axis:
    """A feature's axis. vocabulary: the encoder's values, feature after feature. bins: for a many-valued number."""
    schema = probe.schema
    feature = schema.features[index]
    codes = rows.codes[:, index]
    own_values = vocabulary[sum(earlier.values for earlier in schema.features[:index]) :]
    if feature.has_number:
        labels, cell = _number_axis(feature, rows.numbers[:, schema.numeric.index(index)], codes != MISSING, bins)
    elif feature.is_list:
        labels, cell = _list_axis(probe, rows, index, own_values)
    else:
        labels, cell = _category_axis(feature, codes, own_values)
    cell = np.where(codes == MISSING, len(labels), cell)
    labels = [*labels, MISSING_LABEL]
    used, cell = np.unique(cell, return_inverse=True)
    return Axis(feature.name, [labels[i] for i in used], cell)


class _Grid(NamedTuple):
    """The cell means of some values, less their best additive fit."""

    left: Axis
    right: Axis
    means: np.ndarray
    """(left labels, right labels, outputs)."""
    sizes: np.ndarray
    """Each output's mean square over the rows."""


def _beyond_each_alone(left: Axis, right: Axis, values: np.ndarray) -> _Grid:
    height = len(left.labels)
    width = len(right.labels)
    additive = np.hstack([np.eye(height)[left.cell], np.eye(width)[right.cell]])
    residuals = values - additive @ np.linalg.lstsq(additive, values)[0]
    cell = left.cell * width + right.cell
    sums = np.zeros((height * width, values.shape[1]))
    np.add.at(sums, cell, residuals)
    counts = np.bincount(cell, minlength=height * width)
    means = sums / np.where(counts, counts, np.nan)[:, None]
    return _Grid(left, right, means.reshape(height, width, -1), np.square(means[cell]).mean(axis=0))


def _drawn_axes(probe: Probe, rows: Rows, column: int, pair: Pair, vocabulary: pa.ChunkedArray) -> list[Axis]:
    """The parts of a date that the model crosses with the other column, or else all of a column's features."""
    schema = probe.schema
    crosses = [each for each in probe.network.crossed if set(each.columns(schema)) >= {probe.columns[i] for i in pair}]
    crossed = {view.feature for cross in crosses for view in cross.views if not view.name.endswith(":time_of_day")}
    features = [i for i in probe.features_of(column) if i in crossed] or probe.features_of(column)
    bins = {i: MAX_DATE_PARTS if i in crossed and schema.features[i].form == "time" else BINS for i in features}
    return [axis_of(probe, rows, i, vocabulary, bins[i]) for i in features]


def pair_effect(probe: Probe, rows: Rows, pair: Pair, vocabulary: pa.ChunkedArray) -> Effect:
    """What the two columns add together, beyond what each adds alone."""
    count = int(np.clip(probe.affordable_rows // (20 * ANCHORS), MIN_ROWS, MAX_ROWS))
    anchors = first_rows(rows, ANCHORS)
    rows = first_rows(rows, count)
    first, second = pair
    values = (
        in_place_of_others(probe, rows, anchors, [first, second])
        - in_place_of_others(probe, rows, anchors, [first])
        - in_place_of_others(probe, rows, anchors, [second])
    )
    values = probe.task.centred(values)
    lefts, rights = (_drawn_axes(probe, rows, column, pair, vocabulary) for column in pair)
    grids = [_beyond_each_alone(left, right, values) for left, right in product(lefts, rights)]
    best = max(grids, key=lambda grid: grid.sizes.max())
    return Effect(best.left, best.right, *probe.task.reported(best.means, int(best.sizes.argmax())))


@dataclass(frozen=True)
class Curve:
    """What each value of one feature adds to the model's output. Over the rows, that averages 0."""

    feature: str
    is_ordered: bool
    labels: list[str]
    effects: list[float]
    unit: str


def effect_curves(
    probe: Probe, rows: Rows, columns: Iterable[str], vocabulary: pa.ChunkedArray
) -> dict[str, list[Curve]]:
    """Each column's effect curves, one for each of its features. rows: in random order."""
    positions = {name: position for position, name in enumerate(probe.columns)}
    features = {name: probe.features_of(positions[name]) for name in columns}
    points = CURVE_BINS * max(1, sum(map(len, features.values())))
    anchors = first_rows(rows, int(np.clip(probe.affordable_rows // points, MIN_ANCHORS, MAX_ANCHORS)))
    rows = first_rows(rows, MAX_CURVE_ROWS)
    return {name: [_curve(probe, rows, anchors, i, vocabulary) for i in own] for name, own in features.items()}


def _curve(probe: Probe, rows: Rows, anchors: Rows, feature: int, vocabulary: pa.ChunkedArray) -> Curve:
    """Each point is the mean output of the same anchors, when they take the column from rows that have that value."""
    axis = axis_of(probe, rows, feature, vocabulary, CURVE_BINS)
    points = len(axis.labels)
    count = len(anchors.row)
    donors = np.concatenate([np.resize(np.flatnonzero(axis.cell == point), count) for point in range(points)])
    repeated = anchors.take(np.tile(np.arange(count), points))
    outputs = probe.outputs(repeated, rows.take(donors), [int(probe.column_of[feature])])

    means = probe.task.centred(outputs.reshape(points, count, -1).mean(axis=1))
    means -= means[axis.cell].mean(axis=0)
    effects, unit = probe.task.reported(means, int(np.square(means[axis.cell]).mean(axis=0).argmax()))
    return Curve(axis.name, not probe.schema.features[feature].is_text, axis.labels, effects.tolist(), unit)
