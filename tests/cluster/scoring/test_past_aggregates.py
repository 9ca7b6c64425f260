"""A model with past aggregates and a sparse graph, from training to serving."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import cluster
from cluster.scoring.score import Scorer
from t2g import Table2GraphClassifier
from tests.events import payments, saved

OPTIONS = {"target": "y", "epochs": 4, "settle_steps": 30, "edges": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("aggregates")
    cluster.train(saved(payments(), folder / "log.parquet"), out=folder / "run", **OPTIONS)
    return folder


def predicted(run, frame):
    return cluster.predict(run, frame).predictions["prediction"].to_numpy()


def auc(run, frame):
    return roc_auc_score(frame["y"], predicted(run, frame))


def test_aggregates_win_on_later_rows_and_a_warm_start_brings_them_up_to_date(folder):
    soon = payments(2000, first_day=120, days=7, seed=1)
    cluster.train(folder / "log.parquet", out=folder / "plain", aggregates=0, **OPTIONS)
    assert auc(folder / "run", soon) > max(0.8, auc(folder / "plain", soon) + 0.02)
    later = payments(2000, first_day=180, days=7, seed=2)
    cluster.train(payments(6000, first_day=120, days=60, seed=3), init=folder / "run", out=folder / "next")
    assert auc(folder / "next", later) > 0.8 > 0.6 > auc(folder / "run", later)


def test_a_row_has_one_score_on_every_path(folder):
    frame = payments(300, first_day=120, days=400, seed=1)
    frame.loc[:20, "card"] = ["new"] * 10 + [None] * 11
    expected = predicted(folder / "run", frame)
    cluster.export(folder / "run", out=folder / "export")
    records = frame.assign(time=frame["time"].astype(str)).to_dict("records")
    assert Scorer(folder / "export").predict(records) == pytest.approx(expected, abs=1e-5)
    assert cluster.load(folder / "run").predict_proba(frame)[:, 1] == pytest.approx(expected, abs=1e-6)
    assert predicted(folder / "run", frame[::-7]) == pytest.approx(expected[::-7], abs=1e-6)


def test_two_workers_and_a_resumed_run_end_with_the_same_bits(folder):
    frame = payments(300, first_day=120, seed=1)
    cluster.train(folder / "log.parquet", out=folder / "two", workers=2, **OPTIONS)
    assert np.array_equal(predicted(folder / "two", frame), predicted(folder / "run", frame))


def test_explanations_speak_of_the_users_own_columns(folder):
    explanation = cluster.explain(folder / "run")
    assert ["shop", "card"] in [key["columns"] for key in explanation.aggregates]
    assert {explanation.pairs[0].left, explanation.pairs[0].right} == {"shop", "card"}
    assert "Past aggregates" in (folder / "run/report.html").read_text()
    reasons = cluster.predict(folder / "run", payments(50, first_day=120), reasons=2).predictions
    assert {"card"} <= set(reasons["reason_1"].to_numpy()) <= {"time", "score", "shop", "card"}


def test_a_dataset_keeps_the_keys_that_it_was_prepared_with(t2g, folder):
    flags = ["--target", "y", "--aggregates", 0, "--aggregate", "shop"]
    assert t2g("prepare", folder / "log.parquet", *flags, "--out", folder / "dataset").status == 0
    outcome = t2g("train", folder / "dataset", "--aggregate", "card", "--max-steps", 2, "--out", folder / "keys")
    assert "past aggregates: shop; card\n" in outcome.err


def test_a_run_too_short_to_settle_keeps_its_dense_graph_through_the_last_pass(folder):
    cluster.train(folder / "log.parquet", out=folder / "short", target="y", max_steps=50, settle_steps=30)
    for run, is_sparse in (("short", False), ("short/refit", False), ("run", True), ("run/refit", True)):
        with np.load(folder / run / "model.npz") as model:
            assert model["links.is_settled"] == is_sparse != model["links.kept"].all()


def test_a_column_joins_a_sparse_graph_without_moving_the_predictions(folder):
    frame = payments(3000, first_day=120, days=20, seed=3).assign(extra=np.random.default_rng(0).normal(size=3000))
    still = {"learning_rate": 0, "embedding_learning_rate": 0, "max_steps": 1, "refit": False}
    cluster.train(frame, init=folder / "run", out=folder / "wider", **still)
    cluster.train(frame.drop(columns="extra"), init=folder / "run", out=folder / "same", **still)
    assert predicted(folder / "wider", frame) == pytest.approx(predicted(folder / "same", frame), abs=0.01)


def test_an_estimator_takes_a_key_by_hand():
    frame, soon = payments(), payments(2000, first_day=120, days=7, seed=1)
    estimator = Table2GraphClassifier(aggregates=0, aggregate=["card:shop"], crosses=0, epochs=4)
    estimator.fit(frame.drop(columns="y"), frame["y"])
    assert roc_auc_score(soon["y"], estimator.predict_proba(soon.drop(columns="y"))[:, 1]) > 0.8
