import os
import subprocess
import sys

import numpy as np
import pytest

from cluster.scoring.score import Scorer
from data_pipeline.synthetic import generate
from t2g.options import MODELS
from tests.runs import untrained_run
from tests.tables import floats, mixed_table, prepared, read_csv, write_csv


def scored_without_torch(export, source, tmp_path):
    (blocked := tmp_path / "blocked").mkdir()
    for name in ("torch", "polars", "cluster", "t2g", "data_pipeline"):
        (blocked / f"{name}.py").write_text("raise ModuleNotFoundError")
    with (tmp_path / "scored.csv").open("w") as file:
        environment = os.environ | {"PYTHONPATH": str(blocked)}
        subprocess.run([sys.executable, export / "score.py", source], stdout=file, env=environment, check=True)
    return read_csv(tmp_path / "scored.csv")


def european(path, seed):
    table = mixed_table(1500, seed)
    days = [f"{1 + n % 28}.{1 + n % 12:02}.2024 {n % 24:02}:15" for n in range(seed, seed + 1500)]
    amounts = [f"{1000 * x:,.2f}".translate(str.maketrans(",.", ".,")) if x < 60 else "n/a" for x in table["age"]]
    kept = {name: table[name] for name in ("city", "user", "tier")}
    return write_csv(path, kept | {"day": days, "amount": amounts, "count": np.arange(1500) % 7 - 1}, delimiter=";")


def criteo(path, seed):
    generate("clicks", 1500, path, seed)
    return path


@pytest.mark.parametrize(
    ("make", "options", "model"),
    [
        (european, {"target": "tier", "max_vocabulary": 5, "hash_buckets": 7, "missing": ("-1",)}, {}),
        (criteo, {"format": "criteo"}, {"frequencies": 0}),
        (criteo, {"format": "criteo", "protocol": "bars"}, {"model": "fm"}),
    ],
)
def test_the_script_scores_raw_rows_as_predict_does(t2g, tmp_path, make, options, model):
    run = untrained_run(prepared(make(tmp_path / "train.txt", 0), **options), tmp_path / "run", **model)
    new = make(tmp_path / "new.txt", 1)
    assert t2g("export", run, "--out", tmp_path / "export", "--json").json["files"] == [
        "encoder.json",
        "model.onnx",
        "pipeline.onnx",
        "score.py",
    ]
    assert t2g("predict", run, new, "--out", tmp_path / "p.csv").status == 0
    for name, values in scored_without_torch(tmp_path / "export", new, tmp_path).items():
        expected = floats(tmp_path / "p.csv", name)
        assert expected.std() > 1e-3 and np.array(values, dtype=float) == pytest.approx(expected, abs=1e-5)
    assert t2g("export", run, "--out", tmp_path / "export").status == 2
    assert sys.prefix.encode() not in (tmp_path / "export/model.onnx").read_bytes()


@pytest.mark.parametrize("model", [name for name in MODELS if name not in ("table2graph", "fm", "lr", "mlp")])
def test_every_model_exports(t2g, mixed_dataset, mixed_csv, tmp_path, model):
    run, table = untrained_run(mixed_dataset, tmp_path / "run", model=model), read_csv(mixed_csv)
    assert t2g("export", run, "--out", tmp_path / "export").status == 0
    t2g("predict", run, mixed_csv, "--out", tmp_path / "p.csv")
    rows = [{name: column[i] for name, column in table.items()} for i in range(50)]
    for count in (1, 50):
        assert Scorer(tmp_path / "export").predict(rows[:count]) == pytest.approx(
            floats(tmp_path / "p.csv")[:count], abs=1e-5
        )
