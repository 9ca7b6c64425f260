"""One value keeps one code, in whichever spelling the files of a source give it."""

import numpy as np
import polars as pl
import pytest

from cluster.scoring import score
from data_pipeline.dataset.catalogue import Catalogue
from data_pipeline.dataset.schema import FIRST_VALUE, LIMIT, MISSING
from data_pipeline.encoding.values.vocabulary import Vocabulary, has_lost_digits, plain_spelling
from data_pipeline.preparation.user_item.events import Ids
from tests.tables import all_rows, prepared, write_csv


@pytest.mark.parametrize(
    ("known", "meanings"),
    [
        (["117", "-3", "1.5", "0"], {"117.0": "117", "+117": "117", "117,00": "117", "1.17E+02": "117", "-3.0": "-3"}),
        (["117", "1.5", "0", "1000"], {"1.50": "1.5", "0.0": "0", "1170": None, "1,000": None, "117.5": None}),
        (["117.0", "1e+05"], {"117": "117.0", "100000": "1e+05"}),
        (["0870", "870", "012"], {"0870": "0870", "870": "870", "870.0": "870", "00870": None, "12": "012"}),
        (["100000", "a"], {"1e5": None, "1e+05": "100000"}),
        (["True", "False"], {"t": "True", "0": "False", "1.0": "True", "NO": "False", "2": None}),
        (["yes", "no", "unknown"], {"1": "yes", "false": "no"}),
        (["M", "F"], {"0": None, "false": None}),
        (["0", "1", "2"], {"t": None}),
        (["t", "f", "y", "n"], {"true": None}),
        (["2024-01-02", "2024-01-02 03:04:05.000"], {"2024-01-02T00:00:00": "2024-01-02"}),
    ],
)
def test_a_spelling_matches_where_it_can_mean_only_one_known_value(known, meanings):
    places, _ = Vocabulary(pl.Series(known)).match(pl.Series(list(meanings)))
    assert [known[place] if place >= 0 else None for place in places] == list(meanings.values())


def test_the_exported_script_reads_spellings_as_the_encoder_does():
    random = np.random.default_rng(0)
    parts = ["0", "1", "7", "00", ".", ".0", "-", "+", "e+1", "E1", ",0", "9007199254740993"]
    texts = ["".join(random.choice(parts, random.integers(1, 5))) for _ in range(5000)]
    texts += ["1.23457E+11", "1.23456789012E11", "1e+16", "2024-01-02T03:04:05.600"]
    assert has_lost_digits(pl.Series(texts)).tolist() == list(map(score.has_lost_digits, texts))
    assert plain_spelling(pl.Series(texts)).to_list() == list(map(score.plain_spelling, texts))


def two_files(tmp_path, first, second, **options):
    """The codes of `x` and the targets in each file."""
    files = [write_csv(tmp_path / name, table) for name, table in (("a.csv", first), ("b.csv", second))]
    rows = all_rows(prepared(files, target="y", categorical=("x",), **options))
    return np.split(rows.codes[:, 0], 2), np.split(rows.target, 2)


@pytest.mark.parametrize(
    ("first", "second", "merged"),
    [
        (["117", "118"], ["117.0", "118.0"], True),
        (["True", "False"], ["t", "f"], True),
        (["1", "0"], ["yes", "no"], True),
        (["0870", "0871"], ["870", "871"], False),
        (["1", "1.0"], ["2", "2.0"], False),
    ],
)
def test_two_programs_spellings_of_a_value_are_one_across_the_files_of_a_source(tmp_path, first, second, merged):
    (one, other), _ = two_files(tmp_path, *({"x": values * 50, "y": [0, 0, 1, 1] * 25} for values in (first, second)))
    assert min(*one, *other) >= FIRST_VALUE and len({*one, *other}) == (2 if merged else 4)
    assert np.array_equal(one, other) == merged


@pytest.mark.parametrize("split", ["random", "stratified"])
def test_labels_are_the_same_flag_across_files(tmp_path, split):
    tables = ({"x": ["a", "b"] * 50, "y": labels * 25} for labels in (["True"] * 3 + ["False"], [1, 1, 1, 0]))
    for targets in two_files(tmp_path, *tables, split=split)[1]:
        assert targets.tolist() == [1, 1, 1, 0] * 25


def test_both_spellings_within_one_file_are_named(tmp_path, notes):
    prepared(write_csv(tmp_path / "t.csv", {"x": ["7", "7.0", "a"] * 40, "y": [0, 1] * 60}), target="y")
    assert "column 'x' holds both '7' and '7.0'" in notes()


def test_a_number_for_missing_is_missing_as_a_float_too(tmp_path):
    tables = ({"x": values * 50, "y": [0, 1] * 50} for values in (["5", "-1"], ["5.0", "-1.0"]))
    for codes in two_files(tmp_path, *tables, missing=("-1",))[0]:
        assert codes[:2].tolist() == [FIRST_VALUE, MISSING]


@pytest.mark.parametrize("infinite", ["inf", "Infinity", "1e999"])
def test_infinity_is_the_extreme_and_leaves_the_other_numbers_as_they_are(tmp_path, infinite):
    def numbers(first, second):
        table = {"x": [first, second, *(f"{i},125" if i % 2 else f"{i},5" for i in range(200))], "y": [0, 1] * 101}
        return all_rows(prepared(write_csv(tmp_path / "t.csv", table), target="y")).numbers[:, 0]

    found = numbers(infinite, f"-{infinite}")
    assert found[:2].tolist() == [LIMIT, -LIMIT] and np.array_equal(found[2:], numbers("", "")[2:])


@pytest.fixture
def log_in_two_spellings(tmp_path):
    events = np.array([(user, (3 * user + i) % 20) for user in range(30) for i in range(6)])
    halves = (("a.csv", events[::2]), ("b.csv", events[1::2].astype(float)))
    files = [write_csv(tmp_path / name, {"user": own[:, 0], "item": own[:, 1]}) for name, own in halves]
    return prepared(files, user="user", item="item")


def test_a_logs_ids_are_the_same_as_integers_and_as_floats(log_in_two_spellings):
    catalogue = Catalogue(log_in_two_spellings.folder)
    assert (len(catalogue.users), len(catalogue.items)) == (30, 20)
    codes = Ids(catalogue.items).codes(pl.Series(["7", "7.0", "20.0"]))
    assert catalogue.items[codes[0]].as_py() == "7" and codes[1:].tolist() == [codes[0], -1]


@pytest.mark.parametrize(("kind", "first"), [(pl.Float64, 2**60), (pl.Float32, 2**25)])
def test_a_logs_ids_that_have_lost_digits_are_named_once(tmp_path, notes, kind, first):
    events = pl.DataFrame({"user": [first + 1024 * (i // 5) for i in range(50)], "item": np.arange(50) % 7})
    events.cast({"user": kind}).write_parquet(tmp_path / "log.parquet")
    prepared(tmp_path / "log.parquet", user="user", item="item")
    assert notes().count("lost digits") == 1
