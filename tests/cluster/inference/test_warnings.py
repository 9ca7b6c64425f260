"""What the commands say about odd input: on stderr, and under `warnings` in their JSON. A clean file gets nothing."""

import json
import os
import shlex
import subprocess
from dataclasses import fields

import numpy as np
import pandas as pd
import pytest
import torch

from cluster.families.registry import ignored_by, warn_of_ignored
from data_pipeline.progress import collected_warnings
from t2g import ModelOptions
from t2g.model.zoo import build_network
from t2g.options import MODELS
from tests.processes import COMMAND
from tests.runs import untrained_run
from tests.tables import floats, mixed_table, prepared, write_csv

ROWS = 1000


def clean_table(seed=0, rows=ROWS):
    table = mixed_table(rows, seed)
    return {name: table[name] for name in ("age", "income", "city", "user", "bought")} | {"fee": np.zeros(rows)}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("warnings")
    return untrained_run(prepared(write_csv(folder / "t.csv", clean_table()), target="bought"), folder / "run")


def warned(outcome):
    """The messages by column. Each is on stderr too."""
    warnings = outcome.json["warnings"]
    assert all(f"warning: {each['message']}" in outcome.err for each in warnings)
    assert outcome.err.count("warning: ") == len(warnings)
    return {x["column"]: " ".join(y["message"] for y in warnings if y["column"] == x["column"]) for x in warnings}


@pytest.fixture
def prepare(t2g, tmp_path):
    def run(table, target, *flags):
        out = tmp_path / f"dataset-{len(list(tmp_path.iterdir()))}"
        source = write_csv(out.with_suffix(".csv"), table)
        return t2g("prepare", source, "--target", target, "--out", out, "--json", *flags)

    return run


@pytest.mark.parametrize("rows", [1, 10, 100, 3000])
def test_new_rows_from_the_same_source_get_no_warning(t2g, run, tmp_path, rows):
    source = write_csv(tmp_path / "t.csv", clean_table(rows, rows))
    assert warned(t2g("predict", run, source, "--out", tmp_path / "p.csv", "--json")) == {}


DRIFTS = {
    "city": (lambda values: np.char.add("in ", values), "100% of the values are unseen"),
    "age": (lambda values: values * 12, "100% of the values are outside the training range"),
    "income": (lambda values: [""] * 500 + values[500:], "52% of the values are missing"),
    "fee": (lambda values: values + 1, "never varied in training"),
}


@pytest.mark.parametrize("column", DRIFTS)
def test_predict_and_evaluate_name_a_column_that_is_unlike_training(t2g, run, tmp_path, column):
    table, (change, message) = clean_table(1), DRIFTS[column]
    source = write_csv(tmp_path / "t.csv", table | {column: change(table[column])})
    for command in (["predict", run, source, "--out", tmp_path / "p.csv"], ["evaluate", run, source]):
        found = warned(t2g(*command, "--json"))
        assert list(found) == [column] and message in found[column]


def test_evaluate_names_a_column_that_is_unlike_training_in_the_test_split(t2g, run, tmp_path):
    assert warned(t2g("evaluate", run, "--json")) == {}
    test = write_csv(tmp_path / "test.csv", clean_table(1) | {"city": ["elsewhere", "abroad"] * 500})
    dataset = prepared(write_csv(tmp_path / "t.csv", clean_table()), target="bought", test=(str(test),))
    assert list(warned(t2g("evaluate", untrained_run(dataset, tmp_path / "run"), "--json"))) == ["city"]


def test_infinity_is_counted_in_training_and_in_prediction(t2g, prepare, run, tmp_path):
    table = clean_table()
    table["age"][[5, 9, 500]] = np.inf, -np.inf, np.inf
    source = write_csv(tmp_path / "t.csv", table)
    for outcome in (prepare(table, "bought"), t2g("predict", run, source, "--out", tmp_path / "p.csv", "--json")):
        (message,) = warned(outcome).values()
        assert "line 7: column 'age' holds 'inf', an infinite value" in message and "3 row(s)" in message
    assert np.isfinite(floats(tmp_path / "p.csv")).all()


