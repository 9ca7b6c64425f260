import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import is_regressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.utils.estimator_checks import parametrize_with_checks

from benchmarks.simulations import simulate, simulate_classes, simulate_products, support_f1
from data_pipeline import InputError
from fhim import GroupFHIMClassifier, GroupFHIMClassifierCV, GroupFHIMRegressor, GroupFHIMRegressorCV, estimators
from fhim.solvers import starts

WEIGHTS_AS_REPEATS = dict.fromkeys(
    ["check_sample_weight_equivalence_on_dense_data", "check_sample_weight_equivalence_on_sparse_data"],
    "they ask for equal scores to 1e-7 on 15 rows, where rounding decides how far a non-convex fit goes",
)


@parametrize_with_checks(
    [
        GroupFHIMClassifier(),
        GroupFHIMRegressor(),
        GroupFHIMClassifierCV(cv=2, max_rank=1),
        GroupFHIMRegressorCV(cv=2, max_rank=1),
    ],
    expected_failed_checks=lambda estimator: WEIGHTS_AS_REPEATS if is_regressor(estimator) else {},
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("setting", "model"),
    [
        ({"rank": 3}, GroupFHIMClassifierCV(cv=3)),
        ({"rank": 2, "awkward": True}, GroupFHIMClassifier()),
        ({"rank": 2, "overlap": True}, GroupFHIMClassifier(loss="hinge")),
        ({"rank": 0}, GroupFHIMClassifierCV(cv=3)),
    ],
)
def test_the_true_groups_and_rank_are_found(setting, model):
    X, y, groups, truth = simulate(3000, seed=3, **setting)
    model.set_params(groups=groups).fit(X[:800], y[:800])
    assert roc_auc_score(y[800:], model.decision_function(X[800:])) > 0.97
    matrix = model.interaction_matrix()
    assert support_f1(matrix, truth) > 0.85 and model.rank_ == setting["rank"]
    assert (model.signs_ < 0).sum() == ("awkward" in setting)
    explicit = model.intercept_ + X @ model.coef_ + np.einsum("ni,ij,nj->n", X, matrix, X, optimize=True)
    assert model.decision_function(X) == pytest.approx(explicit, abs=1e-6) and not matrix.diagonal().any()


@pytest.mark.parametrize("rank", [0, 2])
def test_many_classes_share_the_true_factors_and_linear_logits_need_none(rank):
    X, y, groups, truth = simulate_classes(3000, 40, rank, seed=3)
    names = np.array(["d", "c", "b", "a"])[y]
    model = GroupFHIMClassifier(groups).fit(X[:1500], names[:1500], eval_set=(X[1500:2000], names[1500:2000]))
    matrices = model.interaction_matrix()
    assert model.rank_ == rank and support_f1(matrices[::-1], truth) > 0.9
    assert np.linalg.norm(matrices[::-1] - truth) <= 0.4 * np.linalg.norm(truth)
    explicit = model.intercept_ + X @ model.coef_.T + np.einsum("ni,cij,nj->nc", X, matrices, X, optimize=True)
    assert model.decision_function(X) == pytest.approx(explicit) and model.score(X[2000:], names[2000:]) > 0.55


def test_asymmetric_factors_leave_out_the_products_within_groups():
    X, y, groups, truth = simulate_products(2000, 40, rank=2, seed=3)
    model = GroupFHIMClassifier(groups, asymmetric=True).fit(X[:600], y[:600])
    matrix = model.interaction_matrix()
    assert support_f1(matrix, truth) == 1 and model.score(X[600:], y[600:]) > 0.92
    assert (model.factors_.T * model.signs_) @ model.factors_ * (1 - np.eye(40)) == pytest.approx(matrix)


