from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn import metrics

from benchmarks import certainty
from data_pipeline.dataset.schema import Target
from data_pipeline.randomness import bits
from t2g.metrics.definitions import METRICS, Metric, merit, metric_names
from t2g.metrics.group_auc import GroupAuc
from t2g.metrics.scores import Scores, plain_scores
from t2g.tasks import LogRegression

BINARY = Target("y", "binary", ("0", "1"))
COUNTS = LogRegression("y", "regression", mean=4, deviation=3, weight="w", power=1.0)


def score(target, outputs, labels, *extras, **settings):
    scores = Scores(target, **settings)
    columns = [torch.tensor(each) for each in (outputs.reshape(-1, target.outputs), labels * 1.0, *extras)]
    for rows in np.split(np.arange(len(labels)), [0, 3, len(labels) // 2]):
        scores.update(*(each[rows] for each in columns))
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
    falling = {name.removeprefix("weighted_") for name in (*METRICS, "loss") if merit(0.6, name) < merit(0.5, name)}
    assert falling == {"logloss", "normalized_entropy", "rmse", "mae", "loss", "deviance", "interval_width"}


def test_an_entry_in_the_table_is_all_that_a_new_metric_needs(monkeypatch):
    gini = Metric(
        name="gini",
        label="Gini",
        tasks=("binary",),
        higher_is_better=True,
        compute=lambda totals: 2 * totals.auc() - 1,
    )
    monkeypatch.setitem(METRICS, "gini", gini)
    assert score(BINARY, np.arange(8.0), np.array([0, 0, 0, 1, 0, 1, 1, 1]))["gini"] == 0.875
    assert metric_names("binary")[-1] == "gini"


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


def brute_group_auc(groups, labels, logits, weights):
    mixed = [rows for group in np.unique(groups) if len(set(labels[(rows := groups == group) & (weights > 0)])) == 2]
    aucs = [metrics.roc_auc_score(labels[rows], logits[rows], sample_weight=weights[rows]) for rows in mixed]
    return np.average(aucs, weights=[weights[rows].sum() for rows in mixed]), len(mixed)


def click_rows(rows, seed=0):
    """Logits with ties, labels of which a tenth are positive, weights of which some are 0, and groups."""
    random = np.random.default_rng(seed)
    logits = (1.5 * random.normal(size=rows) - 3).round(2)
    labels = (random.random(rows) < expit(logits + 0.2)).astype(float)
    return logits, labels, random.choice([0, 0.5, 1, 7], rows), bits(random.zipf(1.5, rows) % 60).view(np.int64)


def test_weighted_scores_of_two_classes_agree_with_scikit_learn_and_the_others_count_each_row_once():
    logits, labels, weights, groups = click_rows(5000)
    found = score(replace(BINARY, weight="w", group="g"), logits, labels, weights, groups)
    chances, by_weight = expit(logits), {"sample_weight": weights}
    share = np.average(labels, weights=weights)
    logloss = metrics.log_loss(labels, chances, **by_weight)
    expected = {
        "auc": metrics.roc_auc_score(labels, logits),
        "logloss": metrics.log_loss(labels, chances),
        "weighted_auc": metrics.roc_auc_score(labels, logits, **by_weight),
        "weighted_logloss": logloss,
        "pr_auc": metrics.average_precision_score(labels, logits, **by_weight),
        "normalized_entropy": logloss / metrics.log_loss(labels, np.full(5000, share), **by_weight),
        "calibration": np.average(chances, weights=weights) / share,
    }
    expected["group_auc"], expected["groups"] = brute_group_auc(groups, labels, logits, weights)
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("target", [Target("y", "regression", mean=4, deviation=3, weight="w"), COUNTS])
def test_weighted_regression_scores_agree_with_scikit_learn(target):
    random = np.random.default_rng(0)
    outputs, labels, weights = random.normal(size=500), random.poisson(4, 500), random.random(500)
    found = score(target, outputs, labels, weights)
    pair, by_weight = (labels, target.restore(outputs)), {"sample_weight": weights}
    assert found["mae"] == pytest.approx(metrics.mean_absolute_error(*pair, **by_weight))
    assert found["weighted_rmse"] == pytest.approx(metrics.root_mean_squared_error(*pair, **by_weight))
    assert found["weighted_r2"] == pytest.approx(metrics.r2_score(*pair, **by_weight))
    assert found["r2"] == pytest.approx(metrics.r2_score(*pair))


@pytest.mark.parametrize("most_cells", [50, 400])
def test_group_auc_is_the_same_when_its_rows_outgrow_memory(monkeypatch, most_cells):
    monkeypatch.setattr("t2g.metrics.group_auc.MAX_CELLS", most_cells)
    logits, labels, weights, groups = click_rows(3000, seed=most_cells)
    with closing(GroupAuc()) as totals:
        for rows in np.array_split(np.arange(3000), 30):
            totals.add(groups[rows], logits[rows], labels[rows], weights[rows])
            assert totals.held_cells <= most_cells
        count, weight, weighted_auc = totals.totals().sum(axis=0)
    assert (weighted_auc / weight, count) == pytest.approx(brute_group_auc(groups, labels, logits, weights))


def test_thresholds_meet_their_rules_on_validation_rows_and_are_then_tried_on_others():
    target = replace(BINARY, counts=(900, 100), weight="w")
    logits, labels, weights, _ = click_rows(5000)
    chosen = {each["rule"]: each for each in score(target, logits, labels, weights)["thresholds"]}
    precision, recall, _ = metrics.precision_recall_curve(labels, logits, sample_weight=weights)
    best = chosen["best F1"]
    f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-9)
    assert 2 / (1 / best["precision"] + 1 / best["recall"]) == pytest.approx(f1.max())
    assert chosen["recall 80%"]["recall"] == pytest.approx(recall[recall >= 0.8].min())

    for seed in (0, 1):
        logits, labels, weights, _ = click_rows(5000, seed)
        tried = score(target, logits, labels, weights, thresholds=list(chosen.values()))["thresholds"]
        for each in tried:
            flagged = expit(logits) >= chosen[each["rule"]]["threshold"]
            assert each["precision"] == pytest.approx(metrics.precision_score(labels, flagged, sample_weight=weights))
            assert each["recall"] == pytest.approx(metrics.recall_score(labels, flagged, sample_weight=weights))
            assert seed or each == pytest.approx(chosen[each["rule"]])


def test_a_common_class_gets_no_thresholds_and_rows_without_the_rare_one_get_none_either():
    assert "thresholds" not in score(replace(BINARY, counts=(60, 40)), np.arange(9.0), np.arange(9) % 2)
    found = score(replace(BINARY, counts=(99, 1)), np.arange(9.0), np.zeros(9))
    assert found["thresholds"] == [] and found["pr_auc"] is found["calibration"] is found["normalized_entropy"] is None


def test_calibration_is_best_nearest_to_one():
    assert max([0.8, 1.05, 1.3], key=lambda value: merit(value, "calibration")) == 1.05


@pytest.mark.parametrize("power", [1.0, 1.3, 2.0])
def test_tweedies_loss_is_scikit_learns_deviance_and_its_derivatives_are_autograds(power):
    random = np.random.default_rng(0)
    target = replace(COUNTS, power=power)
    labels = random.poisson(2, 200) + 0.1 * (power == 2)
    outputs = torch.tensor(random.normal(size=(200, 1)), requires_grad=True)
    losses = target.losses(outputs, torch.tensor(labels))
    means = target.predictions(outputs).detach().numpy()
    deviance = metrics.mean_tweedie_deviance(labels, means, power=power)
    assert losses.mean().item() == pytest.approx(deviance / target.mean ** (2 - power))
    slopes, curvatures = (each[:, 0] for each in target.derivatives(outputs.detach().numpy(), labels))
    assert 2 * slopes == pytest.approx(torch.autograd.grad(losses.sum(), outputs)[0][:, 0].numpy())
    at_means = target.losses(outputs, torch.tensor(means)).sum()
    (first,) = torch.autograd.grad(at_means, outputs, create_graph=True)
    assert 2 * curvatures == pytest.approx(torch.autograd.grad(first.sum(), outputs)[0][:, 0].numpy())


@pytest.mark.parametrize(("task", "has_groups"), [("binary", False), ("regression", True)])
def test_the_intervals_of_scores_cover_the_truth_about_as_often_as_they_say(task, has_groups, monkeypatch):
    monkeypatch.setattr(certainty, "TRUE_ROWS", 400_000)
    shares = certainty.coverage(task, 1000, has_groups, tables=60)
    assert len(shares) >= 3 and 0.87 < np.mean(list(shares.values())) < 0.995
