"""The commands as functions: their arguments, their results, and a network of the user's own."""

import json
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import EntryPoint
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import yaml

import cluster
import t2g as library
from data_pipeline import InputError
from tests.cluster.api import own_networks

pytestmark = pytest.mark.usefixtures("one_worker_in_process")


@pytest.fixture(scope="module")
def run(train_on_clicks, one_worker_in_process):
    return train_on_clicks(class_weight={1: 2}, header=True)


def test_a_result_has_the_keys_of_the_commands_json_as_attributes(t2g, run):
    printed = t2g("evaluate", run.run, "--json").json
    scores = cluster.evaluate(Path(run.run))
    assert json.loads(json.dumps(scores)) == printed == pickle.loads(pickle.dumps(scores))
    assert (scores.auc, scores.thresholds[0].rule) == (printed["auc"], printed["thresholds"][0]["rule"])
    assert run.state == "finished" and run.test.auc == scores.auc and scores.rmse is None
    with pytest.raises(AttributeError, match="It has rows"):
        _ = scores.auk


def test_keywords_and_a_frames_categorical_types_reach_the_configuration(run):
    config = yaml.safe_load(Path(run.run, "config.yaml").read_text())
    assert (config["categorical"], config["class_weight"], config["fractions"]) == (["site"], ["1=2"], [6, 2, 2])
    assert Path(*config["source"]).is_relative_to(run.run) and len(pd.read_parquet(*config["source"])) == 6000


def test_predictions_come_back_in_the_library_that_the_rows_came_in(t2g, run, clicks_frame, tmp_path):
    rows = clicks_frame[:50].astype({"site": int})
    rows.to_csv(tmp_path / "new.csv", index=False)
    t2g("predict", run.run, tmp_path / "new.csv", "--out", tmp_path / "p.csv")
    expected = pd.read_csv(tmp_path / "p.csv").prediction.to_numpy()
    for frame in (rows, pl.DataFrame(rows), pa.table(rows)):
        found = cluster.predict(run.run, frame).predictions
        assert type(found) is type(frame) and np.asarray(found["prediction"]) == pytest.approx(expected)
    assert cluster.predict(run.run, rows).predictions.index.equals(rows.index)
    written = cluster.predict(run.run, [rows, tmp_path / "new.csv"], out=tmp_path / "both.parquet", keep="user")
    assert written.rows == 100 and list(pd.read_parquet(written.out)) == ["user", "prediction"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"target": "clickd"}, "the data frame has no column 'clickd'. Did you mean 'clicked'"),
        ({"target": "clicked", "worker": 2}, "Did you mean 'workers'"),
        ({"target": "clicked", "epochs": 2.5}, "a whole number"),
        ({"target": "clicked", "valid": np.zeros((3, 3))}, "paths or data frames"),
        ({"target": "clicked", "test": {"x": [1]}}, "was given a dict"),
        ({"target": "clicked", "test": pl.LazyFrame({"x": [1]})}, "LazyFrame"),
        ({"target": "clicked", "test": pd.DataFrame([[1, 2]], columns=["a", "a"])}, "duplicate column"),
        ({"target": "clicked", "model": "absent.module:Net"}, "cannot be imported"),
        ({"target": "clicked", "model": "pathlib:Path"}, "not a subclass"),
        ({"target": "clicked", "model": "__main__:Net"}, "Put the class in a module"),
    ],
)
def test_a_call_that_is_refused_leaves_nothing_behind(clicks_frame, tmp_path, options, cause):
    with pytest.raises(InputError, match=cause):
        cluster.train(clicks_frame, out=tmp_path / "run", **options)
    assert not list(tmp_path.iterdir())


def test_a_folder_in_use_is_left_as_it_was(run, clicks_frame):
    before = sorted(Path(run.run).rglob("*"))
    with pytest.raises(InputError, match="in use"):
        cluster.train(clicks_frame[:500], target="clicked", out=run.run)
    assert sorted(Path(run.run).rglob("*")) == before


