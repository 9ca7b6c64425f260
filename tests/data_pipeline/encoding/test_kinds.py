"""What a column is taken for, and the codes and numbers that its values get."""

import math
from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data_pipeline import InputError
from data_pipeline.dataset.schema import FIRST_VALUE, LIMIT, MISSING, RARE
from data_pipeline.encoding.encoder import Encoder
from data_pipeline.encoding.kinds.number import bars_bucket, behaves_like_ids
from data_pipeline.encoding.stream import encode_source
from data_pipeline.options import ReadOptions
from data_pipeline.readers import text
from tests.tables import all_rows, kinds, prepared, split_rows, write_csv


def one_column(tmp_path, values, labels=None, **options):
    labels = [i % 2 for i in range(len(values))] if labels is None else labels
    return prepared(write_csv(tmp_path / "t.csv", {"x": values, "y": labels}), target="y", **options)


def encode(dataset, values):
    path = write_csv(dataset.folder.parent / "new.csv", {"x": values, "other": [0] * len(values)})
    (batch,) = encode_source(Encoder.load(dataset.folder), [path], ReadOptions(), "")
    return batch.codes, batch.numbers


@pytest.mark.parametrize(("last", "kind"), [("3.5", "numeric"), ("unknown", "categorical")])
def test_the_kind_of_a_column_is_decided_from_all_of_it(tmp_path, monkeypatch, last, kind):
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 4000)
    assert kinds(one_column(tmp_path, [*range(5000), last])) == {"x": kind}


@pytest.mark.parametrize(
    "ids", [("0870", "870"), ("1e5", "100000", "a"), ("1" * 24 + "2", "1" * 25), (2**24, 2**24 + 1), (2**53, 2**53 + 1)]
)
def test_ids_that_a_number_would_merge_stay_apart(tmp_path, ids):
    codes = all_rows(one_column(tmp_path, list(ids) * 300)).codes[: len(ids), 0]
    assert len(set(codes)) == len(ids) and codes.min() >= FIRST_VALUE


def test_large_integer_ids_in_parquet_stay_apart(tmp_path):
    pq.write_table(pa.table({"x": [2**62, 2**62 + 1] * 50, "y": [0, 1] * 50}), tmp_path / "t.parquet")
    assert len(set(all_rows(prepared(tmp_path / "t.parquet", target="y")).codes[:, 0])) == 2


def test_missing_has_one_code_and_rare_and_unseen_share_another(tmp_path):
    dataset = one_column(tmp_path, ["common"] * 90 + ["twice"] * 2 + [""] * 8, min_count=3)
    assert encode(dataset, ["common", "twice", "never", ""])[0][:, 0].tolist() == [FIRST_VALUE, RARE, RARE, MISSING]


def test_prediction_uses_the_training_kinds(tmp_path):
    dataset = one_column(tmp_path, ["007", "7", "x"] * 50)
    trained = all_rows(dataset).codes[:2, 0]
    assert encode(dataset, ["007", "7"])[0][:, 0].tolist() == trained.tolist()


def test_text_in_a_numeric_column_at_prediction_is_named(tmp_path):
    with pytest.raises(InputError, match=r"new\.csv, line 3: column 'x' holds 'tall', which is not a number"):
        encode(one_column(tmp_path, np.arange(100) / 7), ["1", "tall"])


def test_values_past_the_cap_are_hashed_and_the_commonest_keep_their_codes(tmp_path):
    values = [f"v{i}" for i in range(50)] * 6 + ["top"] * 100
    dataset = one_column(tmp_path, values, max_vocabulary=1, hash_buckets=8)
    codes = all_rows(dataset).codes[:, 0]
    assert dataset.schema.features[0].codes == FIRST_VALUE + 1 + 8
    assert set(codes[300:]) == {FIRST_VALUE} and set(codes[:300]) == set(range(FIRST_VALUE + 1, FIRST_VALUE + 9))
    assert encode(dataset, values[:50])[0][:, 0].tolist() == codes[:50].tolist()


def test_empty_negative_and_huge_counts_give_finite_numbers_in_order(tmp_path):
    values = [-3, -1, 0, 1, 2, 5, 100, 10**6, 10**9, ""] * 30
    rows = all_rows(one_column(tmp_path, values))
    assert (np.diff(rows.numbers[:9, 0]) > 0).all() and np.abs(rows.numbers).max() <= LIMIT
    assert (rows.codes[9, 0], rows.numbers[9, 0]) == (MISSING, 0)


def test_a_heavy_tail_does_not_flatten_the_ordinary_values(tmp_path):
    numbers = all_rows(one_column(tmp_path, np.exp(np.random.default_rng(0).normal(0, 3, 2000)))).numbers
    assert np.subtract(*np.quantile(numbers, [0.75, 0.25])) > 0.5


def test_statistics_come_from_training_rows_only(tmp_path):
    table = {"x": np.arange(200) / 7, "c": ["a", "b"] * 100, "y": np.arange(200) / 3}
    first = prepared(write_csv(tmp_path / "a.csv", table), target="y")
    held_out = ~np.isin(np.arange(200), split_rows(first, "train").row)
    changed = {name: np.where(held_out, "z" if name == "c" else 1e6, values) for name, values in table.items()}
    second = prepared(write_csv(tmp_path / "b.csv", changed), target="y")
    assert second.schema == first.schema
    assert Encoder.load(second.folder).vocabulary.equals(Encoder.load(first.folder).vocabulary)


