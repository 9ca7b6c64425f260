import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest

from data_pipeline.readers import text
from tests.runs import without_last_pass
from tests.tables import floats, mixed_table, read_csv, write_csv

pytestmark = pytest.mark.usefixtures("one_worker_in_process")
FEATURES = ["age", "income", "city", "user"]


@pytest.fixture
def predict(t2g, mixed_run, tmp_path):
    def run(name, columns, *flags, **dialect):
        source, out = write_csv(tmp_path / f"{name}.csv", columns, **dialect), tmp_path / f"{name}-out.csv"
        assert t2g("predict", mixed_run, source, "--out", out, "--json", *flags).json["rows"] == len(columns["age"])
        return floats(out)

    return run


def test_predict_needs_the_model_and_encoder_alone_and_agrees_with_training(t2g, mixed_run, mixed_csv, tmp_path):
    run = without_last_pass(mixed_run, tmp_path / "moved")
    assert t2g("predict", run, mixed_csv, "--out", tmp_path / "p.parquet").status == 0
    rows, saved = (floats(run / "test_predictions.csv", name) for name in ("row", "prediction"))
    assert pq.read_table(tmp_path / "p.parquet")["prediction"].to_numpy()[rows.astype(int)] == pytest.approx(
        saved, abs=1e-6
    )
    lost = t2g("evaluate", run)
    assert lost.status == 2 and "no longer in" in lost.err
    assert t2g("evaluate", run, mixed_run / "dataset", "--json").json["rows"] == len(rows)


def test_columns_are_matched_by_name_and_neither_the_target_nor_extra_ones_matter(predict):
    table = mixed_table(200, seed=1)
    other = {"note": ["a;b"] * 200} | {name: table[name] for name in reversed(FEATURES)}
    assert np.array_equal(predict("plain", table), predict("other", other, delimiter=";", lineterminator="\r\n"))


def test_a_rows_prediction_does_not_depend_on_the_rest_of_the_file(predict, monkeypatch):
    table = mixed_table(300, seed=1)
    whole, gap = predict("whole", table), table["income"].index("")
    assert predict("one", {name: column[gap : gap + 1] for name, column in table.items()}) == pytest.approx(
        whole[gap], abs=1e-6
    )
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 1000)
    assert predict("reversed", {name: column[::-1] for name, column in table.items()}) == pytest.approx(
        whole[::-1], abs=1e-6
    )


def test_unseen_values_share_a_prediction_and_a_missing_one_has_its_own(predict):
    unseen, other, missing = predict(
        "new", {"age": [50] * 3, "income": [900] * 3, "city": ["north"] * 3, "user": ["x", "17", ""]}
    )
    assert 0 < unseen == other < 1 and missing != unseen


def test_kept_columns_are_copied_as_they_were_written(predict, tmp_path):
    ids = ["007", "1e5", "a,b", ""]
    predict("kept", mixed_table(4) | {"id": ids}, "--keep", "id,city")
    written = read_csv(tmp_path / "kept-out.csv")
    assert list(written) == ["id", "city", "prediction"] and written["id"] == ids


@pytest.mark.parametrize(
    ("change", "flags", "cause"),
    [
        ({"city": None}, [], "no column 'city'"),
        ({}, ["--keep", "usr"], "'user'"),
        ({"age": [1, "old", 2]}, [], "line 3"),
    ],
)
def test_bad_rows_to_predict_are_named_and_no_file_is_left(t2g, mixed_run, tmp_path, change, flags, cause):
    source = write_csv(tmp_path / "t.csv", {k: v for k, v in (mixed_table(3) | change).items() if v is not None})
    outcome = t2g("predict", mixed_run, source, "--out", tmp_path / "p.csv", *flags)
    assert outcome.status == 2 and cause in outcome.err and list(tmp_path.iterdir()) == [source]


def test_predict_overwrites_nothing(t2g, mixed_run, tmp_path):
    source = write_csv(tmp_path / "t.csv", mixed_table(3))
    before = source.read_bytes()
    assert t2g("predict", mixed_run, source, "--out", source).status == 2 and source.read_bytes() == before


