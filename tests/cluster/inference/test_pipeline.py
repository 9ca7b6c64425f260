"""pipeline.onnx, the one file that takes raw columns."""

import json
import zlib
from datetime import UTC, datetime

import numpy as np
import onnx
import onnxruntime
import pytest

from cluster.scoring.score import Scorer
from tests.runs import untrained_run
from tests.tables import floats, mixed_table, prepared, write_csv

EARLIEST, LATEST = -3e9, 5e9


def awkward_table(rows, seed):
    """Seed 0 is for training. In any other, constants vary and values are respelled or extreme."""
    random = np.random.default_rng(seed)
    table = {name: np.array(values) for name, values in mixed_table(rows, seed).items() if name != "spend"}
    seconds = random.uniform(EARLIEST, LATEST, rows).round()
    seconds[:2] = [951_782_400, 4_107_542_400]  # 29 February 2000, and 1 March 2100
    amounts = random.lognormal(0, 3, rows) * random.choice([-1, 1], rows)
    if seed:
        amounts[:3] = [np.inf, -np.inf, 1e300]
    return table | {
        "when": [str(datetime.fromtimestamp(x, UTC))[:19] if i % 50 != 49 else "" for i, x in enumerate(seconds)],
        "amount": amounts,
        "seen_at": random.integers(1.6e9, 1.7e9, rows) * (1000 if seed else 1),
        "hour": [f"{datetime.fromtimestamp(x, UTC):%y%m%d%H}" for x in random.uniform(1.2e9, 1.7e9, rows)],
        "prediction": random.integers(-1, 5, rows),
        "t2g/value0": random.choice(["TRUE", "no", "?", ""] if seed else ["True", "False"], rows),
        "codes": random.choice(["7.0", "8", "Zürich", "x"] if seed else ["7", "8.0", "Zürich"], rows),
        "one number": random.choice(["3", "4", ""] if seed else ["3", ""], rows),
        "one word": random.choice(["a", "b", ""] if seed else ["a"], rows),
    }


def feed(session, table):
    """What a service would pass, going by the types of the file's inputs."""
    inputs = {}
    for each in session.get_inputs():
        cells = list(map(str, table[each.name.removesuffix(":crc32")]))
        if each.name.endswith(":crc32"):
            inputs[each.name] = np.array([zlib.crc32(cell.encode()) for cell in cells])
        elif each.type == "tensor(string)":
            inputs[each.name] = np.array(cells, dtype=object)
        elif each.name == "when":
            inputs[each.name] = np.array([datetime.fromisoformat(f"{x}Z").timestamp() if x else np.nan for x in cells])
        else:
            inputs[each.name] = np.array([float(cell or "nan") for cell in cells])
    return inputs


@pytest.mark.parametrize(
    ("options", "hashed"),
    [
        ({"target": "bought", "ignore": ("tier",), "missing": ("-1",), "max_vocabulary": 40}, ["user"]),
        ({"target": "tier", "ignore": ("bought",), "protocol": "bars", "date": ("seen_at", "hour")}, []),
    ],
)
def test_one_file_scores_raw_columns_as_predict_does(t2g, tmp_path, options, hashed):
    dataset = prepared(write_csv(tmp_path / "train.csv", awkward_table(2000, 0)), **options)
    assert {feature.notation for feature in dataset.schema.features} == {None, "epoch", "YYMMDDhh"}
    run, table = untrained_run(dataset, tmp_path / "run", frequencies=0), awkward_table(1500, 1)
    warnings = t2g("export", run, "--out", tmp_path / "export", "--json").json["warnings"]
    assert [warning["column"] for warning in warnings] == hashed
    assert t2g("predict", run, write_csv(tmp_path / "new.csv", table), "--out", tmp_path / "p.csv").status == 0

    content = (tmp_path / "export/pipeline.onnx").read_bytes()
    model = onnx.load_from_string(content)
    onnx.checker.check_model(model, full_check=True)
    used = {name for node in model.graph.node for name in node.input}
    assert {constant.name for constant in model.graph.initializer} <= used  # onnxruntime warns of any other
    session = onnxruntime.InferenceSession(content)
    classes = json.loads(session.get_modelmeta().custom_metadata_map["target"])["classes"]
    names = ["prediction"] if len(classes) == 2 else [f"probability_{label}" for label in classes]
    expected = np.column_stack([floats(tmp_path / "p.csv", name) for name in names])
    assert expected.std() > 1e-3
    for rows in (1, 1500):
        (scored,) = session.run(None, {name: values[:rows] for name, values in feed(session, table).items()})
        assert scored.reshape(rows, -1) == pytest.approx(expected[:rows], abs=1e-5)


