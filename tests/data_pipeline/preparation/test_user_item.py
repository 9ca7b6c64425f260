from collections import Counter, defaultdict
from datetime import datetime, timedelta
from itertools import permutations

import numpy as np
import polars as pl
import pytest

from data_pipeline import InputError
from data_pipeline.dataset.catalogue import EDGES_PER_ITEM, Catalogue
from data_pipeline.dataset.folder import SPLITS
from data_pipeline.preparation.user_item.log_dataset import SHRINK
from tests.logs import events, read_back, write_log
from tests.tables import prepared

ROLES = {"user": "who", "item": "what", "time_column": "when"}
ROWS = events(60)


def everything(dataset):
    return [read_back(dataset, split) for split in SPLITS]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return prepared(write_log(tmp_path_factory.mktemp("log") / "log.csv", ROWS), **ROLES)


@pytest.mark.parametrize("shard_events", [500, 1 << 21])
def test_each_users_last_item_tests_and_the_one_before_validates(tmp_path, monkeypatch, shard_events):
    monkeypatch.setattr("data_pipeline.preparation.user_item.log_dataset.SHARD_EVENTS", shard_events)
    chosen = defaultdict(list)
    for user, item, _ in sorted(ROWS, key=lambda row: row[2]):
        chosen[user].append(item)
    splits = everything(prepared(write_log(tmp_path / "log.csv", ROWS), **ROLES))
    assert [len(rows) for rows in splits] == [60] * 3
    for train, valid, test in zip(*splits, strict=True):
        *earlier, before, last = chosen[train["user"]]
        assert (valid["item"], test["item"]) == (before, last) and set(train["later"]) == {before, last}
        assert set(train["history"]) == set(valid["history"]) == set(earlier)
        assert set(test["history"]) == {*earlier, before}
        assert len(set(test["negatives"])) == 99 and set(test["negatives"]).isdisjoint(chosen[train["user"]])


def test_without_times_the_seed_chooses_and_the_order_of_the_lines_does_not(tmp_path):
    files = write_log(tmp_path / "a.csv", ROWS), write_log(tmp_path / "b.csv", sorted(ROWS))
    first, again = (everything(prepared(file, user="who", item="what")) for file in files)
    other = everything(prepared(files[0], user="who", item="what", seed=1))
    held = [{(row["user"], row["item"]) for row in each[2]} for each in (first, other)]
    assert first == again and len(held[0] & held[1]) < 20


def lines(separator, rows=ROWS):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


DATED = [(u, i, f"{datetime(2024, 1, 1) + timedelta(t - 1000):%d/%m/%Y}") for u, i, t in ROWS]
RATED = [(u, i, 5, t) for u, i, t in ROWS]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (lines("::", RATED), {"user": "UserID", "item": "movieId", "time_column": "timestamp"}),
        (lines("::", RATED), {"user": "1", "item": "column_2", "time_column": "4"}),
        (lines("::", RATED), ROLES | {"columns": ("who", "what", "stars", "when")}),
        (lines("\t"), {"user": "column_1", "item": "column_2", "time_column": "column_3"}),
        (
            "userId,movieId,rating,timestamp\n" + lines(",", RATED),
            {"user": "userid", "item": "MovieId", "time_column": "timestamp"},
        ),
        ("Our log\n\nWHO; What ;when\r\n;;\n" + lines("; ") + "\n\n", ROLES),
        ("who,what,when\n" + lines(",", DATED), ROLES),
        ("who,what,when\n" + lines(",") + lines(",", [(u, i, 9999) for u, i, _ in ROWS[:50]]), ROLES),
    ],
    ids=["dat", "dat by place", "dat named", "no header", "movielens", "untidy", "dates", "repeats"],
)
def test_a_log_as_users_save_it_gives_the_same_dataset(clean, tmp_path, text, options):
    (tmp_path / "log.dat").write_text(text)
    ours, theirs = everything(prepared(tmp_path / "log.dat", **options)), everything(clean)
    for rows, expected in zip(ours, theirs, strict=True):
        assert [(x["user"], x.get("item"), set(x["history"])) for x in rows] == [
            (x["user"], x.get("item"), set(x["history"])) for x in expected
        ]