def test_a_label_that_training_never_saw_is_named(t2g, mixed_run, tmp_path):
    outcome = t2g(
        "evaluate", mixed_run, write_csv(tmp_path / "t.csv", mixed_table(3) | {"bought": ["yes", "no", "maybe"]})
    )
    assert outcome.status == 2 and "'maybe'" in outcome.err and "line 4" in outcome.err


@pytest.mark.parametrize("name", ["refit/model.npz", "refit/encoder.arrow", "refit/schema.json", "run.json"])
def test_a_damaged_run_is_refused_by_the_files_name(t2g, mixed_run, mixed_csv, tmp_path, name):
    run = shutil.copytree(mixed_run, tmp_path / "run")
    (run / name).write_bytes((run / name).read_bytes()[:100])
    outcome = t2g("predict", run, mixed_csv, "--out", tmp_path / "p.csv")
    assert outcome.status == 2 and name in outcome.err


def test_criteo_rows_are_read_with_or_without_their_label(t2g, tmp_path):
    labelled, bare, run = tmp_path / "train.txt", tmp_path / "test.txt", tmp_path / "run"
    t2g("generate", "clicks", "--rows", 2000, "--out", labelled)
    bare.write_text("".join(line.split("\t", 1)[1] for line in labelled.read_text().splitlines(keepends=True)))
    assert t2g("train", labelled, "--format", "criteo", "--epochs", 2, "--device", "cpu", "--out", run).status == 0
    for source in (labelled, bare):
        assert t2g("predict", run, source, "--out", source.with_suffix(".csv"), "--json").json["rows"] == 2000
    assert np.array_equal(floats(tmp_path / "train.csv"), floats(tmp_path / "test.csv"))
    outcome = t2g("evaluate", run, bare)
    assert outcome.status == 2 and "'label'" in outcome.err


@pytest.mark.parametrize("typed", ["North", "north.", "\uff4eorth"])
def test_a_category_typed_another_way_is_pointed_out_in_training_and_in_prediction(t2g, mixed_run, tmp_path, typed):
    table = mixed_table(200)
    source = write_csv(tmp_path / "t.csv", table | {"city": ["elsewhere", *[typed] * 9, *table["city"][10:]]})
    for command in (["prepare", source, "--target", "bought"], ["predict", mixed_run, source]):
        err = t2g(*command, "--out", tmp_path / f"{command[0]}.csv").err
        if (command[0], typed) == ("predict", "North"):  # which can mean only one value of training
            assert "warning" not in err
            continue
        assert f"line 3: column 'city' holds {typed!r}, which counts as another category than 'north'" in err
        assert err.count("warning") == 1


def test_only_damage_is_called_that(t2g, mixed_run, mixed_csv, tmp_path, monkeypatch):
    run = shutil.copytree(mixed_run, tmp_path / "run")
    shutil.copy(Path(__file__).parents[2] / "stored/model-v2/run/model.npz", run / "refit")
    assert "belongs to another run" in t2g("predict", run, mixed_csv, "--out", tmp_path / "p.csv").err
    monkeypatch.setattr("t2g.model_file.assign_weights", mock.Mock(side_effect=RuntimeError("no cache")))
    outcome = t2g("predict", mixed_run, mixed_csv, "--device", "cpu", "--out", tmp_path / "p.csv")
    assert outcome.status == 1 and "no cache" in outcome.err and "damaged" not in outcome.err


def test_predict_loads_none_of_the_libraries_that_only_training_and_scoring_need(mixed_run, mixed_csv, tmp_path):
    code = "import sys, cluster; cluster.predict(*sys.argv[1:3], out=sys.argv[3]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code, mixed_run, mixed_csv, tmp_path / "p.csv"], text=True)
    assert not {"lightning", "torchmetrics", "matplotlib", "sklearn", "ray"} & set(loaded.split())
