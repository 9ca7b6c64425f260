"""All of a sweep that needs no Ray."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from cluster.runs.sweep_record import SweepRecord, TrialRecord, trial_runs
from cluster.runs.tracking import SweepTracker, TrackingOptions
from cluster.sweeps.definition import Definition
from cluster.sweeps.planner import RUNGS, Planner, passes_rung
from cluster.sweeps.space import Space, SweepOptions
from tests.tables import prepared, split_rows


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--grid", "lamda1=1,2"], "Did you mean 'lambda1'"),
        (["--grid", "lambda1=1,x"], "takes a number, not 'x'"),
        (["--grid", "lambda1=-1"], "at least 0"),
        (["--grid", "lambda1"], "NAME=V1,V2"),
        (["--grid", "model=fm,forest"], "not 'forest'"),
        (["--grid", "min-count=1,2"], "prepared once"),
        (["--grid", "lambda1=1,2", "--model", "fm"], "no effect"),
        (["--range", "lambda1=1..0.1"], "LOW under HIGH"),
        (["--range", "lambda1=0..1", "--grid", "lambda1=1"], "both"),
        (["--grid", "seed=" + ",".join(map(str, range(300))), "--folds", 100], "20,000 at most"),
        (["--repeats", 2], "goes with --folds"),
        (["--folds", 3, "--valid", "later.csv"], "--valid"),
        (["--workers", 1000], "limit"),
        (["--cpus-per-worker", 1000], "cannot have"),
        (["--ignore", "absent"], "matches no column"),
        (["--logger", "os.system"], "not a Lightning logger"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_starts(t2g, mixed_csv, tmp_path, monkeypatch, flags, message):
    monkeypatch.setattr("cluster.sweeps.driver.connected", None)
    outcome = t2g("sweep", mixed_csv, "--target", "bought", *flags, "--out", tmp_path / "sweep")
    assert outcome.status == 2 and message in outcome.err and not (tmp_path / "sweep").exists()


def test_a_grid_leaves_out_what_a_model_does_not_take():
    space = Space(SweepOptions(grid=("MODEL=table2graph, fm", "lambda1=0,0.0,1e-2")), {})
    assert space.corners() == [*({"model": "table2graph", "lambda1": x} for x in (0, 0.01)), {"model": "fm"}]
    assert len(Space(SweepOptions(grid=("model=table2graph,fm", "hidden=0,8", "crosses=0,5")), {}).corners()) == 4 + 1
    assert Space(SweepOptions(), {"model": "group-fhim", "lambda_linear": 0.1}).names == ["lambda_factors"]


def test_optuna_closes_in_on_the_best_value_and_random_search_does_not():
    def distances(search):
        space, tried = Space(SweepOptions(range=("lambda1=1e-6..1", "layers=1..4"), search=search), {}), []
        for _ in range(35):
            params = space.draw(tried, seed=0)
            tried.append((params, -abs(np.log10(params["lambda1"]) + 4)))
        assert space.draw(tried[:20], seed=0) == tried[20][0] and {x["layers"] for x, _ in tried} == {1, 2, 3, 4}
        return -np.mean([score for _, score in tried[20:]])

    assert distances("optuna") < 0.8 * distances("random")


@pytest.mark.parametrize("split", ["random", "stratified"])
def test_folds_divide_all_but_the_test_rows_and_each_has_its_own_encoder(mixed_csv, split):
    options = {"target": "bought", "split": split}
    whole, *folds = (prepared(mixed_csv, **options, fold=x) for x in [(), (0, 3, 0), (1, 3, 0), (2, 3, 0), (0, 3, 1)])
    test, valid = set(split_rows(whole, "test").row), [set(split_rows(fold, "valid").row) for fold in folds]
    assert all(set(split_rows(fold, "test").row) == test for fold in folds) and valid[3] != valid[0]
    assert sorted(row for own in (test, *valid[:3]) for row in own) == list(range(3001))
    assert max(map(len, valid)) - min(map(len, valid)) <= 1
    assert all(split_rows(fold, "train").numbers[:, 0].mean() == pytest.approx(0, abs=1e-6) for fold in folds)


def test_ashas_rungs_are_filled_again_from_the_record(mixed_dataset, tmp_path):
    values = {"grid": ["seed=0,1,2,3,4"], "asha": True}
    trials = [TrialRecord(i, {"seed": i}, [{"auc": x}], [9], "finished", [x, x]) for i, x in enumerate([0.7, 0.8, 0.9])]
    SweepRecord(fixed={}, grid={}, metric="auc", trials=trials).save(tmp_path)
    planner = Planner(tmp_path, Definition([mixed_dataset.folder], values), SweepRecord.load(tmp_path), bool)
    poor, good = planner.next(), planner.next()

    def prunes(job, progress, auc):
        return planner.prunes(job, progress, [{"state": "stopped", "step": 5, "valid": {"auc": auc}, "error": None}])

    assert prunes(poor, 12, 0.81) and not prunes(good, 12, 0.95)
    assert [trial.state for trial in SweepRecord.load(tmp_path).trials[3:]] == ["pruned", "waiting"]
    assert not prunes(good, 12, 0.1), "a restarted job is not judged again at a rung that it has passed"
    assert prunes(good, 36, 0.83)
    assert [trial.rungs for trial in SweepRecord.load(tmp_path).trials[3:]] == [[0.81], [0.95, 0.83]]


def test_a_rung_is_passed_by_the_trials_that_rays_asha_lets_continue():
    asha = pytest.importorskip("ray.tune.schedulers").ASHAScheduler(
        "progress", "score", "max", max_t=100, grace_period=RUNGS[0], reduction_factor=3
    )
    scores = np.random.default_rng(0).integers(10, size=200).tolist()  # with many ties
    for number, score in enumerate(scores):
        trial = mock.Mock(trial_id=number)
        asha.on_trial_add(None, trial)
        decision = asha.on_trial_result(None, trial, {"progress": RUNGS[0], "score": score})
        assert passes_rung(score, scores[:number]) == (decision == asha.CONTINUE)


def test_a_run_is_logged_to_mlflow_and_to_another_logger(t2g, mixed_run, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "/Users/me/clicks")
    monkeypatch.chdir(tmp_path)
    mlflow, store = pytest.importorskip("mlflow"), f"sqlite:///{tmp_path}/store.db"
    other = ["--logger", "CSVLogger", "--logger-option", f"save_dir={tmp_path}", "--logger-option", "name={run}"]
    outcome = t2g("resume", mixed_run, "--mlflow", store, *other, "--json")
    client = mlflow.MlflowClient(store)
    (logged,) = client.search_runs([client.get_experiment_by_name("/Users/me/clicks").experiment_id])
    assert logged.data.metrics["test_auc"] == outcome.json["test"]["auc"] and logged.data.params["epochs"] == "8"
    assert len(client.get_metric_history(logged.info.run_id, "valid_auc")) > 3
    assert "valid_auc" in (tmp_path / "run/version_0/metrics.csv").read_text()


def test_mlflow_follows_a_running_trial_and_closes_it_as_the_trial_ends(mixed_run, tmp_path, monkeypatch):
    loggers = []

    def open_loggers(options, name, experiment):
        loggers.append(mock.Mock())
        return loggers[-1:]

    monkeypatch.setattr("cluster.runs.tracking._loggers", open_loggers)
    trials = [TrialRecord(number, {}, [None], [0], "running") for number in range(2)]
    runs = [shutil.copytree(mixed_run, trial_runs(tmp_path, trial)[0]) for trial in trials]
    whole = (mixed_run / "metrics.csv").read_text()
    lines = whole.splitlines(keepends=True)
    (runs[0] / "metrics.csv").write_text("".join(lines[:3]) + lines[3][:5])
    tracker = SweepTracker(tmp_path, TrackingOptions(mlflow="unused"))
    tracker.send(trials)
    assert loggers[0].log_metrics.call_count == 2 and not loggers[0].finalize.called

    (runs[0] / "metrics.csv").write_text(whole)
    trials[0].state = "finished"
    tracker.close(trials)
    assert loggers[0].log_metrics.call_count == len(lines) and [trial.logged for trial in trials] == [True, False]
    assert [logger.finalize.call_args.args for logger in loggers] == [("success",), ("failed",)]


def test_trials_are_ranked_by_calibration_nearest_to_one():
    values = (0.8, 1.3, 1.05)
    trials = [
        TrialRecord(i, {}, [{"calibration": value, "loss": 1}], [1], "finished") for i, value in enumerate(values)
    ]
    ranked = SweepRecord(fixed={}, grid={}, metric="calibration", trials=trials).ranked()
    assert [trial.number for trial in ranked] == [2, 0, 1]


def test_a_stored_sweep_over_an_option_under_its_former_name_opens_under_the_present_one(tmp_path):
    stored = json.loads((Path(__file__).parents[2] / "stored/sweep-v1/sweep.json").read_text())
    stored["grid"] = {"links": [2]}
    stored["fixed"] |= {"waves": 4, "range": {"links": [1, 5]}}
    stored["trials"][0]["params"] = {"links": 2}
    (tmp_path / "sweep.json").write_text(json.dumps(stored))
    record = SweepRecord.load(tmp_path)
    assert (record.grid, record.trials[0].params) == ({"edges": [2]}, {"edges": 2})
    assert (record.fixed["frequencies"], record.fixed["range"]) == (4, {"edges": [1, 5]})
