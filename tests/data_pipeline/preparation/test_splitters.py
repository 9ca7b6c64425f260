import numpy as np
import pytest

from data_pipeline import InputError
from data_pipeline.dataset.folder import SPLITS
from tests.tables import all_rows, mixed_table, prepared, read_csv, split_rows, write_csv


@pytest.fixture
def source(tmp_path):
    rows = np.arange(1000)
    days = np.datetime64("2024-01-01") + np.random.default_rng(0).permutation(rows) // 4
    return write_csv(tmp_path / "t.csv", {"x": rows / 7, "day": days, "y": (rows < 30).astype(int)})


def test_a_random_split_is_eight_one_one_and_follows_the_seed(source):
    first, again, other = (prepared(source, target="y", split="random", seed=seed) for seed in (1, 1, 2))
    assert first.rows == {"train": 800, "valid": 100, "test": 100}
    assert all_rows(first).row.tolist() == list(range(1000))
    assert first.fingerprint == again.fingerprint
    assert len(set(split_rows(first, "test").row) & set(split_rows(other, "test").row)) < 30


def test_a_stratified_split_gives_each_split_its_exact_share_of_a_class(source):
    dataset = prepared(source, target="y", split="stratified", fractions=(0.6, 0.1, 0.3))
    assert [split_rows(dataset, split).target.sum() for split in SPLITS] == [18, 3, 9]


def test_a_time_split_trains_on_the_past_and_never_parts_a_moment(source):
    dataset = prepared(source, target="y", time_column="day")
    days = np.array(read_csv(source)["day"], dtype="datetime64[D]")
    train, valid, test = (days[split_rows(dataset, split).row] for split in SPLITS)
    assert train.max() < valid.min() and valid.max() < test.min()
    assert dataset.rows == {"train": 800, "valid": 100, "test": 100}


def test_separate_files_are_the_validation_and_test_rows(tmp_path):
    main, valid, test = (write_csv(tmp_path / f"{rows}.csv", mixed_table(rows, rows)) for rows in (900, 70, 50))
    both = prepared(main, target="bought", valid=(str(valid),), test=(str(test),))
    assert both.rows == {"train": 900, "valid": 70, "test": 50}
    assert prepared(main, target="bought", test=(str(test),)).rows == {"train": 800, "valid": 100, "test": 50}
    with pytest.raises(InputError, match="given twice"):
        prepared(main, target="bought", test=(str(main),))


def test_too_few_rows_to_split_are_refused(tmp_path):
    with pytest.raises(InputError, match="too few rows"):
        prepared(write_csv(tmp_path / "t.csv", {"x": [1, 2], "y": [0, 1]}), target="y")