def test_the_remedy_for_a_word_among_numbers_works_on_predict_and_evaluate(t2g, run, tmp_path):
    table = clean_table(1, 50)
    worded = write_csv(tmp_path / "worded.csv", table | {"age": ["secret", *table["age"][1:]]})
    gapped = write_csv(tmp_path / "gapped.csv", table | {"age": ["", *table["age"][1:]]})
    refused = t2g("predict", run, worded, "--out", tmp_path / "p.csv")
    assert refused.status == 2 and "--missing" in refused.err
    assert t2g("predict", run, worded, "--missing", "secret", "--out", tmp_path / "p.csv").status == 0
    scores = t2g("evaluate", run, worded, "--missing", "secret", "--json").json
    assert scores | {"source": [str(gapped)]} == t2g("evaluate", run, gapped, "--json").json


def test_a_date_that_only_its_neighbours_settle_is_named(t2g, tmp_path):
    days = [f"{1 + n % 28:02}/{1 + n % 12:02}/2024" for n in range(200)]
    dataset = prepared(write_csv(tmp_path / "t.csv", {"day": days, "y": [0, 0, 1, 1, 1] * 40}), target="y")
    run, source = (
        untrained_run(dataset, tmp_path / "run"),
        write_csv(tmp_path / "n.csv", {"day": ["03/04/2024", "03/25/2024"]}),
    )
    assert (
        "--date-order month-first" in warned(t2g("predict", run, source, "--out", tmp_path / "p.csv", "--json"))["day"]
    )
    assert not warned(t2g("predict", run, source, "--date-order", "month-first", "--out", tmp_path / "q.csv", "--json"))


RANDOM = np.random.default_rng(0)
ROW_NUMBERS = {
    "from one": 1 + np.arange(ROWS),
    "in several runs": np.arange(ROWS) % 300,
    "shuffled": RANDOM.permutation(ROWS),
    "filtered": RANDOM.integers(1, 6, ROWS).cumsum(),
}


@pytest.mark.parametrize("kind", ROW_NUMBERS)
def test_a_row_number_is_named(prepare, kind):
    found = warned(prepare(clean_table() | {"n": ROW_NUMBERS[kind]}, "bought"))
    assert list(found) == ["n"] and "row number" in found["n"]


def test_a_saved_pandas_index_is_left_out_unless_it_is_asked_for(prepare):
    table = {"Unnamed: 0.1": np.arange(ROWS), "Unnamed: 0": np.arange(ROWS)} | clean_table()
    outcome = prepare(table, "bought")
    assert list(warned(outcome)) == list(table)[:2] and outcome.json["columns"][0]["name"] == "age"
    assert prepare(table, "bought", "--numeric", "Unnamed: 0").json["columns"][0]["name"] == "Unnamed: 0"


@pytest.mark.parametrize("target", ["bought", "tier", "spend"])
def test_a_column_that_nearly_gives_the_target_away_is_named_and_a_strong_one_is_not(prepare, target):
    table, random = mixed_table(ROWS), np.random.default_rng(1)

    def blurred(share):
        if target == "spend":
            return (table[target] - 5e6) * -3 + share * 20_000 * random.normal(size=ROWS)
        return np.where(random.random(ROWS) < share, random.permutation(table[target]), table[target])

    columns = {"age": table["age"], "leak": blurred(0.01), "strong": blurred(0.2), target: table[target]}
    found = warned(prepare(columns, target))
    assert list(found) == ["leak"] and "gives the target" in found["leak"]


def test_ids_that_were_rounded_before_training_are_named(prepare):
    ids = np.random.default_rng(0).choice(2.0**63 + 4096 * np.arange(30), ROWS)
    assert "lost digits" in warned(prepare(clean_table() | {"ad": ids}, "bought"))["ad"]