@pytest.mark.parametrize("seed", [4, 9])
def test_with_more_columns_than_rows_a_factor_that_the_folds_miss_is_kept_and_one_of_noise_is_not(seed):
    X, y, groups, truth = simulate(2100, 250, rank=1, seed=seed)
    model = GroupFHIMClassifierCV(groups).fit(X[:100], y[:100])
    assert support_f1(model.interaction_matrix(), truth) == 1 and model.score(X[100:], y[100:]) > 0.8
    assert any(point["fixed_groups_loss"] for point in model.path_)
    assert model.fit(X[:100], y[100:200]).rank_ == 0


def test_a_single_split_chooses_the_penalties_and_all_rows_are_fitted():
    X, y, groups, _ = simulate(600, 20, rank=1, seed=3)
    settings = {"reweights": 0, "max_rank": 0, "tolerance": 1e-5}
    searched = GroupFHIMClassifierCV(groups, cv=[(np.arange(400), np.arange(400, 600))], **settings).fit(X, y)
    direct = GroupFHIMClassifier(groups, lambda_linear=searched.lambda_linear_, **settings).fit(X, y)
    assert searched.coef_ == pytest.approx(direct.coef_, abs=1e-4) and direct.coef_.any()


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
def test_an_interaction_along_a_weak_direction_of_correlated_groups_is_found(layout, monkeypatch):
    monkeypatch.setattr(estimators, "_quickest_form", lambda X: X)
    random = np.random.default_rng(0)
    own = random.normal(size=(600, 4, 8))
    X = (own + 1.5 * random.normal(size=(600, 4, 1))).reshape(600, 32)
    contrasts = own @ np.tile([1, -1], 4) / 8**0.5
    y = 0.6 * contrasts[:, 1] * contrasts[:, 3] + random.normal(size=600)
    model = GroupFHIMRegressor(np.arange(32).reshape(4, 8), lambda_factors=0.01, max_rank=1).fit(layout(X), y)
    assert [(pair["left"], pair["right"]) for pair in model.pairs_] == [(1, 3)]


def test_the_papers_algorithm_predicts_with_positive_factors():
    X, y, groups, _ = simulate(2000, rank=1, seed=3)
    model = GroupFHIMClassifier(groups, solver="paper").fit(X[:800], y[:800])
    assert model.score(X[800:], y[800:]) > 0.85 and set(model.signs_) == {1}


def test_pairs_that_are_kept_between_costly_scans_lead_to_the_same_groups(monkeypatch):
    X, y, groups, truth = simulate(800, seed=3)
    monkeypatch.setattr(starts, "CHEAP_SCAN", 0)
    assert support_f1(GroupFHIMClassifier(groups).fit(X, y).interaction_matrix(), truth) > 0.85


def product_table():
    random = np.random.default_rng(0)
    X = pd.DataFrame(random.normal(2, 1, (600, 6)) * (random.random((600, 6)) < 0.5), columns=list("abcdef"))
    return X, 1000 + 50 * X["a"] - 80 * X["b"] * X["d"] + random.normal(size=600)


def test_a_regression_is_in_the_users_own_units_on_dense_and_sparse_input():
    X, y = product_table()
    dense = GroupFHIMRegressorCV({"first": ["a", "B", "absent"], "second": [3]}).fit(X, y)
    assert 2 * dense.interaction_matrix()[1, 3] == pytest.approx(-80, rel=0.01)
    assert dense.coef_ == pytest.approx([50, 0, 0, 0, 0, 0], abs=0.5) and list(dense.groups_) == [
        "first",
        "second",
        "c",
        "e",
        "f",
    ]
    assert [(pair["left"], pair["right"]) for pair in dense.pairs_] == [("first", "second")]
    wide = sparse.hstack([sparse.coo_matrix(X), sparse.random(600, 60, 0.05, random_state=0)])
    thin, thick = (GroupFHIMRegressor([[0, 1]]).fit(each, y) for each in (wide, wide.toarray()))
    assert thin.predict(wide.tocsc()) == pytest.approx(thick.predict(wide.toarray()), abs=0.1) and thin.rank_ == 1


