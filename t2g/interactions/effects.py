"""How a pair of columns acts: its joint effect on a grid of the user's own values."""

from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import pairwise, product

import numpy as np
import pyarrow as pa

from data_pipeline.dataset.folder import Rows
from data_pipeline.dataset.schema import FIRST_VALUE, MISSING, Feature
from t2g.interactions.probe import Pair, Probe
from t2g.interactions.terms import in_place_of_others

ANCHORS = 12
FEWEST_ROWS, MOST_ROWS = 300, 4000
BINS, CATEGORIES = 8, 10
WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")


@dataclass(frozen=True)
class Axis:
    name: str
    labels: list[str]
    cell: np.ndarray
    """Each row's place among the labels."""


@dataclass(frozen=True)
class Effect:
    left: Axis
    right: Axis
    values: np.ndarray
    """(left labels, right labels), NaN where no row has both."""
    unit: str


def _number_axis(feature: Feature, numbers: np.ndarray, present: np.ndarray) -> tuple[list[str], np.ndarray]:
    assert feature.scale is not None
    scale, values = feature.scale, np.sort(numbers[present])

    def shown(number: float) -> str:
        value = scale.restore(float(number))
        if feature.form == "time":
            return datetime.fromtimestamp(value, UTC).strftime("%Y-%m-%d %H:%M")
        # Standardised numbers are float32, so digits far below the column's own spread are noise.
        value = round(value, 3 - int(np.floor(np.log10(scale.width))))
        return f"{value + 0.0:,.10g}"

    if len(starts := np.unique(values)) > CATEGORIES:
        starts = np.unique(values[np.arange(BINS) * len(values) // BINS])
    spans = [values[(values >= low) & (values < high)] for low, high in pairwise([*starts, np.inf])]
    labels = [" to ".join(dict.fromkeys([shown(span[0]), shown(span[-1])])) for span in spans]
    return labels, np.searchsorted(starts, numbers, side="right") - 1


def _category_axis(feature: Feature, codes: np.ndarray, vocabulary: pa.ChunkedArray) -> tuple[list[str], np.ndarray]:
    own, counts = np.unique(codes[(codes >= FIRST_VALUE) & (codes < FIRST_VALUE + feature.values)], return_counts=True)
    own = own[np.argsort(-counts, kind="stable")[: CATEGORIES if feature.form == "text" else 31]]
    labels = vocabulary.take(own - FIRST_VALUE).to_pylist()
    if feature.form != "text":
        order = np.argsort(list(map(int, labels)))
        own, labels = own[order], [labels[i] for i in order]
    if feature.form == "weekday":
        labels = [WEEKDAYS[int(label) - 1] for label in labels]
    matches = np.column_stack([codes[:, None] == own, np.ones(len(codes), dtype=bool)])
    return [*labels, "(other)"], matches.argmax(axis=1)


def axis_of(probe: Probe, rows: Rows, index: int, vocabulary: pa.ChunkedArray) -> Axis:
    """vocabulary: the encoder's values, feature after feature."""
    features, codes = probe.schema.features, rows.codes[:, index]
    if (feature := features[index]).kind == "numeric":
        labels, cell = _number_axis(feature, rows.numbers[:, probe.schema.numeric.index(index)], codes != MISSING)
    else:
        labels, cell = _category_axis(feature, codes, vocabulary[sum(each.values for each in features[:index]) :])
    used, cell = np.unique(np.where(codes == MISSING, len(labels), cell), return_inverse=True)
    return Axis(feature.name, [[*labels, "(missing)"][i] for i in used], cell)


def _beyond_each_alone(left: Axis, right: Axis, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cell means (left, right, outputs) less their best additive fit, and each output's mean square over the rows."""
    shape, cell = (len(left.labels), len(right.labels)), left.cell * len(right.labels) + right.cell
    alone = np.hstack([np.eye(shape[0])[left.cell], np.eye(shape[1])[right.cell]])
    rest = values - alone @ np.linalg.lstsq(alone, values)[0]
    sums, counts = np.zeros((shape[0] * shape[1], values.shape[1])), np.bincount(cell, minlength=shape[0] * shape[1])
    np.add.at(sums, cell, rest)
    means = sums / np.where(counts, counts, np.nan)[:, None]
    return means.reshape(*shape, -1), np.square(means[cell]).mean(axis=0)


def pair_effect(probe: Probe, rows: Rows, pair: Pair, vocabulary: pa.ChunkedArray) -> Effect:
    """What the two columns add together, beyond what each adds alone. Of a date's parts, the one that shows it best."""
    count = int(np.clip(probe.affordable_rows // (20 * ANCHORS), FEWEST_ROWS, MOST_ROWS))
    anchors, rows = (rows.take(np.arange(min(size, len(rows.row)))) for size in (ANCHORS, count))
    both, first, second = (in_place_of_others(probe, rows, anchors, list(x)) for x in (pair, pair[:1], pair[1:]))
    values, target = both - first - second, probe.schema.target
    if target.task == "multiclass":
        values -= values.mean(axis=1, keepdims=True)
    lefts, rights = ([axis_of(probe, rows, i, vocabulary) for i in probe.features_of(column)] for column in pair)
    grids = [(left, right, _beyond_each_alone(left, right, values)) for left, right in product(lefts, rights)]
    left, right, (means, sizes) = max(grids, key=lambda grid: grid[2][1].max())
    output = int(sizes.argmax())
    if target.task == "regression":
        return Effect(left, right, means[..., 0] * target.deviation, target.name)
    return Effect(left, right, means[..., output], f"log-odds of {target.classes[output + (target.task == 'binary')]}")