@pytest.mark.parametrize("outliers", [{17: "1e9"}, {3: "-99999", 400: "-99999", 17: "5000000"}])
def test_an_outlying_label_is_named_with_its_line_and_a_way_out_that_works(prepare, outliers):
    labels = [outliers.get(i, x) for i, x in enumerate(np.random.default_rng(1).normal(size=ROWS).round(3))]
    table = clean_table() | {"y": labels}
    message = warned(prepare(table, "y"))["y"]
    assert f"line 19: the target 'y' holds {outliers[17]}" in message
    mended = prepare(table, "y", *shlex.split(message.split("leave them out with ")[1].removesuffix(".")))
    assert sum(mended.json["rows"].values()) == ROWS - len(outliers) and "y" not in warned(mended)


def test_a_heavy_tail_is_no_outlier(prepare):
    assert warned(prepare(clean_table() | {"y": np.random.default_rng(1).lognormal(6, 2, ROWS)}, "y")) == {}


def test_counts_and_classes_with_few_rows_are_named(prepare):
    random = np.random.default_rng(0)
    counts = clean_table() | {"y": random.poisson(2, ROWS)}
    assert "predicted as a number" in warned(prepare(counts, "y"))["y"]
    message = warned(prepare(counts, "y", "--task", "multiclass"))["y"]
    assert "'7'" in message and "too few to judge" in message
    by_size = clean_table() | {"y": random.choice(3, ROWS, p=[0.7, 0.25, 0.05])}
    assert "--task regression" in warned(prepare(by_size, "y"))["y"]
    assert warned(prepare(counts, "y", "--task", "regression")) == {}
    digits = prepare(clean_table() | {"y": random.integers(10, size=ROWS)}, "y")
    assert warned(digits) == {} and "taken as classes" in digits.err


def test_evaluate_says_when_the_rows_lack_the_weights(t2g, tmp_path):
    source = write_csv(tmp_path / "t.csv", clean_table() | {"w": [0.5, 1.5] * 500})
    run = untrained_run(prepared(source, target="bought", weight="w"), tmp_path / "run")
    weighted = write_csv(tmp_path / "weighted.csv", clean_table(1) | {"w": [0.5, 1.5] * 500})
    assert warned(t2g("evaluate", run, weighted, "--json")) == {}
    without = write_csv(tmp_path / "new.csv", clean_table(1))
    assert "each row counts once" in warned(t2g("evaluate", run, without, "--json"))["w"]


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"model": "table2graph", "loss": "focal", "lambda1": "1"}, ["--loss"]),
        ({"model": "deepfm", "lambda1": "1", "layers": "3", "width": "4"}, ["--lambda1", "--layers"]),
        ({"model": "fism", "item_graph": "none", "edges": "2", "pretraining": "1"}, ["--pretraining", "--edges"]),
    ],
)
def test_an_option_that_the_model_ignores_is_named(values, named):
    with collected_warnings() as warnings:
        warn_of_ignored([values["model"]], values)
    assert [warning["message"].split()[0] for warning in warnings] == named


def test_train_lists_an_ignored_option_in_its_json(t2g, run, tmp_path):
    flags = ["--loss", "focal", "--launcher", "slurm", "--dry-run", "--out", tmp_path / "run", "--json"]
    dataset = json.loads((run / "run.json").read_text())["dataset"]
    assert warned(t2g("train", dataset, *flags)) == {None: "--loss has no effect with --model table2graph."}


@pytest.mark.parametrize("model", MODELS)
def test_an_option_is_listed_as_ignored_exactly_if_it_leaves_the_network_as_it_is(mixed_dataset, model):
    def outputs(**changed):
        network = build_network(mixed_dataset.schema, ModelOptions(model=model, **changed).for_table(1000, 4))
        torch.manual_seed(0)
        for weights in network.parameters():
            weights.data += 0.1 * torch.randn_like(weights)
        rows = mixed_dataset.map("valid", 0)
        return network.eval()(torch.tensor(rows.codes[:4]), torch.tensor(rows.numbers[:4]))

    changes = {"layers": 3, "hidden": 8, "self_loops": False, "graph": "factorized", "width": 8, "frequencies": 4}
    assert changes.keys() <= {spec.name for spec in fields(ModelOptions)}
    usual = outputs()
    idle = {name for name, value in changes.items() if torch.equal(outputs(**{name: value}), usual)}
    assert idle == ignored_by(model) & changes.keys()


