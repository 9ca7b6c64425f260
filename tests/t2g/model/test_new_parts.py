"""A head and a task that the product does not know train under every kernel, resume and export."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import cluster
from t2g.kernels.cpu.fused_step import FusedBackend
from t2g.kernels.gpu.replayed_step import TritonBackend
from t2g.kernels.reference import TorchBackend
from t2g.own_models import naming
from tests.kernels.problems import HAS_GPU, assert_close, problem
from tests.processes import record

MODELS = ["tests.t2g.model.gated_head:GatedHead", "tests.t2g.model.root_task:RootNetwork"]
BACKENDS = {"fused": FusedBackend, "triton": TritonBackend}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("backend", ["triton"] if HAS_GPU else BACKENDS)
def test_their_steps_are_those_of_plain_pytorch(model, backend):
    with naming([model]):
        stand_in = problem("regression", rows=40, graphs=1, hidden=8, knots=4, model=model)
        found, expected = (stand_in.changes(stand_in.start(make, "32")) for make in (BACKENDS[backend], TorchBackend))
    assert all(change.any() for name, change in expected.items() if "head" in name)
    assert_close(found, expected, 5e-3)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("kernel", "steps", "workers"), [("auto", 200, 2), ("triton", 4, 1)])
def test_they_learn_resume_to_the_same_bits_and_export(tmp_path, model, kernel, steps, workers):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"x": random.random(800), "shop": random.choice(list("abc"), 800)})
    table["y"] = (1 + 3 * table.x * (table.shop == "a")) ** 2
    table.to_csv(tmp_path / "t.csv", index=False)
    options = {"target": "y", "model": model, "kernel": kernel, "max_steps": steps, "batch_size": 64, "graphs": 1}
    options |= {"checkpoint_every": steps // 2, "refit": False, "blend": False, "workers": 1 if HAS_GPU else workers}
    run = cluster.train(tmp_path / "t.csv", out=tmp_path / "run", **options)
    assert run.kernel == ("fused" if kernel == "auto" and not HAS_GPU else "triton")
    assert kernel == "triton" or run.test.r2 > 0.95

    resumed = shutil.copytree(tmp_path / "run", tmp_path / "resumed")
    max((resumed / "checkpoints").iterdir()).unlink()
    (resumed / "run.json").write_text(json.dumps(record(resumed) | {"state": "stopped"}))
    assert cluster.resume(resumed, model=model).test == run.test

    if kernel == "auto":
        cluster.export(run, model=model, out=tmp_path / "export")
        scored = subprocess.check_output([sys.executable, tmp_path / "export/score.py", tmp_path / "t.csv"]).split()
        expected = cluster.predict(run, table, model=model).predictions.prediction
        assert list(map(float, scored[1:])) == pytest.approx(list(expected), abs=1e-3)
