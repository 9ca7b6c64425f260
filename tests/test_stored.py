"""Each folder in stored/ holds a run or a sweep, with its dataset, in one format version. They never change."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tests.processes import record
from tests.runs import evaluated
from tests.tables import floats

STORED = Path(__file__).parent / "stored"


def each(*patterns):
    folders = sorted(folder for pattern in patterns for folder in STORED.glob(pattern))
    return pytest.mark.parametrize("stored", folders, ids=lambda x: x.name)


def assert_same_scores(found, stored, tolerance):
    """Later releases have more metrics."""
    for name, value in stored.items():
        if isinstance(value, dict):
            assert_same_scores(found[name], value, tolerance)
        else:
            assert found[name] == pytest.approx(value, abs=tolerance), name


@each("[vg]*", "schema-*", "model-*")
def test_a_stored_run_predicts_and_scores_as_it_did(t2g, stored, tmp_path):
    assert t2g("predict", stored / "run", stored / "table.csv", "--out", tmp_path / "p.csv").status == 0
    assert floats(tmp_path / "p.csv") == pytest.approx(floats(stored / "predictions.csv"), abs=1e-5)
    assert_same_scores(evaluated(t2g("evaluate", stored / "run", "--json")), record(stored / "run")["test"], 1e-5)


@each("v*")
def test_a_stored_dataset_trains_under_its_stored_configuration(t2g, stored, tmp_path):
    flags = ["--config", stored / "run/config.yaml", "--device", "cpu", "--json"]
    run = t2g("train", stored / "run/dataset", *flags, "--out", tmp_path / "run").json
    assert (run["step"], run["valid"]["rows"], run["test"]["rows"]) == (20, 12, 12)


@each("v*", "model-*")
def test_a_stored_checkpoint_resumes_to_the_stored_end(t2g, stored, tmp_path):
    run = shutil.copytree(stored / "run", tmp_path / "run")
    max((run / "checkpoints").iterdir()).unlink()
    (run / "run.json").write_text(json.dumps(record(run) | {"state": "stopped"}))
    assert "resuming from step 14" in t2g("resume", run, "--device", "cpu").err
    assert floats(run / "metrics.csv", "loss") == pytest.approx(floats(stored / "run/metrics.csv", "loss"), abs=1e-4)
    assert_same_scores(record(run)["test"], record(stored / "run")["test"], 1e-4)


@each("model-v[3-9]")
def test_a_stored_last_pass_resumes_to_the_stored_predictions(t2g, stored, tmp_path):
    run = shutil.copytree(stored / "run", tmp_path / "run")
    max((run / "refit/checkpoints").iterdir()).unlink()
    (run / "refit/model.npz").unlink()
    for folder in (run, run / "refit"):
        (folder / "run.json").write_text(json.dumps(record(folder) | {"state": "stopped"}))
    assert t2g("resume", run, "--device", "cpu").status == 0
    assert not list(run.glob("refit/checkpoints/*7.npz"))  # which a pass from the start would have written
    assert t2g("predict", run, stored / "table.csv", "--out", tmp_path / "p.csv").status == 0
    assert floats(tmp_path / "p.csv") == pytest.approx(floats(stored / "predictions.csv"), abs=1e-5)


@each("sharded-*")
def test_a_stored_sharded_run_with_crosses_predicts_as_it_did_and_resumes_to_the_stored_end(t2g, stored, tmp_path):
    run = shutil.copytree(stored / "run", tmp_path / "run")
    assert t2g("predict", run, stored / "table.csv", "--out", tmp_path / "p.csv").status == 0
    assert floats(tmp_path / "p.csv") == pytest.approx(floats(stored / "predictions.csv"), abs=1e-5)
    max((run / "checkpoints").glob("step-*")).unlink()
    (run / "run.json").write_text(json.dumps(record(run) | {"state": "stopped"}))
    assert "resuming from step 14" in t2g("resume", run, "--workers", 1).err
    assert_same_scores(record(run)["test"], record(stored / "run")["test"], 1e-4)


@each("model-*")
def test_a_stored_run_gives_the_reasons_that_it_did(t2g, stored, tmp_path):
    assert t2g("predict", stored / "run", stored / "table.csv", "--reasons", 1, "--out", tmp_path / "p.csv").status == 0
    for name in ("contribution_1", "base_value"):
        assert floats(tmp_path / "p.csv", name) == pytest.approx(floats(stored / "predictions.csv", name), abs=1e-5)


@each("model-*")
def test_a_stored_run_is_a_warm_start(t2g, stored, tmp_path):
    flags = ["--init", stored / "run", "--max-steps", 1, "--device", "cpu", "--json"]
    assert t2g("train", stored / "table.csv", *flags, "--out", tmp_path / "run").json["state"] == "finished"


def test_an_export_of_item_vectors_has_what_the_stored_one_has(t2g, tmp_path):
    stored = STORED / "item-vectors-v1"
    assert t2g("export", STORED / "items-v1/run", "--out", tmp_path / "export").status == 0
    description = json.loads((tmp_path / "export/model.json").read_text())
    assert description.keys() >= json.loads((stored / "model.json").read_text()).keys()
    for name in ("items.parquet", "users.parquet"):
        expected = pl.read_parquet(stored / name)
        assert_frame_equal(
            pl.read_parquet(tmp_path / "export" / name, columns=expected.columns), expected, abs_tol=1e-5
        )


@each("group-fhim-*")
def test_a_stored_search_resumes_to_the_stored_end(t2g, stored, tmp_path):
    run = shutil.copytree(stored / "run", tmp_path / "run")
    max((run / "checkpoints").iterdir()).unlink()
    (run / "run.json").write_text(json.dumps(record(run) | {"state": "stopped"}))
    assert "resuming from step 1" in t2g("resume", run).err and record(run)["fit"]["rank"] == 1
    assert_same_scores(record(run)["test"], record(stored / "run")["test"], 1e-3)


@each("classes-*")
def test_a_stored_search_on_many_classes_predicts_as_it_did_and_resumes_to_the_stored_end(t2g, stored, tmp_path):
    run = shutil.copytree(stored / "run", tmp_path / "run")
    assert t2g("predict", run, stored / "table.csv", "--out", tmp_path / "p.csv").status == 0
    chances = [floats(path, "probability_top") for path in (tmp_path / "p.csv", stored / "predictions.csv")]
    assert chances[0] == pytest.approx(chances[1], abs=1e-5)
    max((run / "checkpoints").iterdir()).unlink()
    (run / "run.json").write_text(json.dumps(record(run) | {"state": "stopped"}))
    assert "resuming from step 1" in t2g("resume", run).err and record(run)["fit"]["rank"] == 2
    assert_same_scores(record(run)["test"], record(stored / "run")["test"], 1e-2)


@each("items-*")
def test_a_stored_item_model_recommends_as_it_did_and_resumes_to_the_stored_end(t2g, stored, tmp_path):
    run = shutil.copytree(stored / "run", tmp_path / "run")
    assert t2g("predict", run, "--top", 3, "--out", tmp_path / "p.csv").status == 0
    assert floats(tmp_path / "p.csv") == pytest.approx(floats(stored / "predictions.csv"), abs=1e-5)
    max((run / "checkpoints").iterdir()).unlink()
    (run / "run.json").write_text(json.dumps(record(run) | {"state": "stopped"}))
    assert "resuming from step 5" in t2g("resume", run, "--device", "cpu").err
    assert floats(run / "metrics.csv", "loss") == pytest.approx(floats(stored / "run/metrics.csv", "loss"), abs=1e-4)
    assert_same_scores(evaluated(t2g("evaluate", run, "--json")), record(stored / "run")["test"], 0)


@each("histories-*")
def test_stored_histories_match_their_checksum_and_give_the_stored_recommendations(t2g, stored, tmp_path):
    assert t2g("predict", stored / "run", "--top", 3, "--out", tmp_path / "p.csv").status == 0
    assert floats(tmp_path / "p.csv") == pytest.approx(floats(stored / "predictions.csv"), abs=1e-5)


@each("sweep-*")
def test_a_stored_sweep_opens_and_its_winner_scores_as_it_did(t2g, stored):
    sweep = t2g("status", stored, "--json").json
    assert [trial["metric"] for trial in sweep["trials"]] == list(floats(stored / "trials.csv", "valid_auc"))
    assert_same_scores(evaluated(t2g("evaluate", sweep["best"], "--json")), sweep["test"], 1e-6)


@each("[vg]*", "schema-*", "model-*", "export-*")
def test_a_stored_export_scores_as_its_run_did(stored):
    script = [sys.executable, stored / "export/score.py", stored / "table.csv"]
    _, *scored = subprocess.run(script, capture_output=True, text=True, check=True).stdout.split()
    assert list(map(float, scored)) == pytest.approx(floats(stored / "predictions.csv"), abs=1e-5)


@each("heads-*")
def test_a_stored_run_of_several_heads_predicts_as_it_did_and_resumes_to_the_stored_end(t2g, stored, tmp_path):
    run = shutil.copytree(stored / "run", tmp_path / "run")
    expected = pl.read_csv(stored / "predictions.csv")
    assert t2g("predict", run, stored / "table.csv", "--out", tmp_path / "p.csv").status == 0
    assert_frame_equal(pl.read_csv(tmp_path / "p.csv", columns=expected.columns), expected, abs_tol=1e-4)
    script = [sys.executable, stored / "export/score.py", stored / "table.csv"]
    assert_frame_equal(pl.read_csv(subprocess.check_output(script)).select(expected.columns), expected, abs_tol=1e-4)
    max((run / "checkpoints").iterdir()).unlink()
    (run / "run.json").write_text(json.dumps(record(run) | {"state": "stopped"}))
    assert "resuming from step 14" in t2g("resume", run, "--device", "cpu").err
    assert_same_scores(record(run)["test"], record(stored / "run")["test"], 1e-3)
