"""What users of pandas and scikit-learn pass is understood, or refused by name."""

from datetime import date, time, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import cluster
import fhim
import t2g as library
from data_pipeline import InputError
from data_pipeline.dataset.folder import Dataset
from data_pipeline.encoding.frames import as_table
from tests.events import events
from tests.runs import untrained_run
from tests.tables import prepared, read_csv, split_rows

pytestmark = pytest.mark.usefixtures("one_worker_in_process")
QUICK = {"model": "lr", "epochs": 1, "refit": False, "device": "cpu"}
RANDOM = np.random.default_rng(0)
X = pd.DataFrame({"a": RANDOM.normal(size=400), "b": RANDOM.normal(size=400), "shop": RANDOM.integers(5, size=400)})
Y = (X["a"] + RANDOM.logistic(size=400) / 4 > 0).astype(int)


def fitted(table, y=Y, sample_weight=None, **parameters):
    return library.Table2GraphClassifier(**QUICK | parameters).fit(table, y, sample_weight)


def kinds(model):
    return {feature.name: feature.kind for feature in model.encoder_.schema.features}


@pytest.mark.parametrize(
    "given", ["shop", [False, False, True], np.array([2]), pd.Series({"shop": True, "a": False, "b": False})], ids=type
)
def test_a_name_a_position_or_a_mask_marks_a_category(given):
    assert kinds(fitted(X, categorical=given)) == {"a": "numeric", "b": "numeric", "shop": "categorical"}


@pytest.mark.parametrize(
    ("labels", "given", "cause"),
    [
        (X.columns, [False, True], "mask of 2"),
        (X.columns, [0, 0, 1], "True and False"),
        (X.columns, [3], "out of range"),
        (X.columns, {"shop": True}, "dict"),
        ([2, 1, 0], [0], "another's position"),
    ],
)
def test_a_choice_of_columns_that_is_unclear_is_refused(labels, given, cause):
    with pytest.raises(InputError, match=f"categorical .*{cause}"):
        fitted(X.set_axis(labels, axis=1), categorical=given)


def test_a_frame_is_read_alike_by_an_estimator_by_train_and_by_a_loaded_run(tmp_path):
    mixed = pd.Series([1, "x", None, np.nan, pd.NA, pd.NaT, np.datetime64("NaT"), 1] * 50, dtype=object)
    frame = pd.DataFrame({20: pd.cut(X["a"], [-9, -1, 0, 1, 9]), 10: X["b"], "mixed": mixed, "n": np.arange(400)})
    model = fitted(frame, epochs=20)
    run = cluster.train(frame.assign(y=Y), target="y", out=tmp_path / "run", **QUICK)
    loaded = cluster.load(run)
    for each in (model, loaded):
        assert kinds(each) == {"20": "categorical", "10": "numeric", "mixed": "categorical"}
        assert set(each.encoder_.vocabularies()[2]["value"]) == {"1", "x"}
        for same in (frame.iloc[:, ::-1], as_table(frame), pl.DataFrame(as_table(frame))):
            assert np.array_equal(each.predict_proba(same), each.predict_proba(frame))
    assert model.score(frame, Y) > 0.85
    assert cluster.predict(run, frame).predictions["prediction"].tolist() == pytest.approx(
        loaded.predict_proba(frame)[:, 1], abs=1e-6
    )


def test_the_graph_has_a_place_for_a_column_that_is_left_out():
    model = fitted(pa.table({"n": np.arange(400), **X}), model="table2graph")
    assert model.graph_.any(axis=0).tolist() == [False, True, True, True]
    assert "n" in kinds(fitted(X.assign(n=np.arange(400)), numeric="n"))


def test_a_masked_value_is_missing_or_refused():
    masked = np.ma.masked_greater(X.to_numpy(), 1.5)
    model = fitted(masked)
    assert np.array_equal(
        model.predict_proba(masked), fitted(masked.filled(np.nan)).predict_proba(masked.filled(np.nan))
    )
    with pytest.raises(ValueError, match="NaN"):
        fhim.GroupFHIMClassifier().fit(masked, Y)


@pytest.mark.parametrize(
    "model", [library.Table2GraphClassifier(**QUICK), fhim.GroupFHIMClassifier(max_rank=0)], ids=type
)
def test_an_estimator_fits_as_if_rows_of_weight_0_were_absent(model):
    weights = (np.arange(400) % 10 > 0).astype(float)
    found = model.fit(X, Y.mask(weights == 0, -9999), sample_weight=weights).predict_proba(X)
    assert found == pytest.approx(model.fit(X[weights > 0], Y[weights > 0]).predict_proba(X), abs=1e-4)


