import os
import subprocess

import numpy as np
import pytest
import torch
from sklearn.metrics import accuracy_score, log_loss, r2_score, roc_auc_score, root_mean_squared_error

from cluster.options import TrainOptions
from tests.processes import COMMAND, record
from tests.runs import evaluated, flat
from tests.tables import floats, mixed_table, read_csv, write_csv

pytestmark = pytest.mark.usefixtures("one_worker_in_process")


def test_a_run_reports_the_scores_of_its_test_predictions(t2g, mixed_run, mixed_csv):
    run, saved = record(mixed_run), read_csv(mixed_run / "test_predictions.csv")
    assert run["state"] == "finished" and 0 < run["checkpoint_step"] <= run["step"] and run["rows_per_second"] > 0
    labels = np.array(read_csv(mixed_csv)["bought"])[np.array(saved["row"], int)]
    assert list(labels) == saved["target"]
    chances = np.array(saved["prediction"], float)
    assert run["test"]["auc"] == pytest.approx(roc_auc_score(labels, chances), abs=1e-4) and run["test"]["auc"] > 0.9
    assert run["test"]["logloss"] == pytest.approx(log_loss(labels, chances), abs=1e-6)
    assert flat(evaluated(t2g("evaluate", mixed_run, "--json"))) == pytest.approx(flat(run["test"]))


def test_a_run_logs_to_csv_and_tensorboard_and_finds_the_interacting_pair(mixed_run):
    metrics = read_csv(mixed_run / "metrics.csv")
    losses = [float(loss) for loss in metrics["valid_loss"] if loss]
    assert len(losses) >= 8 and min(losses) == pytest.approx(record(mixed_run)["valid"]["logloss"], abs=1e-6)
    (events,) = (mixed_run / "tensorboard").glob("events.*")
    assert b"valid_auc" in events.read_bytes()
    graph = read_csv(mixed_run / "graph.csv")
    assert ("age", "city") in list(zip(graph["left"], graph["right"], strict=True))[:2]


def test_a_runs_configuration_repeats_it(t2g, mixed_run, tmp_path):
    assert (
        t2g("train", "--config", mixed_run / "config.yaml", "--out", tmp_path / "again", "--json").json["workers"] == 2
    )
    for name in ("config.yaml", "test_predictions.csv"):
        assert (tmp_path / "again" / name).read_bytes() == (mixed_run / name).read_bytes()


def test_regression_is_scored_and_predicted_in_the_targets_units(t2g, mixed_csv, tmp_path):
    run, new = tmp_path / "run", write_csv(tmp_path / "new.csv", mixed_table(500, seed=1))
    flags = ["--target", "spend", "--ignore", "bought,tier", "--epochs", 10]
    assert "R2" in t2g("train", mixed_csv, *flags, "--out", run).out
    t2g("predict", run, new, "--out", tmp_path / "p.csv")
    pair = floats(new, "spend"), floats(tmp_path / "p.csv")
    scores = t2g("evaluate", run, new, "--json").json
    assert scores["rows"] == 500 and scores["r2"] == pytest.approx(r2_score(*pair), abs=1e-4) and scores["r2"] > 0.85
    assert scores["rmse"] == pytest.approx(root_mean_squared_error(*pair), rel=1e-3)


def test_classes_come_back_under_the_users_own_labels(t2g, tmp_path):
    # Sorted as text, as numbers or by frequency, these labels come in three different orders.
    table, names = mixed_table(2000), {"low": "10", "mid": "9", "top": "007"}
    source = write_csv(tmp_path / "t.csv", table | {"tier": [names[tier] for tier in table["tier"]]})
    flags = ["--target", "tier", "--task", "multiclass", "--ignore", "bought,spend", "--epochs", 15, "--device", "cpu"]
    assert t2g("train", source, *flags, "--out", tmp_path / "run").status == 0
    t2g("predict", tmp_path / "run", source, "--out", tmp_path / "p.csv", "--keep", "tier")
    written, labels = read_csv(tmp_path / "p.csv"), sorted(names.values())
    chances = np.array([written[f"probability_{label}"] for label in labels], float).T
    assert written["prediction"] == [labels[i] for i in chances.argmax(axis=1)]
    scores = t2g("evaluate", tmp_path / "run", source, "--json").json
    assert scores["accuracy"] == pytest.approx(accuracy_score(written["tier"], written["prediction"]))
    assert scores["logloss"] == pytest.approx(log_loss(written["tier"], chances), abs=1e-5) and scores["accuracy"] > 0.8


