"""The benchmark's reference models have to be right for a comparison with them to mean anything."""

import numpy as np
import pytest

from benchmarks import fhim_rivals
from benchmarks.simulations import simulate

GROUPS = [[0, 1, 2], [3, 4, 5]]


def hierarchical(linear, matrix):
    return np.maximum(np.abs(linear), np.abs(matrix).sum(axis=1)).sum() + np.abs(matrix).sum() / 2


def trace_norm(linear, matrix):
    return np.linalg.norm(matrix, "nuc") + 0.5**0.5 * np.linalg.norm(linear[GROUPS], axis=1).sum()


@pytest.mark.parametrize(
    ("prox", "penalty"),
    [(fhim_rivals.hierarchical_prox, hierarchical), (fhim_rivals.trace_norm_prox(GROUPS), trace_norm)],
)
def test_no_small_move_lowers_a_rivals_objective(prox, penalty, monkeypatch):
    monkeypatch.setattr(fhim_rivals, "TOLERANCE", 1e-8)
    X, y, _, _ = simulate(200, 8, rank=1)
    X = X[:, :6]
    weights = fhim_rivals.solve(X, y, prox, 0.02, np.zeros((8, 6)))

    def objective(weights):
        return fhim_rivals.loss_of(X, y, weights)[0] + 0.02 * penalty(weights[-2], weights[:-2])

    random = np.random.default_rng(0)
    moves = 1e-4 * random.normal(size=(1000, 8, 6)) * (random.random((1000, 8, 6)) < 0.05)
    assert weights[:-2].any() and min(map(objective, weights + moves)) > objective(weights) - 1e-10