@pytest.mark.parametrize(
    "groups",
    [
        [7, 7, 9],
        np.array([[7], [7], [9]]),
        [7, 7, -1],
        ["genes", "genes", None],
        pd.Series({"shop": 9, "a": 7, "b": 7}),
        [[True, True, False]],
        {"genes": ["a", "b"], "place": "shop"},
    ],
    ids=str,
)
def test_groups_may_be_given_for_each_column_or_as_masks(groups):
    assert list(fhim.GroupFHIMClassifier(groups, max_rank=0).fit(X, Y).groups_.values()) == [[0, 1], [2]]


@pytest.mark.parametrize("groups", [["a", "b", "shop"], [0, 1], [[1, 1, 0], [0, 0, 1]], {"a": 0, "b": 0}], ids=str)
def test_groups_in_an_unclear_form_are_refused(groups):
    with pytest.raises(InputError, match="group"):
        fhim.GroupFHIMClassifier(groups).fit(X, Y)


@pytest.mark.parametrize("by", [{}, {"time_column": "time"}, {"group_by": "email"}], ids=str)
def test_an_ignored_column_of_a_frame_is_stored_nowhere_and_may_still_split_the_rows(tmp_path, by):
    emails = [f"person{i % 97}@example.com" for i in range(600)]
    frame = events(600, email=emails, device=[{"ip": email, "os": "ios"} for email in emails])
    frame = frame.assign(time=frame["time"].astype(str)).sample(frac=1, random_state=0)
    first = cluster.train(frame, target="y", ignore=["e*", "device.ip", "time"], out=tmp_path / "first", **by, **QUICK)
    cluster.train(frame[:500], test=frame[500:], init=first, epochs=1, out=tmp_path / "second")
    for path in tmp_path.rglob("*.*"):
        if path.is_file():
            content = str(pq.read_table(path).to_pydict()).encode() if path.suffix == ".parquet" else path.read_bytes()
            assert b"example.com" not in content and b"2024-0" not in content, path
    train, test = (frame.iloc[split_rows(Dataset(tmp_path / "first/dataset"), name).row] for name in ("train", "test"))
    assert (
        set(train["email"]).isdisjoint(test["email"]) if "group_by" in by else train["time"].max() < test["time"].min()
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    source = tmp_path_factory.mktemp("conventions") / "t.csv"
    X.assign(y=np.where(X["a"] > 1, "fraud", "ok")).to_csv(source, index=False)
    return untrained_run(prepared(source, target="y"), source.parent / "run")


def test_predictions_say_which_of_two_named_classes_they_are_of(run):
    result = cluster.predict(run, X)
    prediction, ok, fraud = (result.predictions[x] for x in ("prediction", "probability_ok", "probability_fraud"))
    assert result.positive == "fraud" and prediction.equals(fraud) and np.allclose(ok + fraud, 1)


def test_kept_columns_keep_their_types(run):
    moment = pd.Timestamp("2024-07-01 12:00:00.123456789")
    typed = {
        "id": pa.array([2**63 + 1, None], pa.uint64()),
        "small": pa.array([-3, None], pa.int8()),
        "share": pa.array([0.1, 3], pa.float32()),
        "price": pa.array([Decimal("1.234"), None]),
        "flag": [True, None],
        "zip": ["0870", "12"],
        "day": [date(2024, 2, 29), None],
        "at": pa.array([moment, None], pa.timestamp("ns")),
        "local": pa.array([10**9, None], pa.timestamp("ms", "Europe/Paris")),
        "clock": [time(1, 2, 3, 4), None],
        "wait": [timedelta(days=1, microseconds=1), None],
    }
    source = pa.table({**X[:2].to_dict("list"), **typed})
    assert cluster.predict(run, source, keep=list(typed)).predictions.select(list(typed)) == pa.table(typed)


@pytest.mark.parametrize("workers", [1, 2])
def test_kept_numbers_of_a_text_file_are_numbers_unless_that_would_change_them(run, tmp_path, workers):
    texts = {"id": ["7", "-8"], "price": ["7", "1.5"], "zip": ["7", "0870"], "long": ["7", "1" * 20]}
    rows = pd.concat([X] * 8, ignore_index=True)
    rows.assign(**{name: [first] * 3199 + [last] for name, (first, last) in texts.items()}).to_csv(tmp_path / "t.csv")
    for out in (tmp_path / "p.parquet", tmp_path / "p.csv"):
        cluster.predict(run, tmp_path / "t.csv", keep=list(texts), workers=workers, out=out)
    assert pl.read_parquet(tmp_path / "p.parquet").row(-1)[:4] == (-8, 1.5, "0870", "1" * 20)
    assert [read_csv(tmp_path / "p.csv")[name][-1] for name in texts] == [last for _, last in texts.values()]