def test_bars_buckets_follow_the_published_formula(tmp_path):
    values = [-2, -1, 0, 1, 2, 3, 4, 7, 8, 100, 12345]
    expected = [math.floor(math.log(x) ** 2) if x > 2 else x for x in values]
    assert bars_bucket(np.array(values, dtype=float)).tolist() == expected
    dataset = one_column(tmp_path, values * 30 + [10**9] * 9, protocol="bars")
    codes = all_rows(dataset).codes[:, 0]
    assert kinds(dataset) == {"x": "categorical"} and codes[-1] == RARE
    assert [[a == b for a in codes[:11]] for b in codes[:11]] == [[a == b for a in expected] for b in expected]


MOMENTS = [datetime(2023, 11, 1) + timedelta(hours=7 * i, minutes=i % 60) for i in range(400)]


@pytest.mark.parametrize(
    "spelling", ["%Y-%m-%dT%H:%M:%SZ", "%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M %p", "%d.%m.%Y %H:%M", "%d %b %Y %H:%M"]
)
def test_a_date_gives_the_same_parts_however_it_is_spelled(tmp_path, spelling):
    dataset = one_column(tmp_path, [moment.strftime(spelling) for moment in MOMENTS], split="random")
    assert list(kinds(dataset)) == ["x", "x:month", "x:day", "x:weekday", "x:hour"]
    rows = all_rows(dataset)
    assert (np.diff(rows.numbers[:, 0]) > 0).all()
    for codes, part in zip(rows.codes.T[1:], ["%m", "%d", "%a", "%H"], strict=True):
        truth = [moment.strftime(part) for moment in MOMENTS]
        assert len(set(zip(codes, truth, strict=True))) == len(set(truth)) == len(set(codes))


@pytest.mark.parametrize(
    ("values", "option"), [(["01/02/2024", "03/04/2024"], "date_order"), (["1,234", "5,678"], "decimal")]
)
def test_a_value_with_two_readings_is_asked_about(tmp_path, values, option):
    with pytest.raises(InputError, match=f"line 2: .*two ways.*--{option.replace('_', '-')}"):
        one_column(tmp_path, values * 50)
    choice = "day-first" if option == "date_order" else "comma"
    assert kinds(one_column(tmp_path, values * 50, split="random", **{option: choice}))["x"] == "numeric"


def test_flags_override_kinds_and_a_name_beats_a_pattern(tmp_path):
    path = write_csv(tmp_path / "t.csv", {name: np.arange(100) % 2 for name in ["a1", "a2", "b", "id", "y"]})
    dataset = prepared(path, target="y", categorical=("*",), numeric=("b",), ignore=("i?",))
    assert kinds(dataset) == {"a1": "categorical", "a2": "categorical", "b": "numeric"}
    with pytest.raises(InputError, match="--ignore 'idd' matches no column"):
        prepared(path, target="y", ignore=("idd",))


@pytest.mark.parametrize(
    ("labels", "options", "positive"),
    [
        (["1"] * 3 + ["0"], {}, "1"),
        (["TRUE"] * 3 + ["FALSE"], {}, "TRUE"),
        (["Yes"] * 3 + ["No"], {}, "Yes"),
        (["1"] * 3 + ["-1"], {}, "1"),
        (["1.000e+00"] * 3 + ["0.000e+00"], {}, "1.000e+00"),
        (["ok"] * 3 + ["fraud"], {}, "fraud"),
        (["1"] * 3 + ["0"], {"positive": "0"}, "0"),
    ],
)
def test_the_positive_class_is_one_true_or_yes_or_else_the_rarer(tmp_path, labels, options, positive):
    dataset = one_column(tmp_path, range(100), labels * 25, **options)
    assert dataset.schema.target.classes[1] == positive
    assert all_rows(dataset).target.tolist() == [label == positive for label in labels * 25]


@pytest.mark.parametrize(
    ("labels", "task"),
    [(list("abcd") * 25, "multiclass"), ([1, 2, 10, 3] * 25, "multiclass"), (range(100), "regression")],
)
def test_the_task_follows_the_labels(tmp_path, labels, task):
    assert one_column(tmp_path, range(100), labels).schema.target.task == task


@pytest.mark.parametrize(("column", "own_codes"), [("item", range(250, 301)), ("amount", [0])])
def test_rare_whole_numbers_get_their_own_codes_if_they_are_ids_and_bins_if_they_are_amounts(
    tmp_path, column, own_codes
):
    random = np.random.default_rng(0)
    item, amount = random.integers(300, size=(2, 9000))
    y = random.normal(size=300)[item] + amount / 100 + random.normal(size=9000)
    dataset = prepared(write_csv(tmp_path / "t.csv", {"item": item, "amount": amount, "y": y}), target="y")
    assert {feature.name: feature.values for feature in dataset.schema.features}[column] in own_codes


def test_distances_on_a_grid_are_not_taken_for_ids():
    random = np.random.default_rng(0)
    distances = (30 * np.hypot(*random.integers(15, size=(2, 9000)))).round()
    outcomes = random.normal(size=9000)
    assert not behaves_like_ids(distances, outcomes)
    assert behaves_like_ids(np.unique(distances, return_inverse=True)[1], outcomes)
