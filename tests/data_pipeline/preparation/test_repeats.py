"""Copies of rows, and values that do not come again."""

import numpy as np
import pandas as pd
import pytest

from data_pipeline.dataset.folder import SPLITS
from tests.events import events, rows_of, saved
from tests.tables import prepared


def noise(rows, seed):
    random = np.random.default_rng(seed)
    columns = {"amount": random.gamma(2, 40, rows).round(2), "age": random.integers(18, 80, rows)}
    return pd.DataFrame(columns | {"shop": random.integers(400, size=rows), "y": random.random(rows) < 0.1})


def oversampled(frame):
    return pd.concat([frame, frame[frame["y"]].sample(len(frame), replace=True, random_state=0)])


COPIED = {
    "oversampled": oversampled,
    "overlapping": lambda frame: pd.concat([frame[:1200], frame[600:]]),
    "with new ids": lambda frame: oversampled(frame).assign(id=[f"r{i}" for i in range(2 * len(frame))]),
    "a number": lambda frame: pd.concat([frame, frame[::20]]).assign(y=lambda rows: rows["amount"] % 7),
}


@pytest.mark.parametrize("options", [{}, {"split": "random"}, {"fold": (1, 4, 0)}], ids=str)
@pytest.mark.parametrize("kind", COPIED)
def test_copies_stay_in_one_split(tmp_path, kind, options):
    frame = COPIED[kind](noise(2000, 0)).sample(frac=1, random_state=0)
    dataset = prepared(saved(frame, tmp_path / "table.csv"), target="y", **options)
    originals = [set(rows_of(dataset, frame, split).index) for split in SPLITS]
    assert dataset.split["keeps_copies"] and sum(map(len, originals)) == 2000
    assert dataset.rows["test"] / len(frame) == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize("seed", range(12))
def test_copies_that_chance_explains_are_split_row_by_row_within_each_class(tmp_path, seed):
    random = np.random.default_rng(seed)
    levels = random.integers(2, 40, random.integers(1, 7))
    frame = pd.DataFrame({f"c{i}": random.zipf(1.5, 3000) % count for i, count in enumerate(levels)})
    frame["y"] = frame["c0"] == 1 if seed % 2 else random.random(3000) < 0.1
    dataset = prepared(saved(frame, tmp_path / "table.csv"), target="y")
    assert not dataset.split["keeps_copies"]
    assert rows_of(dataset, frame, "test")["y"].sum() == pytest.approx(frame["y"].sum() / 10, abs=0.5)


def test_under_a_time_split_nothing_that_cannot_recur_gets_a_code(tmp_path):
    frame = events(6000, days=100, invoice=[f"i{row // 8}" for row in range(6000)], batch=np.arange(6000) // 150)
    frame["time"] = frame["time"].dt.floor("6h")
    features = {each.name: each for each in prepared(saved(frame, tmp_path / "log.csv"), target="y").schema.features}
    assert list(features) == ["time", "time:weekday", "time:hour", "score", "shop", "invoice", "batch"]
    assert [features[name].values for name in ("time", "invoice", "batch", "shop")] == [0, 0, 0, 20]
    assert not features["time"].buckets


@pytest.mark.parametrize(
    ("days", "fields"), [(3, ["hour"]), (600, ["day", "weekday", "hour"]), (1200, ["month", "day", "weekday", "hour"])]
)
def test_a_calendar_field_needs_a_training_period_that_holds_it_often(tmp_path, days, fields):
    schema = prepared(saved(events(days=days), tmp_path / "log.csv"), target="y").schema
    assert [each.form for each in schema.features if each.column == "time"] == ["time", *fields]