def test_parquet_gives_the_same_dataset(clean, tmp_path):
    pl.DataFrame(ROWS, schema=["who", "what", "when"], orient="row").write_parquet(tmp_path / "log.parquet")
    assert prepared(tmp_path / "log.parquet", **ROLES).fingerprint == clean.fingerprint


def test_a_user_keeps_one_item_for_training(tmp_path, notes):
    few = [("one", "0001", 1), ("two", "0001", 1), ("two", "0002", 1), ("two", "0001", 3)]
    splits = everything(prepared(write_log(tmp_path / "log.csv", ROWS + few), **ROLES))
    train, valid, test = ({row["user"]: row for row in rows} for rows in splits)
    assert train["one"]["history"] == train["two"]["history"] == ["0001"] and test["two"]["item"] == "0002"
    assert "one" not in test and {"one", "two"}.isdisjoint(valid) and "1 repeated event" in notes()


def test_a_test_file_replaces_the_last_item_and_may_list_negatives(tmp_path, notes):
    source, logged = write_log(tmp_path / "log.csv", ROWS), next(item for user, item, _ in ROWS if user == "u1")
    (listed := tmp_path / "listed").write_text(
        f"(u0,0501)\t0300\tnew\n(u1,{logged})\t0301\t0302\n\n(x,0501)\t0300\t0301\n"
    )
    plain = write_log(tmp_path / "test.csv", [("0501", "u0"), (logged, "u1")], ("What", "who"))
    long = write_log(
        tmp_path / "long.csv", [("u0", "0300"), ("u0", "new"), ("u1", "0301"), ("u1", "0302")], ("who", "what")
    )
    for test, negatives in ((listed, ()), (plain, (str(listed),)), (plain, (str(long),))):
        train, _, rows = everything(prepared(source, **ROLES, test=(str(test),), negatives=negatives))
        cases = {row["user"]: (row["item"], row["negatives"]) for row in rows}
        assert cases == {"u0": ("0501", ["0300", None]), "u1": (logged, ["0301", "0302"])}
        assert logged not in next(row["history"] for row in train if row["user"] == "u1")
    assert "1 row(s) of users who are not in the log" in notes()


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("who,what,when\na,x,1\n,y,2\n", ROLES, "line 3: column 'who' is empty"),
        ("who,what,when\na,x,1\na,y,\n", ROLES, "line 3: the time in column 'when' is missing"),
        ("who,what,when\na,x,1\nb,y,2\n", ROLES, "enough different items"),
        ("who,what,when\na,x,1\nb,x,2\n", ROLES, "fewer than two items"),
        ("who,what,when\na,x,1\n", {"user": "who", "item": "wat"}, "Did you mean 'what'"),
        ("who,what,when\na,x,1\n", {"user": "who", "item": "WHO"}, "different columns"),
        ("who,what,when\na,x,1\n", {"user": "who"}, "both --user and --item"),
        ("who,what,when\na,x,1\n", ROLES | {"target": "when"}, "--target is for a table"),
    ],
)
def test_a_bad_log_is_refused_with_its_cause_and_leaves_nothing(tmp_path, text, options, message):
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        prepared(tmp_path / "log.csv", **options)
    assert [path.name for path in tmp_path.iterdir()] == ["log.csv"]


def test_candidate_edges_are_the_nearest_items_by_training_events_alone(clean):
    histories, catalogue = [row["history"] for row in read_back(clean, "train")], Catalogue(clean.folder)
    both = Counter(pair for history in histories for pair in permutations(history, 2))
    each, ids = Counter(item for history in histories for item in history), catalogue.items.to_pylist()
    edges = catalogue.edges()
    for code, item in enumerate(ids):
        near = {b: n / ((each[a] * each[b]) ** 0.5 + SHRINK) for (a, b), n in both.items() if a == item}
        found = [near[ids[other]] for other in edges.take(np.array([code])).values]
        assert found == pytest.approx(sorted(near.values(), reverse=True)[:EDGES_PER_ITEM])
