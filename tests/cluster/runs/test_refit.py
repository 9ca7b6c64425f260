"""The model that is shipped: it has seen the held-out rows, and is never worse than the base rate."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import cluster
import t2g as library
from cluster.checkpoints import checkpoint_path, checkpoint_steps
from cluster.scoring.score import Scorer
from tests.events import events, labelled, saved
from tests.processes import record
from tests.tables import floats

OPTIONS = {"target": "y", "epochs": 6, "device": "cpu", "checkpoint_every": 10, "keep_checkpoints": 9}


def with_new_shops(rows, first_day, days, seed, opened):
    """From the row `opened` on, half of the rows are of two new shops, in which the label is all but certain."""
    frame = events(rows, first_day, days, seed)
    is_new = (np.arange(rows) >= opened) & (np.arange(rows) % 2 == 0)
    frame["shop"] = np.where(is_new, np.where(np.arange(rows) % 4 == 0, "good", "bad"), frame["shop"])
    return labelled(frame, frame["score"] + 5 * (frame["shop"] == "good") - 5 * (frame["shop"] == "bad"), seed)


FUTURE = with_new_shops(1000, 60, 10, 1, 0)


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return saved(with_new_shops(5000, 0, 60, 0, 4050), tmp_path_factory.mktemp("refit") / "log.csv")


@pytest.fixture(scope="module")
def refitted(log):
    return cluster.train(log, out=log.parent / "refitted", **OPTIONS)


@pytest.fixture(scope="module")
def unrefitted(log):
    return cluster.train(log, out=log.parent / "unrefitted", refit=False, **OPTIONS)


def predicted(run, frame=FUTURE):
    return cluster.predict(run, frame).predictions["prediction"].to_numpy()


def test_the_shipped_model_knows_the_ids_that_only_the_held_out_rows_have(refitted, unrefitted):
    aucs = [roc_auc_score(FUTURE["y"], predicted(run)) for run in (unrefitted, refitted)]
    assert aucs[0] < 0.72 and aucs[1] > 0.88 and (refitted.refit_rows, unrefitted.refit_rows) == (1000, None)


def test_scores_and_evidence_stay_those_of_the_model_that_had_not_seen_them(refitted, unrefitted):
    assert (refitted.test, refitted.valid) == (unrefitted.test, unrefitted.valid)
    assert cluster.evaluate(refitted).auc == refitted.test.auc
    assert cluster.explain(refitted).pairs == cluster.explain(unrefitted).pairs


def test_every_path_to_a_prediction_takes_the_shipped_model(refitted, tmp_path):
    expected = predicted(refitted)
    cluster.export(refitted, out=tmp_path / "export")
    rows = FUTURE.astype({"time": str}).to_dict("records")
    assert Scorer(tmp_path / "export").predict(rows) == pytest.approx(expected, abs=1e-5)
    assert library.load(refitted.run).predict_proba(FUTURE)[:, 1] == pytest.approx(expected, abs=1e-6)
    assert cluster.evaluate(refitted, FUTURE, workers=2).logloss == pytest.approx(log_loss(FUTURE["y"], expected))
    reasons = cluster.predict(refitted, FUTURE[:5], reasons=3).predictions
    raw = reasons["base_value"] + reasons.filter(like="contribution").sum(axis=1)
    assert 1 / (1 + np.exp(-raw.to_numpy())) == pytest.approx(expected[:5], abs=1e-4)


def test_the_split_is_named_beside_every_score(t2g, refitted, log, tmp_path):
    assert t2g("status", refitted.run).out.count("split by time ('time')") == 2
    assert "split by time ('time')" in t2g("evaluate", refitted.run).out
    assert "split by time" in Path(cluster.explain(refitted).report).read_text()
    prepared = t2g("prepare", log, "--target", "y", "--out", tmp_path / "dataset", "--json").json
    for split in (prepared["split"], refitted.split, cluster.evaluate(refitted).split):
        assert (split["kind"], split["column"]) == ("time", "time")


@pytest.mark.parametrize("flags", [["--workers", 2], ["--workers", 2, "--embeddings", "sharded"]], ids=str)
def test_a_last_pass_that_was_cut_off_resumes_on_other_workers_to_the_same_model(t2g, refitted, flags, tmp_path):
    run = shutil.copytree(refitted.run, tmp_path / "run")
    (run / "refit/model.npz").unlink()
    for step in checkpoint_steps(run / "refit")[:2]:
        checkpoint_path(run / "refit", step).unlink()
    (run / "run.json").write_text(json.dumps(record(run) | {"state": "stopped", "test": None, "refit_rows": None}))
    assert t2g("resume", run, *flags, "--json").json["test"] == refitted.test
    assert np.array_equal(predicted(run), predicted(refitted))


def test_training_further_takes_the_last_pass_again(refitted, tmp_path):
    run = shutil.copytree(refitted.run, tmp_path / "run")
    before = (run / "refit/metrics.csv").read_text()
    assert cluster.resume(run, epochs=12, patience=0).refit_rows == 1000
    assert (run / "refit/metrics.csv").read_text() != before


def test_the_users_own_test_rows_are_never_trained_on(log, tmp_path):
    predictions = []
    for name, labels in (("right", FUTURE["y"]), ("wrong", 1 - FUTURE["y"])):
        run = cluster.train(log, test=FUTURE.assign(y=labels), out=tmp_path / name, **OPTIONS)
        assert run.refit_rows == run.valid.rows and cluster.evaluate(run, FUTURE).warnings == []
        predictions.append(predicted(run))
    assert np.array_equal(*predictions)


def test_evaluate_says_when_a_file_holds_rows_that_the_model_was_trained_on(refitted, unrefitted, log):
    def warned(run, frame):
        return [each["message"] for each in cluster.evaluate(run, frame).warnings if "trained on" in each["message"]]

    rows = pd.read_csv(log, parse_dates=["time"])
    assert "about 100%" in warned(refitted, rows[4000:])[0] and not warned(unrefitted, rows[4000:])
    assert "about 20%" in warned(unrefitted, pd.concat([FUTURE, rows[:250]]))[0] and not warned(refitted, FUTURE)


def test_rows_that_repeat_by_nature_are_not_taken_for_trained_ones(tmp_path):
    def table(seed):
        cells = np.random.default_rng(seed).integers(12, size=(3000, 3))
        return labelled(pd.DataFrame(cells, columns=list("abc")), cells[:, 0] / 3 - 2, seed)

    run = cluster.train(table(0), out=tmp_path / "run", **OPTIONS)
    assert cluster.evaluate(run, table(1)).warnings == [] and len(cluster.evaluate(run, table(0)).warnings) == 1


@pytest.mark.parametrize(
    "options", [{"epochs": 4}, {"model": "group-fhim", "lambda_linear": 0.001}], ids=["network", "fhim"]
)
def test_a_model_that_validates_worse_than_the_base_rate_is_not_shipped(options, tmp_path):
    frame = events(3000)
    frame = labelled(frame, np.where(np.arange(3000) < 2400, 3, -3) * frame["score"] - 1)
    run = cluster.train(frame, target="y", out=tmp_path / "run", **options)
    base_rate = frame["y"][:2400].mean()
    assert run.valid.logloss == pytest.approx(log_loss(frame["y"][2400:2700], np.full(300, base_rate)))
    assert any("base rate" in each["message"] for each in run.warnings)
    for found in (predicted(run), floats(tmp_path / "run/test_predictions.csv")):
        assert found == pytest.approx(base_rate)
    assert not any(pair.confirmed for pair in cluster.explain(run).pairs)


def test_the_first_validations_come_early(tmp_path):
    run = cluster.train(events(40_000), target="y", epochs=1, batch_size=32, refit=False, out=tmp_path / "run")
    metrics = pd.read_csv(tmp_path / "run/metrics.csv").dropna(subset="valid_loss")
    assert metrics["step"].tolist()[:4] == [46, 93, 187, 375] and run.step == 1000


def test_the_estimators_split_by_time_and_take_the_last_pass_too(log):
    frame = pd.read_csv(log)[:4450].sample(frac=1, random_state=0)
    labels = frame.pop("y")
    aucs = []
    for refit in (False, True):
        model = library.Table2GraphClassifier(epochs=6, refit=refit).fit(frame, labels)
        aucs.append(roc_auc_score(FUTURE["y"], model.predict_proba(FUTURE)[:, 1]))
        assert (model.split_["kind"], model.split_["column"]) == ("time", "time")
    assert aucs[0] < 0.72 and aucs[1] > 0.85
    assert library.Table2GraphClassifier(epochs=1, time_column="score").fit(frame, labels).split_["column"] == "score"


def test_group_fhim_is_fitted_again_on_all_rows_and_keeps_its_test_scores(tmp_path):
    frame = events(4000, fee=np.random.default_rng(1).normal(size=4000))
    frame = labelled(frame, frame["score"] / 2 + 3 * frame["fee"] * (frame.index >= 2600))
    past, future = frame[:3200], frame[3200:]
    options = {"target": "y", "model": "group-fhim", "lambda_linear": 0.001, "lambda_factors": 0.1}
    runs = [cluster.train(past, refit=refit, out=tmp_path / str(refit), **options) for refit in (False, True)]
    before, after = (roc_auc_score(future["y"], predicted(run, future)) for run in runs)
    assert runs[0].test == runs[1].test and after > before + 0.1