def test_training_stops_early_on_noise_and_keeps_the_best_model(t2g, tmp_path):
    random = np.random.default_rng(0)
    table = {f"x{i}": random.normal(size=600) for i in range(20)} | {"y": random.integers(2, size=600)}
    flags = ["--target", "y", "--epochs", 500, "--validate-every", 4, "--patience", 3, "--no-refit", "--json"]
    source = write_csv(tmp_path / "train.csv", {name: column[:400] for name, column in table.items()})
    valid = write_csv(tmp_path / "valid.csv", {name: column[400:] for name, column in table.items()})
    run = t2g("train", source, "--valid", valid, *flags, "--out", tmp_path / "run").json
    assert run["best_step"] < 50 and run["step"] == 200
    kept = t2g("evaluate", tmp_path / "run", valid, "--json").json
    assert kept["logloss"] == pytest.approx(run["valid"]["logloss"], abs=1e-6)


def test_a_loss_that_is_not_finite_stops_every_worker_with_a_message(t2g, mixed_dataset, tmp_path):
    flags = ["--learning-rate", "1e30", "--workers", 2, "--device", "cpu"]
    outcome = t2g("train", mixed_dataset.folder, *flags, "--out", tmp_path / "run")
    assert outcome.status == 1 and "no longer finite at step" in outcome.err and "Traceback" not in outcome.err
    assert record(tmp_path / "run")["state"] == "failed"


def test_a_dataset_trains_and_is_evaluated_without_polars_or_ray(mixed_dataset, tmp_path):
    for name in ("polars", "ray"):
        (tmp_path / f"{name}.py").write_text("raise ModuleNotFoundError")
    run, environment = tmp_path / "run", os.environ | {"PYTHONPATH": str(tmp_path)}
    train = ["train", mixed_dataset.folder, "--max-steps", "7", "--precision", "bf16", "--device", "cpu", "--out", run]
    for arguments in (train, ["evaluate", run]):
        subprocess.run([*COMMAND, *arguments], env=environment, check=True)
    assert (record(run)["step"], record(run)["precision"]) == (7, "bf16")


@pytest.mark.parametrize("rows", [40, 4000, 800_000, 36_000_000])
def test_the_defaults_give_any_table_enough_steps_and_validations(rows):
    options = TrainOptions().for_table({"train": rows, "valid": rows // 8})
    assert 40 <= options.steps(rows) <= 20_000 and options.steps(rows) // options.validate_every >= 8


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("precision", ["32", "bf16"])
def test_gpus_train_as_well_as_cpus(t2g, mixed_dataset, mixed_run, tmp_path, precision):
    flags = ["--device", "gpu", "--workers", torch.cuda.device_count(), "--precision", precision, "--epochs", 8]
    run = t2g("train", mixed_dataset.folder, *flags, "--out", tmp_path / "run", "--json").json
    assert run["device"] == "gpu" and run["test"]["auc"] == pytest.approx(record(mixed_run)["test"]["auc"], abs=0.01)


def test_a_baseline_trains_with_weights_on_two_workers_and_resumes(t2g, tmp_path):
    random = np.random.default_rng(0)
    group, bought = random.choice(["a", "b"], 3000), random.integers(2, size=3000)
    table = {"group": group, "w": np.where((group == "a") & (bought == 1), "0,4", "0,1"), "bought": bought}
    flags = ["--target", "bought", "--weight", "W", "--class-weight", "1=3", "--model", "deepfm", "--device", "cpu"]
    source, run = write_csv(tmp_path / "t.csv", table, delimiter=";"), tmp_path / "run"
    assert t2g("train", source, *flags, "--workers", 2, "--epochs", 4, "--out", run).status == 0
    assert t2g("resume", run, "--epochs", 8, "--workers", 1, "--json").json["step"] == 80
    t2g("predict", run, write_csv(tmp_path / "new.csv", {"group": ["a", "b"]}), "--out", tmp_path / "p.csv")
    assert floats(tmp_path / "p.csv") == pytest.approx([0.8, 0.5], abs=0.07)
