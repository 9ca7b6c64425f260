"""A fitted estimator or LightningModule is predicted with, exported and explained as a run is."""

import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from lightning.pytorch import Trainer
from sklearn.metrics import roc_auc_score

import cluster
from data_pipeline import InputError, TableDataModule
from t2g import Table2GraphClassifier, Table2GraphModule

pytestmark = pytest.mark.filterwarnings("ignore::lightning.pytorch.utilities.warnings.PossibleUserWarning")


def test_an_estimator_is_exported_and_saved_under_its_own_labels(t2g, mixed_csv, tmp_path):
    table = pd.read_csv(mixed_csv)
    model = Table2GraphClassifier(epochs=3).fit(table[["age", "city"]], table.bought)
    expected = model.predict_proba(table)[:, list(model.classes_).index("yes")]
    cluster.export(model, out=tmp_path / "export")
    scored = subprocess.check_output([sys.executable, tmp_path / "export/score.py", mixed_csv]).split()
    assert list(map(float, scored[1:])) == pytest.approx(expected, abs=1e-5)
    assert json.loads((tmp_path / "export/encoder.json").read_text())["target"]["classes"] == ["no", "yes"]

    run = cluster.save(model, out=tmp_path / "run", target="bought")
    assert t2g("status", run.run).out.startswith("saved from a fitted model\nvalidation: AUC")
    scores = cluster.evaluate(run, mixed_csv)
    assert scores.auc == pytest.approx(roc_auc_score(table.bought == "yes", expected), abs=1e-3) and not scores.warnings
    with pytest.raises(InputError, match=r"interactions\(X, y\)"):
        cluster.explain(run)
    with pytest.raises(InputError, match="not a fitted estimator"):
        cluster.export(Table2GraphClassifier(), out=tmp_path / "none")


def test_a_module_is_evaluated_and_explained_on_its_datasets_test_rows(t2g, mixed_dataset, tmp_path):
    module = Table2GraphModule(data := TableDataModule(mixed_dataset.folder))
    trainer = Trainer(accelerator="cpu", max_steps=120, logger=False, enable_checkpointing=False, limit_val_batches=0)
    trainer.fit(module, data)
    run = cluster.save(module, out=tmp_path / "run")
    assert t2g("status", run.run).out == f"saved from a fitted model\nmodel and metrics in {run.run}\n"
    assert cluster.evaluate(run).auc == pytest.approx(trainer.test(module, data)[0]["test_auc"], abs=1e-6)
    found = cluster.explain(run)
    assert {found.pairs[0].left, found.pairs[0].right} == {"age", "city"} and Path(found.report).exists()