def test_the_result_of_train_stands_for_its_folder(t2g, run):
    assert cluster.evaluate(run).auc == run.test.auc and cluster.load(run).n_features_in_ == 2
    assert cluster.compare(run, run).runs == t2g("compare", run.run, "--json", run.run).json["runs"] == [run.run] * 2
    for other in (None, [run, run]):
        with pytest.raises(InputError, match="takes one run"):
            cluster.evaluate(other)


def test_a_model_that_is_not_the_runs_own_is_named(run):
    assert cluster.evaluate(run.run, model="lr").warnings == []
    assert "--model fm has no effect" in cluster.resume(run.run, model="fm").warnings[0]["message"]


def test_a_thread_of_a_pipeline_can_train_on_several_workers(train_on_clicks):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(train_on_clicks, workers=2, max_steps=2).result().workers == 2


def test_a_users_network_trains_alike_on_two_workers_and_resumes_once_it_is_named(t2g, train_on_clicks, tmp_path):
    name = "tests.cluster.api.own_networks:Gated"
    one = train_on_clicks(model=own_networks.Gated)
    two = train_on_clicks(model=name, workers=2)
    assert one.test.auc > 0.75 and two.test.logloss == pytest.approx(one.test.logloss, abs=1e-4)

    for command in (["resume", "--max-steps", 45], ["evaluate"], ["explain"], ["export", "--out", tmp_path / "e"]):
        refused = t2g(command[0], one.run, *command[1:])
        assert refused.status == 2 and f"--model {name}" in refused.err
    with pytest.raises(InputError, match="never imports code"):
        library.load(one.run)
    assert t2g("status", one.run, "--json").json["state"] == "finished"
    assert t2g("resume", one.run, "--max-steps", 45, "--model", name, "--json").json["step"] == 45
    assert cluster.evaluate(one.run, model=own_networks.Gated).auc > 0.75
    assert isinstance(library.load(one.run, model=name).network_, own_networks.Gated)


def test_a_users_loss_is_what_training_minimises_and_validation_reports(train_on_clicks, clicks_frame):
    model = own_networks.UpperQuantile
    run = train_on_clicks(model=model, target="x", weight=None, max_steps=100, validate_every=25, hidden=0)
    rows = pd.read_csv(f"{run.run}/test_predictions.csv")
    errors = rows.target - rows.prediction
    assert (errors < 0).mean() == pytest.approx(0.9, abs=0.04)
    assert run.test.loss == pytest.approx(np.maximum(0.9 * errors, -0.1 * errors).mean())


def test_a_run_imports_nothing_until_its_class_is_named_or_installed(t2g, train_on_clicks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each])
    Path("my_gate.py").write_text(Path(own_networks.__file__).read_text())
    run = train_on_clicks(model="my_gate:Gated", max_steps=2)
    del sys.modules["my_gate"]
    assert t2g("evaluate", run.run).status == t2g("evaluate", run.run, "--model", "my_gate:Other").status == 2
    assert "my_gate" not in sys.modules

    entry = EntryPoint("gate", "my_gate:Gated", "table2graph.networks")
    monkeypatch.setattr("t2g.own_models.installed_networks", lambda: {entry.name: entry.value})
    assert t2g("evaluate", run.run, "--json").json["auc"] == run.test.auc
    assert train_on_clicks(model="gate", max_steps=2).test.auc == run.test.auc


def test_a_logger_gets_metrics_while_the_run_goes(train_on_clicks, monkeypatch):
    monkeypatch.setattr("cluster.runs.tracking.SECONDS_BETWEEN_SENDS", 0.01)
    run = train_on_clicks(model=own_networks.WaitingForLogger, logger=f"{own_networks.__name__}.ListLogger")
    logged = own_networks.ListLogger.calls
    steps = pd.read_csv(f"{run.run}/metrics.csv").step.tolist()
    assert [step for step, _ in logged[:-2]] == steps
    assert logged[-2][1]["test_pr_auc"] == run.test.pr_auc and logged[-1] == "success"