def test_letter_case_and_printed_gaps_count_as_they_do_in_predict(t2g, tmp_path):
    random = np.random.default_rng(0)
    columns = {"gene": ["Aa", "aa", "été", "None", ""], "tags": ["a|B", "B", "c|B|a", ""], "y": [0, 1]}
    source = write_csv(tmp_path / "t.csv", {name: random.choice(values, 900) for name, values in columns.items()})
    run = untrained_run(prepared(source, target="y", list=("tags",)), tmp_path / "run")
    genes = ["Aa", "aa", "AA", "unseen", "été", "ÉTÉ", "None", "NONE", "", "nan", "<NA>"]
    tags = ["a|B", "A|b", "", "nan"]
    table = {"gene": genes + ["aa"] * 4, "tags": ["B"] * 11 + tags}
    assert t2g("predict", run, write_csv(tmp_path / "new.csv", table), "--out", tmp_path / "p.csv").status == 0
    expected = floats(tmp_path / "p.csv")
    assert np.unique(expected, return_index=True)[1].size == 8
    assert expected[[2, 4, 6, 8, 8, 11, 13]].tolist() == expected[[3, 5, 7, 9, 10, 12, 14]].tolist()

    assert t2g("export", run, "--out", tmp_path / "export").status == 0
    padded = [[*text.split("|"), "nan"][:2] for text in table["tags"]]
    inputs = {"gene": np.array(table["gene"], object), "tags": np.array(padded, object)}
    (found,) = onnxruntime.InferenceSession(tmp_path / "export/pipeline.onnx").run(None, inputs)
    rows = [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]
    for scores in (found, Scorer(tmp_path / "export").predict(rows)):
        assert scores == pytest.approx(expected, abs=1e-5)


def test_a_column_may_be_named_as_another_ones_input_would_be(t2g, tmp_path):
    table = {"x": ["some words here", "other words"] * 50, "x:words": [0.5, 1.5, 2.5, 3.5] * 25, "y": [0, 1] * 50}
    run = untrained_run(prepared(write_csv(tmp_path / "t.csv", table), target="y", text=("x",)), tmp_path / "run")
    assert "'x:words_'" in t2g("export", run, "--out", tmp_path / "export").err
    session = onnxruntime.InferenceSession(tmp_path / "export/pipeline.onnx")
    assert {each.name: each.type for each in session.get_inputs()} == {
        "x:words_": "tensor(string)",
        "x:words": "tensor(double)",
    }


def test_the_vocabularies_count_toward_the_size_of_a_file(t2g, mixed_dataset, tmp_path, monkeypatch):
    run = untrained_run(mixed_dataset, tmp_path / "run")
    monkeypatch.setattr("cluster.scoring.onnx_pipeline.BYTES_OF_A_KEY", 10**6)
    room = 10**6 * len(mixed_dataset.vocabulary()) + 5000  # for the values' text, and not for the weights too
    monkeypatch.setattr("cluster.scoring.onnx_pipeline.LARGEST_INLINE_BYTES", room)
    assert "model.onnx.data" in t2g("export", run, "--out", tmp_path / "export", "--json").json["files"]
    monkeypatch.setattr("cluster.scoring.onnx_pipeline.LARGEST_INLINE_BYTES", 100)
    assert "--max-vocabulary" in t2g("export", run, "--out", tmp_path / "none").err and not (tmp_path / "none").exists()
