"""A kind of column that is defined in one place is inferred, fitted, encoded and exported."""

import json
import subprocess
import sys

import numpy as np
import onnxruntime
import polars as pl

from cluster.inference.scoring_runs import export
from data_pipeline.dataset.schema import FIRST_VALUE, RARE, Feature
from data_pipeline.encoding.encoder import Encoder
from data_pipeline.encoding.kinds import kind_registry
from data_pipeline.encoding.kinds.number import NumberKind, number_input
from data_pipeline.encoding.stream import encode_source
from data_pipeline.options import ReadOptions
from tests.runs import untrained_run
from tests.tables import all_rows, prepared, write_csv


class LengthKind(NumberKind):
    """Reads the column 'note' as the lengths of its texts."""

    forms = ("length",)

    def infer(self, column, options):
        return [Feature("note:length", "note", "length")] if column.name == "note" else None

    def read(self, batch, features, context):
        yield batch.text("note").str.len_chars().cast(pl.Float64)

    def to_onnx(self, graph, coder):
        return number_input(graph, "note", "the length of the text")


def test_a_new_kind_needs_only_its_entry_in_the_registry(tmp_path, monkeypatch):
    monkeypatch.setattr(kind_registry, "KINDS", [LengthKind(), *kind_registry.KINDS])
    table = {"note": ["ab", "cd", "efg"] * 40, "x": np.arange(120) % 7, "y": [0, 1] * 60}
    dataset = prepared(write_csv(tmp_path / "t.csv", table), target="y")
    assert [feature.name for feature in dataset.schema.features] == ["note:length", "x"]
    assert all_rows(dataset).codes[:3, 0].tolist() == [FIRST_VALUE, FIRST_VALUE, FIRST_VALUE + 1]

    encoder = Encoder.load(dataset.folder)
    new = write_csv(tmp_path / "new.csv", {"note": ["xyz", "longer"], "x": [1, 2]})
    (batch,) = encode_source(encoder, [new], ReadOptions(), "")
    assert batch.codes[:, 0].tolist() == [FIRST_VALUE + 1, RARE]

    export(untrained_run(dataset, tmp_path / "run"), tmp_path / "export")
    session = onnxruntime.InferenceSession(tmp_path / "export/pipeline.onnx")
    assert [(each.name, each.type) for each in session.get_inputs()] == [(x, "tensor(double)") for x in ("note", "x")]
    assert json.loads((tmp_path / "export/encoder.json").read_text())["features"][0]["values"] == [2, 3]


def test_the_kinds_load_without_onnx():
    imports = "import data_pipeline.encoding.kinds.kind_registry"
    subprocess.run([sys.executable, "-c", f"import sys; sys.modules['onnx'] = None; {imports}"], check=True)


def test_the_dataset_package_loads_without_polars():
    modules = ("schema", "folder", "drift", "catalogue")
    imports = ", ".join(f"data_pipeline.dataset.{name}" for name in modules)
    subprocess.run([sys.executable, "-c", f"import sys; sys.modules['polars'] = None; import {imports}"], check=True)
