"""A run with crosses, through every command."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import t2g as library
from cluster.cli.entry import main
from cluster.families.networks import training as discovery
from tests.cluster.api import own_networks
from tests.processes import record
from tests.t2g.discovery.tables import storms
from tests.tables import floats, write_csv

pytestmark = pytest.mark.usefixtures("one_worker_in_process")
FLAGS = ["--target", "late", "--split", "random", "--max-steps", "120", "--validate-every", "40", "--device", "cpu"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("storms")
    flags = [*FLAGS, "--cross", "carrier:airport", "--checkpoint-every", "50", "--keep-checkpoints", "9"]
    assert main(["train", str(write_csv(folder / "t.csv", storms(20_000))), *flags, "--out", str(folder / "run")]) == 0
    return folder / "run"


def stopped_copy(run, folder):
    copy = shutil.copytree(run, folder / "run")
    for checkpoint in sorted((copy / "checkpoints").iterdir())[1:]:
        checkpoint.unlink()
    (copy / "run.json").write_text(json.dumps(record(copy) | {"state": "stopped"}))
    return copy


def test_crosses_learn_what_the_papers_model_cannot(t2g, run, tmp_path):
    flags = [*FLAGS, "--no-scan", "--crosses", 0, "--no-blend", "--json"]
    plain = t2g("train", run.parent / "t.csv", *flags, "--out", tmp_path / "run").json
    assert record(run)["test"]["auc"] > 0.8 > 0.72 > plain["test"]["auc"]


def test_explain_lists_the_crosses_and_confirms_their_pair_in_the_users_columns(t2g, run):
    result = t2g("explain", run, "--json").json
    given, picked, *_ = result["crosses"]
    assert (given["columns"], given["gain"], given["cells"]) == (["airport", "carrier"], None, 60)
    assert (picked["columns"], picked["cells"]) == (["when", "airport"], 480)
    assert [(x["left"], x["right"]) for x in result["pairs"] if x["confirmed"]] == [("when", "airport")]
    assert len(result["pairs"]) == 3 and "when:calendar_day x airport" in (run / "report.html").read_text()
    assert " x " not in (run / "graph.csv").read_text()


def test_a_resumed_run_searches_no_more_and_ends_with_the_same_bits(t2g, run, tmp_path, monkeypatch):
    monkeypatch.delattr(discovery, "discover")
    copy = stopped_copy(run, tmp_path)
    assert "resuming from step 50" in t2g("resume", copy).err
    resumed, unbroken = (np.load(each / "model.npz") for each in (copy, run))
    assert all(np.array_equal(resumed[name], unbroken[name]) for name in unbroken)


def test_a_run_that_has_lost_its_findings_is_not_resumed(t2g, run, tmp_path):
    copy = stopped_copy(run, tmp_path)
    (copy / "discovery.npz").unlink()
    result = t2g("resume", copy)
    assert result.status == 2 and "discovery.npz is gone" in result.err


def test_the_export_scores_known_and_unseen_cells_as_the_run_does(t2g, run, tmp_path):
    table = storms(600, seed=1)
    table["when"][::3] += np.timedelta64(300, "D")
    table["when"] = np.where(np.arange(600) % 50, table["when"].astype(str), "")
    table["airport"][::7] = "new"
    source = write_csv(tmp_path / "new.csv", table)
    assert t2g("predict", run, source, "--out", tmp_path / "p.csv").status == 0
    assert t2g("export", run, "--out", tmp_path / "export").status == 0
    script = [sys.executable, tmp_path / "export/score.py", source]
    _, *scored = subprocess.run(script, capture_output=True, text=True, check=True).stdout.split()
    assert list(map(float, scored)) == pytest.approx(floats(tmp_path / "p.csv"), abs=1e-5)


def test_a_cross_of_an_unknown_column_is_refused_before_training(t2g, run, tmp_path):
    result = t2g("train", run / "dataset", "--cross", "airprot:when", "--out", tmp_path / "run")
    assert result.status == 2 and "airport" in result.err and not (tmp_path / "run").exists()


@pytest.mark.parametrize("model", [own_networks.Gated, own_networks.Subclassed])
def test_a_network_of_ones_own_gets_the_scan_the_crosses_and_the_blend(run, model):
    table = pd.read_csv(run.parent / "t.csv")
    labels = table.pop("late")
    fitted = library.Table2GraphClassifier(model=model, split="random", epochs=2, refit=False).fit(table, labels)
    assert fitted.network_.crossed and fitted.network_.additive and fitted.validation_scores_["auc"] > 0.8