def test_a_weight_of_two_counts_as_two_rows():
    X, y = product_table()
    weights = np.random.default_rng(0).integers(3, size=len(y))
    repeats = np.repeat(np.arange(len(y)), weights)
    weighted = GroupFHIMRegressor().fit(X, y, sample_weight=weights)
    repeated = GroupFHIMRegressor().fit(X.iloc[repeats], y.iloc[repeats])
    assert weighted.predict(X) == pytest.approx(repeated.predict(X), abs=1e-3 * y.std())


@pytest.mark.parametrize(
    ("weights", "message"), [([1, 2], "one weight a row"), (-1, "negative"), (0, "all zero"), (np.nan, "NaN")]
)
def test_bad_weights_get_a_clear_error(weights, message):
    with pytest.raises(ValueError, match=message):
        GroupFHIMRegressor().fit(*product_table(), sample_weight=weights)


def test_constant_and_duplicate_columns_are_ordinary():
    X, y = product_table()
    X = X.assign(same=X["b"], constant=0.1, zero=0.0)
    model = GroupFHIMRegressor([["a", "constant"], ["zero"]]).fit(X, y)
    assert model.score(X, y) > 0.99 and not model.coef_[-2:].any() and not model.interaction_matrix()[-2:].any()


def test_a_fit_that_does_not_converge_says_so():
    with pytest.warns(ConvergenceWarning):
        assert not GroupFHIMRegressor(max_iterations=2).fit(*product_table()).converged_


@pytest.mark.parametrize(
    ("settings", "change", "message"),
    [
        ({"groups": [[0, 6]]}, None, "holds 6, which is out of range"),
        ({"groups": [[-1]]}, None, "out of range"),
        ({"groups": [[0.5]]}, None, "0.5"),
        ({"groups": [[0], []]}, None, "group 1 is empty"),
        ({"groups": [0, 0, 1]}, None, "a list of lists"),
        ({"groups": {"g": ["x"]}}, None, "names no column"),
        ({"groups": [["a"]]}, lambda X, y: (X.to_numpy(), y), "no column names"),
        ({"lambda_linear": -1}, None, "at least 0"),
        ({"solver": "paper", "asymmetric": True}, None, "no asymmetric factors"),
        ({"solver": "paper"}, lambda X, y: (X, np.arange(len(y)) % 3), "not 3 classes"),
        ({}, lambda X, y: (X, y | True), "one class"),
        ({}, lambda X, y: (X.replace(0, np.nan), y), "NaN"),
    ],
)
def test_bad_input_gets_a_clear_error(settings, change, message):
    X, y = product_table()
    with pytest.raises(ValueError, match=message):
        GroupFHIMClassifier(**settings).fit(*(change or (lambda *same: same))(X, y > 1000))


def test_a_numeric_target_refuses_a_loss_for_classes():
    with pytest.raises(InputError, match="needs two classes"):
        GroupFHIMRegressor(loss="hinge").fit(*product_table())


@pytest.mark.parametrize("kind", [GroupFHIMRegressor, GroupFHIMRegressorCV, GroupFHIMClassifier])
def test_eval_set_holds_the_rows_that_choose_the_penalties(kind):
    random = np.random.default_rng(0)
    X = 3 + random.normal(size=(500, 4))
    y = (X[:, 0] - 3) * (X[:, 1] - 3) + random.normal(size=500)
    y = np.where(y > 0, "up", "down") if kind is GroupFHIMClassifier else y
    model = kind(max_rank=1).fit(X[:300], y[:300], eval_set=(sparse.csr_array(X[300:]), y[300:]))
    if kind is GroupFHIMClassifier:
        loss = log_loss(y[300:], model.predict_proba(X[300:]))
    else:
        loss = np.square(model.predict(X[300:]) - y[300:]).mean() / y[:300].var() / 2
    chosen = [point for point in model.path_ if point["lambda_factors"] == model.lambda_factors_]
    assert model.rank_ == 1 and any(point["valid_loss"] == pytest.approx(loss) for point in chosen)
