"""Ray's processes find a family from another package too."""

import pytest

pytest.importorskip("ray")


def test_a_family_in_one_file_sweeps_its_own_grid(t2g_with_toy, linear_dataset, tmp_path):
    flags = ["--model", "toy", "--max-steps", 50, "--asha", "--concurrent", 1]
    sweep = t2g_with_toy("sweep", linear_dataset, *flags, "--out", tmp_path / "sweep")
    assert [trial["params"] for trial in sweep["trials"]] == [{"step_size": 0.001}, {"step_size": 0.1}]
    assert sweep["best_trial"] == 1
    assert sweep["test"]["r2"] > 0.99
    assert (tmp_path / "sweep/report.html").exists()
