"""The piecewise-linear embedding, the bounds and the blend."""

import numpy as np
import pandas as pd
import pytest
import torch

from t2g import Table2GraphClassifier, Table2GraphRegressor
from t2g.model.embedding import RAMP_HEIGHT, PiecewiseLinearEmbedding


def test_the_embedding_is_linear_between_knots_and_flat_outside_them():
    embedding = PiecewiseLinearEmbedding(columns=1, width=1, intervals=4)
    embedding.knots[0] = torch.tensor([-1.0, 0, 0, 0.5, 2])
    embedding.weights.data[0, :, 0] = torch.tensor([2.0, 99, -4, 6])
    numbers = torch.linspace(-3, 3, 61)
    expected = RAMP_HEIGHT * (np.interp(numbers, [-1, 0, 0.5, 2], [0, 2, -2, 4]) - 2)
    assert embedding(numbers.view(1, 1, -1, 1), torch.float32).flatten().tolist() == pytest.approx(expected, abs=1e-6)


@pytest.fixture(scope="module")
def houses():
    random = np.random.default_rng(0)
    X = pd.DataFrame(random.uniform(50, 250, (800, 3)), columns=["floor", "cellar", "garden"])
    return X, X.sum(axis=1) + 10 * random.normal(size=800)


def test_an_outsized_row_is_predicted_within_the_training_labels_unless_extrapolation_is_asked_for(houses):
    X, y = houses
    outsized = X[:1] * 0 + 600
    bounded, free = (Table2GraphRegressor(epochs=10, extrapolate=each).fit(X, y) for each in (False, True))
    assert y.quantile(0.99) < bounded.predict(outsized)[0] < 1.05 * y.max() < 1.5 * y.max() < free.predict(outsized)[0]
    assert bounded.score(X, y) == pytest.approx(free.score(X, y), abs=0.005)


def test_validation_leans_on_the_additive_model_where_the_network_has_learned_nothing(houses):
    blended, alone = (Table2GraphRegressor(epochs=1, learning_rate=0, blend=x).fit(*houses) for x in (True, False))
    assert blended.network_.additive.share == 0.9 and blended.score(*houses) > 0.95 > 0.3 > alone.score(*houses)


def test_many_classes_get_no_blend(houses):
    X, y = houses
    assert Table2GraphClassifier(epochs=1).fit(X, pd.qcut(y, 40, labels=False)).network_.additive is None
