"""Ray's processes find a family from another package too."""

import os
from unittest import mock

import pytest

from tests.servers.network import closed_network
from tests.servers.ray_nodes import NORMAL_PRIORITY

pytest.importorskip("ray")


def test_a_family_in_one_file_sweeps_its_own_grid(t2g_with_toy, linear_dataset, tmp_path):
    flags = ["--model", "toy", "--max-steps", 50, "--asha", "--concurrent", 1]
    with closed_network(), mock.patch.dict(os.environ, NORMAL_PRIORITY):
        sweep = t2g_with_toy("sweep", linear_dataset, *flags, "--out", tmp_path / "sweep")
    assert [trial["params"] for trial in sweep["trials"]] == [{"step_size": 0.001}, {"step_size": 0.1}]
    assert sweep["best_trial"] == 1
    assert sweep["test"]["r2"] > 0.99
    assert (tmp_path / "sweep/report.html").exists()
