"""A table with every kind of column goes through training, explanation, a warm start and the export."""

import re

import numpy as np
import onnxruntime
import pyarrow.parquet as pq
import pytest

from cluster.scoring.score import Scorer
from t2g import load
from tests.lakes import every_kind
from tests.processes import record
from tests.tables import floats


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("kinds") / "table.parquet"
    pq.write_table(every_kind(2000), path)
    return path


@pytest.fixture(scope="module")
def network_run(trained_once, source):
    return trained_once("kinds-network", source, "--target", "y", "--device", "cpu", "--epochs", "12")


@pytest.fixture(scope="module")
def fhim_run(trained_once, source):
    flags = ["--target", "y", "--model", "group-fhim", "--ignore", "ts,seen,price"]
    return trained_once("kinds-fhim", source, *flags)


def padded(lists):
    width = max(len(values or []) for values in lists)
    return np.array([[*(values or []), *[""] * width][:width] for values in lists], dtype=object)


def test_prepare_prints_each_kind_with_the_flag_that_overrides_it(t2g, source, tmp_path):
    facts = t2g("prepare", source, "--target", "y", "--out", tmp_path / "a", "--json").json
    found = {each["name"]: (each["kind"], each["read_as"]) for each in facts["columns"] if ":" not in each["name"]}
    assert not facts["warnings"] and found == {
        "tags": ("list", "list"),
        "device.os": ("categorical", "category"),
        "note": ("text", "words"),
        "vector[0]": ("numeric", "vector"),
        "vector[1]": ("numeric", "vector"),
        "ts": ("numeric", "time"),
        "seen": ("numeric", "time"),
        "price": ("numeric", "number"),
    }
    lines = t2g("prepare", source, "--target", "y", "--out", tmp_path / "b").out.splitlines()
    assert lines[1].split()[:4] == ["tags", "list", "list", "--categorical"]


@pytest.mark.parametrize("name", ["network_run", "fhim_run"])
def test_a_list_is_learned_explained_and_exported(t2g, request, tmp_path, name):
    run = request.getfixturevalue(name)
    assert record(run)["test"]["auc"] > 0.9
    strongest = t2g("explain", run, "--json").json["pairs"][0]
    assert {strongest["left"], strongest["right"]} == {"tags", "device.os"} and strongest["confirmed"]
    assert "has t3" in (run / "report.html").read_text()

    new = every_kind(50, seed=1)
    pq.write_table(new, tmp_path / "new.parquet")
    assert t2g("predict", run, tmp_path / "new.parquet", "--reasons", 1, "--out", tmp_path / "p.csv").status == 0
    assert t2g("export", run, "--out", tmp_path / "export").status == 0
    scorer = Scorer(tmp_path / "export")
    assert scorer.predict(new.to_pylist()) == pytest.approx(floats(tmp_path / "p.csv"), abs=1e-5)

    if name == "network_run":
        words = [list(dict.fromkeys(re.findall(r"[a-z0-9]+", note.lower()))) for note in new["note"].to_pylist()]
        inputs = {"tags": padded(new["tags"].to_pylist()), "note:words": padded(words)}
        inputs["device.os"] = new.flatten()["device.os"].to_numpy()
        inputs["vector"] = np.array(new["vector"].to_pylist())
        inputs["ts"] = new["ts"].to_numpy().astype(float)
        inputs["seen"] = np.array([moment.timestamp() for moment in new["seen"].to_pylist()])
        inputs["price"] = np.array([float(price[1:].replace(",", "")) for price in new["price"].to_pylist()])
        (found,) = onnxruntime.InferenceSession(tmp_path / "export" / "pipeline.onnx").run(None, inputs)
        assert found == pytest.approx(floats(tmp_path / "p.csv"), abs=1e-5)
        assert load(run).predict_proba(new.to_pandas())[:, 1] == pytest.approx(found, abs=1e-5)


def test_a_warm_start_keeps_the_kinds_and_what_the_lists_have_learned(t2g, network_run, tmp_path):
    pq.write_table(every_kind(1000, seed=2), tmp_path / "next.parquet")
    flags = ["--init", network_run, "--max-steps", 1, "--device", "cpu", "--json"]
    assert t2g("train", tmp_path / "next.parquet", *flags, "--out", tmp_path / "run").json["test"]["auc"] > 0.85
