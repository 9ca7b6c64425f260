"""A winner's ties and edges, and stability selection."""

import pytest

from cluster.report.selection import stability_selection
from cluster.runs.sweep_record import SweepRecord
from cluster.sweeps import leaderboard


@pytest.mark.parametrize(("metric", "scores"), [("auc", [0.8, 0.799, 0.7]), ("logloss", [0.3, 0.301, 0.4])])
def test_a_winner_names_the_trials_within_its_noise_and_the_edges_of_its_grid(metric, scores, monkeypatch):
    monkeypatch.setattr(leaderboard, "_kept", lambda trial: {})
    grid = {"width": [8, 16, 32], "layers": [1, 2, 3], "lambda1": [0, 0.1], "model": ["mlp", "fm"], "edges": [3]}
    params = {"width": 32, "layers": 2, "lambda1": 0, "model": "mlp", "edges": 3}
    trials = [
        {"number": number, "params": params, "state": "finished", "metric": score, "spread": None}
        for number, score in enumerate(scores)
    ]
    result = {"trials": trials, "best_trial": 0, "metric": metric, "test": {"intervals": {metric: [0.5, 0.52]}}}
    found = leaderboard.judged(result, SweepRecord(fixed={}, grid=grid), None)
    assert (found["tied"], found["at_edge"]) == ([1], ["width"])


def test_stability_selection_keeps_what_nine_fits_in_ten_choose_and_gives_the_papers_bound():
    fits = [{"groups": ["a", "b" if i else "c", f"noise{i}"], "pairs": [["a", "b"]] * (i < 8)} for i in range(10)]
    found = stability_selection(fits, 45)
    assert found["groups"]["selected"] == ["a", "b"] and found["pairs"]["selected"] == []
    assert found["groups"]["false_at_most"] == pytest.approx(3**2 / (0.8 * 45))
    assert found["pairs"]["frequencies"] == [{"name": ("a", "b"), "frequency": 0.8}]
