import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn.metrics import log_loss

import fhim
from cluster.scoring.score import Scorer
from data_pipeline.dataset.folder import Dataset
from fhim.dataset.stored_model import Model
from fhim.dataset.terms import between
from tests.processes import record
from tests.runs import evaluated
from tests.tables import mixed_table, write_csv

pytestmark = pytest.mark.usefixtures("one_worker_in_process")
FLAGS = ["--target", "tier", "--ignore", "bought,spend,user", "--model", "group-fhim", "--max-rank", 2, "--json"]
FLAGS += ["--lambda-linear", 0.005, "--lambda-factors", 0.01, "--checkpoint-every", 1]


@pytest.fixture
def source(tmp_path):
    table = mixed_table(2500)
    is_noisy = np.arange(2500) % 8 == 0
    return write_csv(tmp_path / "t.csv", table | {"tier": np.where(is_noisy, table["tier"][::-1], table["tier"])})


def chances(path):
    return pd.read_csv(path).select_dtypes(float).sort_index(axis=1).to_numpy()


def test_a_streamed_run_of_three_classes_goes_through_every_command(t2g, source, tmp_path):
    run = tmp_path / "run"
    trained = t2g("train", source, *FLAGS, "--search-rows", 1500, "--out", run).json
    assert trained["fit"]["converged"] and trained["test"]["accuracy"] > 0.78
    assert evaluated(t2g("evaluate", run, "--json")) == trained["test"]

    table = pd.read_csv(source)
    t2g("predict", run, source, "--reasons", 1, "--out", tmp_path / "reasons.csv")
    assert set(pd.read_csv(tmp_path / "reasons.csv")["reason_1"]) <= {"age", "income", "city"}
    t2g("predict", run, source, "--out", tmp_path / "p.csv")
    predicted = pd.read_csv(tmp_path / "p.csv")["prediction"].tolist()
    loaded = fhim.load(run)
    assert loaded.predict_proba(table) == pytest.approx(chances(tmp_path / "p.csv"), abs=1e-6)
    assert loaded.predict(table).tolist() == predicted

    assert t2g("export", run, "--out", tmp_path / "export").status == 0
    rows = pd.read_csv(source, dtype=str, keep_default_na=False).to_dict("records")
    exported = Scorer(tmp_path / "export").predict(rows)
    assert exported == pytest.approx(pd.read_csv(tmp_path / "p.csv").select_dtypes(float).to_numpy(), abs=1e-6)

    first = t2g("explain", run, "--resamples", 2, "--json").json["pairs"][0]
    assert (first["left"], first["right"], first["confirmed"]) == ("age", "city", True)

    # The last steps stream, so the two workers share them.
    whole = (run / "test_predictions.csv").read_bytes()
    max((run / "checkpoints").iterdir()).unlink()
    (run / "run.json").write_text(json.dumps(record(run) | {"state": "stopped"}))
    assert "resuming from step" in t2g("resume", run, "--workers", 2).err
    assert (run / "test_predictions.csv").read_bytes() == whole


def test_a_hinge_is_calibrated_and_any_two_classes_keep_their_odds(t2g, source, tmp_path):
    run = tmp_path / "run"
    assert t2g("train", source, *FLAGS, "--loss", "hinge", "--out", run).status == 0
    table = pd.read_csv(source)
    loaded = fhim.load(run)
    logits = loaded.decision_function(table)
    losses = [log_loss(table["tier"], softmax(times * logits, axis=1)) for times in (1, 0.6, 1.6)]
    assert losses[0] == min(losses)

    dataset = Dataset(run / "dataset")
    model = Model.load(run / "model.npz", dataset.schema)
    two, rows = between(model, dataset.sample("train", 200, 0), (0, 2))
    X = model.columns.matrix(rows)
    odds = np.exp(model.form().scores(X))
    assert model.calibration[0] != 1 and set(two.problem(rows).rows.targets) == {-1, 1}
    assert expit(two.form().scores(X)) == pytest.approx(odds[:, 2] / (odds[:, 0] + odds[:, 2]))