@pytest.mark.parametrize("name", ["encoder.arrow", "schema.json"])
def test_a_flipped_bit_in_a_runs_encoder_is_named(t2g, tmp_path, name):
    source = write_csv(tmp_path / "t.csv", clean_table(rows=100))
    run = untrained_run(prepared(source, target="bought"), tmp_path / "run")
    content = bytearray((run / name).read_bytes())
    content[content.index(b"north" if name == "encoder.arrow" else b'"centre": ') + (name == "schema.json") * 10] ^= 1
    (run / name).write_bytes(content)
    outcome = t2g("predict", run, source, "--out", tmp_path / "p.csv")
    assert outcome.status == 2 and f"{run / name} has changed" in outcome.err


def test_a_nested_column_gets_only_the_remedies_of_its_command(t2g, run, tmp_path):
    pd.DataFrame(clean_table(rows=50) | {"income": 1.0, "city": [[["a"]]] * 50}).to_parquet(
        source := tmp_path / "t.parquet"
    )
    preparing = t2g("prepare", source, "--target", "bought", "--list", "city", "--out", tmp_path / "dataset")
    predicting = t2g("predict", run, source, "--out", tmp_path / "p.csv")
    assert (preparing.status, predicting.status) == (2, 2) and "'city'" in predicting.err
    assert "--ignore" in preparing.err and "--" not in predicting.err


def test_a_closed_pipe_ends_a_command_without_a_traceback(run):
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*COMMAND, "status", run, "--json"], stdout=writing, stderr=subprocess.PIPE, check=False)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


def test_explain_on_a_read_only_run_writes_elsewhere_and_says_where(t2g, run, tmp_path, monkeypatch):
    def copy_unless_into_the_run(source, target):  # file modes do not stop root
        if target.parent == run:
            raise PermissionError(target)
        target.write_bytes(source.read_bytes())

    monkeypatch.setattr("data_pipeline.storage.atomic.copy_file", copy_unless_into_the_run)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("t2g.explain.probe.WORK", 1e7)
    (run / "metrics.csv").write_text("step,loss,valid_loss\n")
    before, outcome = sorted(run.iterdir()), t2g("explain", run, "--json")
    (report,) = tmp_path.glob("*/report.html")
    assert outcome.json["report"] == str(report) and str(report.parent) in warned(outcome)[None]
    assert sorted(run.iterdir()) == before


def test_a_log_file_gets_no_frames_of_a_progress_bar(prepare):
    assert prepare(clean_table(), "bought").err == ""


@pytest.mark.parametrize("command", ["prepare", "train", "predict"])
def test_a_command_that_fails_on_a_late_row_leaves_no_file_or_folder(t2g, run, tmp_path, monkeypatch, command):
    monkeypatch.setattr("data_pipeline.readers.text.BLOCK_CHARACTERS", 5000)
    source = write_csv(tmp_path / "t.csv", clean_table())
    source.write_text(source.read_text() + "1,2\n")
    arguments = [run, source] if command == "predict" else [source, "--target", "bought"]
    outcome = t2g(command, *arguments, "--out", tmp_path / "new/out.csv")
    assert outcome.status == 2 and "line 1002" in outcome.err
    assert list(tmp_path.iterdir()) == [source]


def test_numbers_with_a_unit_are_named(prepare):
    table = clean_table() | {"weight": [f"{50 + row % 60} kg" for row in range(ROWS)]}
    assert "remove the unit" in warned(prepare(table, "bought"))["weight"]


def test_predict_counts_the_empty_rows_that_it_scores(t2g, run, tmp_path):
    source = write_csv(tmp_path / "new.csv", clean_table(1))
    header, *lines = source.read_text().splitlines()
    source.write_text("\n".join([header, *lines[:5], "," * header.count(","), *lines[5:]]))
    assert "1 row(s) are empty" in t2g("predict", run, source, "--out", tmp_path / "out.csv").err
    assert len(pd.read_csv(tmp_path / "out.csv")) == ROWS + 1
