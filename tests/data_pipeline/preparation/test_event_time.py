"""Which column, if any, splits a table by time when no flag says so."""

import numpy as np
import pandas as pd
import pytest

from data_pipeline import InputError
from data_pipeline.dataset.folder import SPLITS
from tests.events import START, events, rows_of, saved
from tests.tables import prepared, split_rows

ROWS = 1500
RANDOM = np.random.default_rng(1)


def dates(first, days):
    return pd.Timestamp(first) + pd.to_timedelta(RANDOM.integers(days, size=ROWS), unit="D")


def assert_in_time_order(dataset, frame, times):
    train, valid, test = (times.iloc[split_rows(dataset, split).row] for split in SPLITS)
    assert train.max() < valid.min() and valid.max() < test.min() and 0.6 < len(train) / len(frame) < 0.9


@pytest.mark.parametrize(
    ("name", "spell"),
    [
        ("time", lambda time: time),
        ("zeitpunkt", lambda time: time.dt.strftime("%d.%m.%Y %H:%M")),
        ("ts", lambda time: (time - pd.Timestamp(0)).dt.total_seconds().astype(int)),
        ("day", lambda time: time.dt.strftime("%Y%m%d")),
        ("TransactionDT", lambda time: (time - START).dt.total_seconds().astype(int)),
        ("step", lambda time: (time - START).dt.days),
        ("week", lambda time: time.dt.strftime("%G-W%V")),
    ],
)
def test_a_shuffled_log_is_split_by_its_time(tmp_path, name, spell):
    frame = events(ROWS, days=140).sample(frac=1, random_state=0)
    source = saved(frame.drop(columns="time").assign(**{name: spell(frame["time"])}), tmp_path / "log.csv")
    dataset = prepared(source, target="y")
    assert (dataset.split["kind"], dataset.split["column"]) == ("time", name)
    assert_in_time_order(dataset, frame, frame["time"])


@pytest.mark.parametrize("folders", ["dt=%Y-%m-%d", "year=%Y/month=%m/day=%d", "day=%j", "month=%Y-%m"])
def test_a_time_that_is_a_partition_splits_the_log(tmp_path, folders):
    frame = events(ROWS, first_day=300 * ("%Y" in folders), days=300 if folders.startswith("month") else 20)
    for folder, rows in frame.groupby(frame["time"].dt.strftime(folders)):
        saved(rows.drop(columns="time"), tmp_path / "log" / folder / "part.csv")
    dataset = prepared(tmp_path / "log", tmp_path / "dataset", target="y")
    assert dataset.split["kind"] == "time"
    assert_in_time_order(dataset, frame, frame["time"])


@pytest.mark.parametrize(
    "others",
    [
        {"birth_date": dates("1990-01-01", 4000)},
        {"d1": dates("1940-01-01", 22_000)},
        {"card_expiry": dates("2025-01-01", 1000)},
        {"last_login": dates("2023-01-01", 300)},
        {"refunded_at": dates("2024-01-01", 60).where(RANDOM.random(ROWS) < 0.1)},
        {"response_time": RANDOM.gamma(2, 100, ROWS).round(), "day": RANDOM.integers(1, 32, ROWS)},
        {"year": RANDOM.integers(1950, 2020, ROWS), "opens": [f"{x:02}:30" for x in RANDOM.integers(24, size=ROWS)]},
    ],
    ids=lambda others: "-".join(others),
)
def test_a_date_or_number_that_is_no_events_time_does_not_decide_the_split(tmp_path, others):
    frame = events(ROWS, **others).sample(frac=1, random_state=0)
    assert prepared(saved(frame, tmp_path / "log.csv"), target="y").split["column"] == "time"
    people = saved(frame.drop(columns="time"), tmp_path / "people.csv")
    assert prepared(people, target="y").split["kind"] == "stratified"


def test_of_two_unnamed_dates_the_one_with_the_shorter_reach_is_the_events(tmp_path):
    frame = events(ROWS, a=dates("2015-01-01", 3000)).rename(columns={"time": "b"}).sample(frac=1, random_state=0)
    assert prepared(saved(frame[["a", "b", "score", "y"]], tmp_path / "log.csv"), target="y").split["column"] == "b"


@pytest.mark.parametrize("options", [{"ignore": ("time",)}, {"categorical": ("*",)}, {"split": "time"}])
def test_the_time_is_found_whatever_the_model_makes_of_it(tmp_path, options):
    frame = events(ROWS).sample(frac=1, random_state=0)
    assert_in_time_order(prepared(saved(frame, tmp_path / "log.csv"), target="y", **options), frame, frame["time"])


def test_rows_without_a_time_train_and_two_days_still_give_three_splits(tmp_path):
    frame = events(ROWS, days=2)
    frame["time"] = frame["time"].dt.normalize().where(np.arange(ROWS) % 50 > 0)
    dataset = prepared(saved(frame, tmp_path / "log.csv"), target="y")
    held_out = pd.concat([rows_of(dataset, frame, "valid"), rows_of(dataset, frame, "test")])
    assert sorted(held_out.index) == list(frame.index[frame["time"] > START]) and min(dataset.rows.values()) > 300


def test_flags_win_over_a_time_that_is_found(tmp_path):
    source = saved(events(ROWS), tmp_path / "log.csv")
    assert prepared(source, target="y", split="random").split["kind"] == "random"
    assert prepared(source, target="y", group_by="shop").split["kind"] == "group"
    assert prepared(source, target="y", group_by="shop", split="time").split["kind"] == "time"
    with pytest.raises(InputError, match="Pass --time-column"):
        prepared(saved(events(ROWS).drop(columns="time"), tmp_path / "plain.csv"), target="y", split="time")


def test_each_fold_of_a_log_trains_on_the_past_and_validates_on_the_period_after_it(tmp_path):
    frame = events(ROWS).sample(frac=1, random_state=0)
    source = saved(frame, tmp_path / "log.csv")
    test = set(split_rows(prepared(source, target="y"), "test").row)
    trained = set()
    for fold in range(3):
        dataset = prepared(source, target="y", fold=(fold, 3, 0))
        train, valid = (set(split_rows(dataset, split).row) for split in ("train", "valid"))
        assert frame["time"].iloc[list(train)].max() < frame["time"].iloc[list(valid)].min()
        assert set(split_rows(dataset, "test").row) == test and len(valid) == pytest.approx(0.9 * ROWS / 4, abs=3)
        assert not fold or train == trained
        trained = train | valid
    assert trained | test == set(range(ROWS))
    with pytest.raises(InputError, match="--repeats"):
        prepared(source, target="y", fold=(0, 3, 1))
