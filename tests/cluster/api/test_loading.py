"""Runs of every family as Python objects, and runs on counts and skewed amounts."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import get_scorer, mean_tweedie_deviance, roc_auc_score

import cluster
import fhim
import t2g
from data_pipeline import InputError
from data_pipeline.dataset.schema import Schema

pytestmark = pytest.mark.usefixtures("one_worker_in_process")
STORED = Path(__file__).parents[2] / "stored"


@pytest.mark.parametrize("target", ["kind", "amount"])
def test_a_loaded_group_fhim_run_predicts_as_the_command_does_and_its_weights_give_its_scores(tmp_path, target):
    random = np.random.default_rng(0)
    X = pd.DataFrame({"a": random.normal(size=600), "b": random.normal(size=600), "c": random.choice(["p", "q"], 600)})
    X["tags"] = [list(random.choice(["s", "t"], size, replace=False)) for size in random.integers(3, size=600)]
    signal = 2 * X.a * X.b + (X.c == "p") + 0.3 * random.normal(size=600)
    y = np.where(signal > 1.5, "fraud", "ok") if target == "kind" else 100 + 10 * signal
    penalties = {"lambda_linear": 0.01, "lambda_factors": 0.02}
    run = cluster.train(X.assign(y=y), target="y", model="group-fhim", out=tmp_path / "run", **penalties).run
    expected = cluster.predict(run, X).predictions.prediction.to_numpy()

    model = cluster.load(run)
    design = model.design_matrix(X)
    by_term = dict(zip(model.terms_, design.T, strict=True))
    assert list(by_term["c=p"]) == list(X.c == "p") and list(by_term["tags=t"]) == ["t" in tags for tags in X.tags]
    scores = model.intercept_ + design @ model.coef_ + ((design @ model.interaction_matrix()) * design).sum(axis=1)
    assert model.interaction_matrix()[0, 1] != 0
    if target == "kind":  # the positive class, the rarer one, sorts first
        assert model.predict_proba(X.iloc[:, ::-1])[:, 0] == pytest.approx(expected)
        assert model.decision_function(X) == pytest.approx(scores)
        assert get_scorer("roc_auc")(model, X, y) == pytest.approx(roc_auc_score(y == "fraud", expected))
    else:
        assert model.predict(X) == pytest.approx(expected) == scores
    with pytest.raises(InputError, match=r"cluster\.load"):
        t2g.load(run)


def test_a_loaded_item_run_scores_and_recommends_as_the_command_does(tmp_path):
    run = STORED / "histories-v1/run"
    model = cluster.load(run)
    expected = cluster.predict(run, top=3).predictions
    user, item = expected.columns[:2]
    assert model.recommend(sorted(model.users_), top=3).equals(expected)
    assert model.predict(expected.select(item, user)) == pytest.approx(expected["prediction"].to_numpy(), abs=1e-5)
    history = model.items_[:2]
    assert model.recommend(history=history).equals(cluster.predict(run, top=10, history=history).predictions)
    with pytest.raises(InputError, match=r"cluster\.load"):
        fhim.load(run)


def test_item_runs_compare_on_their_test_items(tmp_path):
    first = STORED / "items-v1/run"
    longer = cluster.resume(shutil.copytree(first, tmp_path / "run"), max_steps=40, device="cpu")
    found = cluster.compare(first, longer.run)
    assert "max_steps" in found.options and found.scores[1]["ndcg@10"] == pytest.approx(longer.test["ndcg@10"])
    change = found.differences[1]
    assert change.low < change.difference < change.high
    assert change.difference == pytest.approx(longer.test["ndcg@10"] - cluster.evaluate(first)["ndcg@10"])


@pytest.mark.parametrize(("loss", "power"), [("poisson", 1), ("tweedie", 1.5), ("gamma", 2)])
def test_counts_and_skewed_amounts_get_a_loss_under_which_predictions_are_positive(tmp_path, loss, power):
    random = np.random.default_rng(0)
    x = random.normal(size=3000).clip(-2, 2)
    mean = np.exp(0.5 + 0.5 * x) if loss == "poisson" else np.exp(6 + 2 * x)
    amounts = mean * random.gamma(10, 0.1, 3000)
    y = {"poisson": random.poisson(mean), "tweedie": amounts * random.choice([0, 2], 3000), "gamma": amounts}[loss]
    frame = pd.DataFrame({"x": x, "other": random.normal(size=3000), "y": y})
    run = cluster.train(frame, target="y", max_steps=120, validate_every=20, model="lr", out=tmp_path / "run").run
    assert f"regression_loss: {loss}" in Path(run, "config.yaml").read_text()

    found = cluster.predict(run, frame, reasons=2).predictions
    assert found.prediction.min() > 0 and t2g.load(run).predict(frame) == pytest.approx(found.prediction)
    assert mean_tweedie_deviance(y, found.prediction, power=power) < 1.1 * mean_tweedie_deviance(y, mean, power=power)
    assert np.exp(found.base_value + found.contribution_1 + found.contribution_2).to_numpy() == pytest.approx(
        found.prediction, rel=1e-4
    )


@pytest.mark.parametrize(
    ("y", "loss", "cause"),
    [([-1.5, 2, 3], "poisson", "holds -1.5"), ([0, 2.5, 3], "gamma", "holds 0"), ([0, 1], "tweedie", "classes")],
)
def test_a_loss_that_the_target_does_not_allow_is_refused(tmp_path, y, loss, cause):
    frame = pd.DataFrame({"x": np.sin(np.arange(120)), "y": np.resize(y, 120)})
    with pytest.raises(InputError, match=cause):
        cluster.train(frame, target="y", regression_loss=loss, out=tmp_path / "run")


def test_a_run_that_starts_from_another_keeps_its_loss_whatever_the_new_values(tmp_path):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.normal(size=400), "y": random.lognormal(0, 1, 400)})
    first = cluster.train(frame, target="y", max_steps=2, model="lr", refit=False, out=tmp_path / "first").run
    with_refunds = frame.assign(y=frame.y - 0.5)
    second = cluster.train(with_refunds, init=first, max_steps=2, out=tmp_path / "second")
    assert "takes such a value as 0" in second.warnings[0]["message"] and second.valid.loss < 100
    assert t2g.load(second.run).regression_loss == "gamma"

    # An earlier release recorded neither the lowest value nor the loss.
    schema = Schema.load(Path(first))
    replace(schema, target=replace(schema.target, low=None)).save(Path(first))
    config = Path(first, "config.yaml")
    config.write_text(config.read_text().replace("regression_loss: gamma\n", ""))
    third = cluster.train(frame, init=first, max_steps=2, out=tmp_path / "third").run
    assert t2g.load(third).regression_loss == "squared"
