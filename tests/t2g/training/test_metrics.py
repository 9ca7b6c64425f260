import numpy as np
import pytest
import torch
from sklearn import metrics

from data_pipeline.dataset.schema import Target
from t2g.metrics import METRICS, Metric, higher_is_better, metric_names
from t2g.training.metrics import Scores, plain_scores

BINARY = Target("y", "binary", ("0", "1"))


def score(target, outputs, labels):
    scores = Scores(target)
    for rows in np.split(np.arange(len(labels)), [0, 3, len(labels) // 2]):
        scores.update(torch.tensor(outputs[rows]).reshape(len(rows), target.outputs), torch.tensor(labels[rows] * 1.0))
    return plain_scores(scores.compute())


@pytest.mark.parametrize(
    "logits",
    [lambda x: x, lambda x: 60 + 20 * x, lambda x: 1 / (1 + np.exp(-x)), np.round, lambda x: x / 10 - 7],
    ids=["ordinary", "saturating", "like probabilities", "tied", "rare class"],
)
def test_auc_agrees_with_scikit_learn_within_its_stated_bound(logits):
    random = np.random.default_rng(0)
    labels = random.integers(2, size=20_000)
    outputs = logits(labels + random.normal(size=len(labels)))
    found = score(BINARY, outputs, labels)
    assert abs(found["auc"] - metrics.roc_auc_score(labels, outputs)) <= min(found["auc_error_bound"], 1e-5)
    assert found["logloss"] == pytest.approx(np.logaddexp(0, np.where(labels, -outputs, outputs)).mean())
    assert found["rows"] == 20_000


def test_each_task_has_one_default_metric_which_comes_first():
    for task, default in {"binary": "auc", "multiclass": "accuracy", "regression": "r2", "ranking": "ndcg@10"}.items():
        names = metric_names(task)
        assert names[0] == default
        assert [name for name in names if METRICS[name].is_default] == [default]
    assert {name for name in (*METRICS, "loss") if not higher_is_better(name)} == {"logloss", "rmse", "loss"}


def test_an_entry_in_the_table_is_all_that_a_new_metric_needs(monkeypatch):
    gini = Metric(
        name="gini",
        label="Gini",
        tasks=("binary",),
        higher_is_better=True,
        compute=lambda totals: 2 * totals.ordered_pairs / totals.pairs - 1,
    )
    monkeypatch.setitem(METRICS, "gini", gini)
    assert score(BINARY, np.arange(8.0), np.array([0, 0, 0, 1, 0, 1, 1, 1]))["gini"] == 0.875
    assert metric_names("binary") == ("auc", "logloss", "gini")


def test_auc_on_one_class_is_not_defined():
    assert score(BINARY, np.arange(9.0), np.ones(9))["auc"] is None


def test_multiclass_scores_agree_with_scikit_learn():
    random = np.random.default_rng(0)
    outputs, labels = random.normal(size=(500, 3)), random.integers(3, size=500)
    found = score(Target("y", "multiclass", ("a", "b", "c")), outputs, labels)
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(labels, outputs.argmax(axis=1)))
    assert found["logloss"] == pytest.approx(metrics.log_loss(labels, torch.tensor(outputs).softmax(1)))


def test_regression_scores_are_in_the_targets_units_however_large_its_mean():
    random = np.random.default_rng(0)
    outputs = random.normal(size=500)
    labels = 1e9 + 3 * outputs + random.normal(size=500)
    found = score(Target("y", "regression", mean=1e9, deviation=3), outputs, labels)
    assert found["rmse"] == pytest.approx(metrics.root_mean_squared_error(labels, 1e9 + 3 * outputs))
    assert found["r2"] == pytest.approx(metrics.r2_score(labels, 1e9 + 3 * outputs))
