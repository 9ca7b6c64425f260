"""How one column acts: the model's partial dependence on it, over the user's own values."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from data_pipeline.dataset.folder import Rows
from t2g.interactions.effects import axis_of
from t2g.interactions.probe import Probe
from t2g.interactions.terms import first_rows

CURVE_BINS = 16
MIN_ANCHORS = 4
MAX_ANCHORS = 512
MAX_CURVE_ROWS = 20_000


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
    """For each column, a curve for each of its features. rows: in random order."""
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
