"""Run folders that are made without training, and the scores of a run."""

import shutil
from dataclasses import replace

import numpy as np

from cluster.run_folder import RunRecord
from t2g import ModelOptions
from t2g.model.zoo import build_network
from t2g.model_file import save_network


def untrained_run(dataset, run, **options):
    """With random weights everywhere, so that every code and curve counts."""
    network = build_network(dataset.schema, ModelOptions(**options).for_table(1000, 4))
    for weights in network.parameters():
        weights.data += weights.data.new_tensor(np.random.default_rng(0).normal(size=weights.shape) * 0.05)
    shutil.copytree(dataset.folder, run)
    save_network(run / "model.npz", network)
    RunRecord(dataset=str(dataset.folder), fingerprint=dataset.fingerprint, state="finished").save(run)
    return run


def evaluated(outcome):
    """The JSON of `evaluate`, as `run.json` holds it."""
    return {key: value for key, value in outcome.json.items() if key not in ("warnings", "split")}


def without_last_pass(run, copy):
    """A copy without the dataset, which predicts with the model that was scored."""
    shutil.copytree(run, copy, ignore=shutil.ignore_patterns("dataset", "refit"))
    replace(RunRecord.load(run), refit_rows=None).save(copy)
    return copy


def training_state(module):
    """All that a checkpoint keeps of a module: its weights and its optimisers' state."""
    optimizers = (module.learner.dense_optimizer, module.learner.table_optimizer)
    return {"weights": module.state_dict(), "optimizers": [each.state_dict()["state"] for each in optimizers]}


def flat(scores):
    """Scores as one level of numbers, which `pytest.approx` takes."""
    ends = {(name, i): end for name, both in scores.get("intervals", {}).items() for i, end in enumerate(both)}
    return {name: value for name, value in scores.items() if name != "intervals"} | ends
