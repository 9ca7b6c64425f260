from itertools import permutations

import numpy as np
import pytest
import torch

from data_pipeline.dataset.schema import Feature, Schema, Target
from t2g.explain.shapley import RowInputs, Shapley, stratified_rows

SCHEMA = Schema(tuple(Feature(name, name, "number") for name in "abcd"), Target("y", "regression"))


class Formula:
    bias = torch.zeros(1)

    def __init__(self, function):
        self.function = function

    def __call__(self, codes, numbers):
        return torch.from_numpy(self.function(*numbers.numpy().T.astype(float))[:, None])


def some_rows(count, seed):
    numbers = np.random.default_rng(seed).normal(size=(count, 4)).astype(np.float32)
    return RowInputs(np.ones((count, 4), np.int32), numbers)


def brute_force(function, row, reference):
    values = np.zeros(4)
    for order in permutations(range(4)):
        mixed = reference.astype(float)
        for column in order:
            before = function(*mixed.T).mean()
            mixed[:, column] = row[column]
            values[column] += (function(*mixed.T).mean() - before) / 24
    return values


@pytest.mark.parametrize(
    ("function", "tolerance"),
    [
        (lambda a, b, c, d: 2 * a + np.sin(3 * b) + 5.0 * (c > 2.2), 1e-9),
        (lambda a, b, c, d: a + a * b + np.tanh(a + b - c), 0.25),
    ],
)
def test_contributions_are_shapley_values_and_exactly_so_without_interactions(function, tolerance):
    reference, rows = stratified_rows(SCHEMA, some_rows(5000, 0), 256), some_rows(20, 1)
    shapley = Shapley(Formula(function), SCHEMA, reference)
    found = shapley.contributions(rows)[..., 0]
    exact = np.array([brute_force(function, row, reference.numbers) for row in rows.numbers])
    assert found == pytest.approx(exact, abs=tolerance) and not found[:, 3].any()
    assert found.sum(axis=1) + shapley.base == pytest.approx(function(*rows.numbers.T.astype(float)))


def test_the_reference_has_each_columns_quantiles_and_no_row_of_the_table():
    rows = some_rows(5000, 0)
    reference = stratified_rows(SCHEMA, rows, 256).numbers
    quantiles = np.quantile(rows.numbers, (np.arange(256) + 0.5) / 256, axis=0)
    assert np.sort(reference, axis=0)[5:-5] == pytest.approx(quantiles[5:-5], abs=0.02)
    assert not set(map(tuple, reference)) & set(map(tuple, rows.numbers))


def test_a_wide_table_takes_few_calls_and_its_contributions_still_add_up():
    schema = Schema(tuple(Feature(f"x{i}", f"x{i}", "number") for i in range(500)), Target("y", "regression"))
    numbers = np.random.default_rng(0).normal(size=(256, 500)).astype(np.float32)
    rows = RowInputs(np.ones((256, 500), np.int32), numbers)
    calls = []
    shapley = Shapley(Formula(lambda *x: calls.append(len(x[0])) or 3 * x[7] + x[1] * x[2]), schema, rows)
    found = shapley.contributions(rows.take([0]))[0, :, 0]
    assert len(calls) < 50 and sum(calls) < 70_000
    assert found.sum() + shapley.base == pytest.approx(3 * numbers[0, 7] + numbers[0, 1] * numbers[0, 2], abs=1e-6)
    assert found[7] == pytest.approx(3 * (numbers[0, 7] - numbers[:, 7].mean()), abs=0.1)
    assert set(np.flatnonzero(found)) == {1, 2, 7}
