import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.metrics import average_precision_score
from sklearn.utils.estimator_checks import parametrize_with_checks

import t2g as package
from data_pipeline import InputError
from t2g import Table2GraphClassifier, Table2GraphRegressor
from tests.tables import floats, mixed_table

CHECKS_OF_ACCURACY = {"check_classifiers_classes", "check_classifiers_train", "check_regressors_train"}
"""The other checks are of the interface, and need little training."""
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": (
        "Training is stochastic. A repeated row and a weighted one fall into different batches, and count differently "
        "in the columns' statistics, so the two models agree only on average."
    )
}


@parametrize_with_checks(
    [Table2GraphClassifier(epochs=2), Table2GraphRegressor(epochs=2)],
    expected_failed_checks=lambda estimator: EXPECTED_FAILURES,
)
def test_scikit_learns_checks(estimator, check):
    if check.func.__name__ in CHECKS_OF_ACCURACY:
        estimator = clone(estimator).set_params(epochs=15)
    check(estimator)


def test_pandas_polars_and_numpy_give_one_model():
    table = pd.DataFrame(mixed_table(600)).replace("", np.nan).astype({"income": float})
    X, y = table[["age", "income", "city"]], table["tier"]
    forms = [X, pl.from_pandas(X), X.to_numpy(dtype=object), X.astype({"city": "category"})]
    first, *others = (Table2GraphClassifier(epochs=15).fit(form, y) for form in forms)
    for model, form in zip(others, forms[1:], strict=True):
        assert model.predict_proba(form) == pytest.approx(first.predict_proba(X), abs=1e-6)
    assert list(first.classes_) == ["low", "mid", "top"] and first.score(X, y) > 0.7 and first.graph_.shape == (3, 3)
    assert list(first.predict(table.iloc[:, ::-1])) == list(first.predict(X))
    with pytest.raises(InputError, match="no column 'city'"):
        first.predict(X[["age", "income"]])


def test_a_finished_run_loads_in_one_call(t2g, mixed_run, mixed_csv, tmp_path):
    t2g("predict", mixed_run, mixed_csv, "--out", tmp_path / "p.csv")
    model, table = package.load(mixed_run), pd.read_csv(mixed_csv)
    assert list(model.classes_) == ["no", "yes"] and model.score(table, table["bought"]) > 0.8
    assert model.predict_proba(table)[:, 1] == pytest.approx(floats(tmp_path / "p.csv"), abs=1e-6)


def test_row_weights_move_the_prediction_to_the_weighted_mean():
    random = np.random.default_rng(0)
    X, y = random.integers(2, size=(4000, 1)), random.integers(2, size=4000)
    model = Table2GraphRegressor(epochs=10).fit(X, y, sample_weight=np.where(y & X[:, 0], 0.04, 0.01))
    assert model.predict([[0], [1]]) == pytest.approx([0.5, 0.8], abs=0.06)


@pytest.mark.parametrize("class_weight", [None, "balanced", {0: 1, 1: 10}])
def test_probabilities_of_a_rare_class_stay_calibrated(class_weight):
    random = np.random.default_rng(0)
    X = random.normal(size=(12_000, 2))
    chances = 1 / (1 + np.exp(4.5 - 1.5 * X[:, 0]))
    model = Table2GraphClassifier(epochs=4).fit(
        X, (random.random(len(X)) < chances).astype(int), class_weight=class_weight
    )
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(chances.mean(), rel=0.25)


def test_eval_set_holds_the_rows_that_pick_the_model_and_all_of_x_is_trained_on():
    table = pd.DataFrame(mixed_table(900))
    X, y, weights = table[["age", "city"]], table["bought"], np.arange(300) % 3
    held = (X[600:].iloc[:, ::-1], y[600:], weights)
    model = Table2GraphClassifier(epochs=4, best_by="pr_auc").fit(X[:600], y[:600], eval_set=[held])
    expected = average_precision_score(y[600:] == "yes", model.predict_proba(X[600:])[:, 1], sample_weight=weights)
    assert model.validation_scores_["pr_auc"] == pytest.approx(expected, abs=2e-3)  # two rows of 300 may share a bin
    assert (model.encoder_.schema.rows, model.validation_scores_["rows"]) == (600, 200)  # a third weigh nothing
    for eval_set, cause in [((X, y.replace("no", "nah")), "'nah'"), ([held, held], "one set"), (X, r"\(X, y\)")]:
        with pytest.raises(InputError, match=cause):
            model.fit(X, y, eval_set=eval_set)
