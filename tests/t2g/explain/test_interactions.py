"""Strengths and evidence, for models given as formulas, so that the right answers are known."""

import numpy as np
import pytest

from benchmarks.functions import additive_table
from t2g import Table2GraphClassifier
from t2g.explain import probe as probing
from t2g.explain import strength
from t2g.explain.statistics import holm
from tests.t2g.explain.formulas import TARGETS, labels_of, ranking_of


def explained(model, truth, task="regression", correlation=0.0, noise=0.5, seed=0):
    random = np.random.default_rng(seed)
    x = correlation**0.5 * random.normal(size=(6000, 1)) + (1 - correlation) ** 0.5 * random.normal(size=(6000, 5))
    ranking = ranking_of(model, x.T, labels_of(truth(x.T), task, noise, random), task)
    return {pair["left"] + pair["right"]: pair for pair in ranking.pairs}, ranking.importance


def confirmed(*arguments, **options):
    return {name for name, pair in explained(*arguments, **options)[0].items() if pair["confirmed"]}


def test_strength_and_importance_are_the_deviations_of_the_terms():
    def function(x):
        return 2 * x[0] * x[1] + 0.5 * x[2] * x[3] + 3 * x[2] + np.sin(x[4])

    pairs, importance = explained(function, function)
    assert list(pairs)[:2] == ["ab", "cd"] and [name for name in pairs if pairs[name]["confirmed"]] == ["ab", "cd"]
    by_chance = 4 * 0.5 / 3000**0.5  # four standard errors of a product in the noise
    assert [pair["strength"] for pair in pairs.values()] == pytest.approx([2, 0.5, *[0] * 8], rel=0.08, abs=by_chance)
    assert [importance[name] for name in "acd"] == pytest.approx([2, 9.25**0.5, 0.5], rel=0.08)


def test_a_faint_real_pair_outranks_a_larger_error_of_the_model():
    def truth(x):
        return 2 * x[0] * x[1] + 0.01 * x[2] * x[3]

    pairs, _ = explained(lambda x: truth(x) + 0.03 * x[0] * x[4], truth, noise=0.01)
    assert list(pairs)[:2] == ["ab", "cd"] and pairs["cd"]["strength"] == pytest.approx(0.01, rel=0.3)


@pytest.mark.parametrize("task", ["regression", "binary"])
def test_the_interval_of_a_pair_covers_its_true_strength_beside_another_strong_pair(task):
    def function(x):
        return 0.8 * np.sign(x[0] * x[1]) + 1.5 * np.sign(x[2] * x[3])

    found = [explained(function, function, task, seed=seed)[0]["ab"] for seed in range(10)]
    assert sum(pair["strength_low"] < 0.8 < pair["strength_high"] for pair in found) >= 8
    assert all(pair["strength_high"] - pair["strength_low"] < 0.4 for pair in found)


def test_a_pair_that_is_not_confirmed_is_ruled_out_or_has_too_few_rows():
    pairs, _ = explained(lambda x: x[0] * x[1] + x[2] * x[3] + x[0] * x[4] / 200, lambda x: x[0] * x[1], noise=1)
    assert pairs["ab"]["strength_low"] < 1 < pairs["ab"]["strength_high"] < 1.2
    assert pairs["cd"]["ruled_out"] and pairs["cd"]["strength_high"] < 0.1
    assert pairs["ae"]["ruled_out"] is False and not pairs["ae"]["confirmed"]


@pytest.mark.parametrize("task", TARGETS)
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("model", "truth", "true_pairs"),
    [
        (lambda x: x[0] * x[1] + x[2], lambda x: x[0] ** 2 + x[2], set()),
        (lambda x: x[0] * x[1], lambda x: x[2] ** 2 - 1, set()),
        (lambda x: x[0] * x[1] / 2 + x[2] * x[1] / 2, lambda x: x[0] * x[1], {"ab"}),
        (lambda x: x[3] * x[4] + x[0] * x[1] * x[2] / 4, lambda x: x[3] * x[4] + x[0] ** 3 / 4, {"de"}),
        (lambda x: 30 * x[0] * x[1] + 5 * x[2] * x[1], lambda x: 100 * x[0] * x[1], {"ab"}),
        (lambda x: 9 * (x[0] * x[1] + x[2]), lambda x: 100 * (x[0] ** 2 + x[2] - 1), set()),
    ],
    ids=["for its own square", "for another column", "for another pair", "of three", "steep pair", "steep square"],
)
def test_a_product_that_only_stands_in_for_something_else_is_not_confirmed(model, truth, true_pairs, task, seed):
    assert confirmed(model, truth, task, correlation=0.6, noise=0.1, seed=seed) == true_pairs


@pytest.mark.parametrize("task", TARGETS)
def test_the_pairs_within_a_product_of_three_are_confirmed(task):
    assert confirmed(*[lambda x: x[0] * x[1] * x[2] + x[3]] * 2, task) == {"ab", "ac", "bc"}


def test_a_pair_that_acts_only_with_a_third_column_has_the_interval_of_that_term():
    pairs, _ = explained(*[lambda x: x[0] * x[1] * x[2]] * 2)
    assert pairs["ab"]["confirmed"] and 0.8 < pairs["ab"]["strength_low"] < pairs["ab"]["strength_high"] < 1.3


def test_holms_correction():
    assert holm([0.01, 0.04, 0.03, 0.9]) == pytest.approx([0.04, 0.09, 0.09, 0.9])


def test_a_model_trained_on_an_additive_table_has_no_confirmed_pair():
    X, y = additive_table(4500, 3, 3)
    model = Table2GraphClassifier(epochs=12).fit(X[:2500], y[:2500])
    pairs = model.interactions(X[2500:], y[2500:], groups=X["c8"][2500:])
    assert pairs[0]["p_value"] is not None and not any(pair["confirmed"] for pair in pairs)


def test_the_screen_is_the_same_with_a_sparse_graph_as_with_the_dense_one(monkeypatch):
    X = np.random.default_rng(0).normal(size=(300, 12))
    model = Table2GraphClassifier(epochs=2).fit(X, X[:, 3] * X[:, 9] > 0)
    scores = []
    for share, is_sparse in ((0, False), (2, True)):
        monkeypatch.setattr(probing, "MAX_SPARSE_SHARE", share)
        probe = probing.Probe(model.network_)
        scores.append(strength.screen(probe, model._rows(X)))
        assert probe._graph.is_sparse == is_sparse
    assert np.abs(scores[1] - scores[0]).max() < 1e-3 * scores[0].max()


def test_the_screen_finds_the_pair_where_few_can_be_measured(monkeypatch):
    X = np.random.default_rng(0).normal(size=(5000, 12))
    y = np.digitize(X[:, 3] * X[:, 9] + X[:, 0], [-0.6, 0.6])
    model = Table2GraphClassifier(model="dcn-v2", epochs=8).fit(X[:3500], y[:3500])
    monkeypatch.setattr(strength, "MIN_PAIRS", 3)
    monkeypatch.setattr(probing, "WORK", 1e5)
    first, *others = model.interactions(X[3500:], y[3500:])
    assert (first["left"], first["right"], first["confirmed"], len(others)) == ("x3", "x9", True, 2)
