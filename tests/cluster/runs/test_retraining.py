"""`--init` and `--negative-rate`."""

import shutil

import numpy as np
import pytest
import torch

from cluster.checkpoints import checkpoint_steps, opened
from cluster.cli.entry import main
from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.schema import FIRST_VALUE
from data_pipeline.encoding.encoder import Encoder
from t2g.model_file import load_network
from t2g.training.module import TABLE_SQUARES
from tests.tables import floats, mixed_table, write_csv

pytestmark = pytest.mark.usefixtures("one_worker_in_process")
QUICK = ["--epochs", "3", "--device", "cpu"]
STILL = ["--max-steps", "1", "--learning-rate", "0", "--embedding-learning-rate", "0", "--device", "cpu"]


def day(folder, number, rows=2000, days_apart=30):
    """Each day has a shop of its own, a later month, higher ages, and more levels."""
    table = mixed_table(rows, number)
    table["shop"] = np.where(np.arange(rows) % 3, "117.0" if number else "117", f"shop{number}")
    table["when"] = np.datetime64("2024-01-15") + days_apart * number + np.arange(rows) % (1 if number == 2 else 30)
    table["age"] = table["age"] + number
    table["level"] = np.arange(rows) % 8 + 4 * number
    return write_csv(folder / f"day{number}.csv", table, delimiter=";")


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("retraining")
    flags = ["--target", "bought", "--ignore", "spend,tier", "--width", "8", "--max-vocabulary", "115", *QUICK]
    # A retrained run has ranges, aggregates and a blend of its own, which would move the scores compared below.
    flags += ["--split", "random", "--no-refit", "--aggregates", "0"]
    flags += ["--extrapolate", "--no-blend", "--crosses", "0", "--cross", "shop:city", "--cross", "when:city"]
    assert main(["train", str(day(folder, 0)), *flags, "--out", str(folder / "first")]) == 0
    return folder / "first"


def content(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def rows_by_value(run, column):
    """Each value's row of the table, with Adagrad's sum after it."""
    encoder = Encoder.load(run)
    embedding = load_network(run / "model.npz", encoder.schema).embedding
    with opened(run, checkpoint_steps(run)[0]) as checkpoint:
        rows = torch.column_stack([embedding.table, torch.from_numpy(checkpoint.arrays()[TABLE_SQUARES])])
    feature = [each.name for each in encoder.schema.features].index(column)
    own = rows[embedding.starts[feature] + FIRST_VALUE :]
    return dict(zip(encoder.vocabularies()[feature]["value"], own.tolist(), strict=False))


def test_known_ids_keep_their_rows_and_sums_and_the_new_run_starts_with_the_old_ones_scores(t2g, first, tmp_path):
    before, source, run = content(first), day(tmp_path, 1, days_apart=1), tmp_path / "run"
    assert (
        t2g("train", source, "--init", first, *STILL, "--batch-size", 1, "--out", run, "--json").json["warnings"] == []
    )
    assert content(first) == before

    old, new = rows_by_value(first, "user"), rows_by_value(run, "user")
    assert old.keys() < new.keys() and all(new[user][:-1] == row[:-1] for user, row in old.items())
    assert sum(new[user][-1] != row[-1] for user, row in old.items()) <= 1 < old["u1"][-1]  # the step's one row
    assert sum(new[user][-1] != 1 for user in new.keys() - old.keys()) <= 1
    assert rows_by_value(run, "shop").keys() == {"117", "shop0", "shop1"}

    schemas = [Encoder.load(each).schema for each in (first, run)]
    scales = [[(x.name, x.scale, x.edges) for x in schema.features] for schema in schemas]
    assert scales[0] == scales[1]
    has_buckets = [next(x.buckets for x in schema.features if x.name == "user") > 0 for schema in schemas]
    assert has_buckets == [False, True]
    for each in (first, run):
        assert t2g("predict", each, source, "--out", tmp_path / f"{each.name}.csv").status == 0
    assert floats(tmp_path / "run.csv") == pytest.approx(floats(tmp_path / "first.csv"), abs=1e-5)


def test_an_id_is_forgotten_after_so_many_runs_without_it_and_a_month_never(t2g, first, tmp_path):
    second, third = tmp_path / "second", tmp_path / "third"
    assert t2g("prepare", day(tmp_path, 1), "--init", first, "--forget-after", 2, "--out", tmp_path / "d").status == 0
    assert t2g("train", tmp_path / "d", "--init", first, *STILL, "--out", second).status == 0
    assert t2g("train", day(tmp_path, 2), "--init", second, "--max-steps", 1, "--out", third).status == 0
    assert rows_by_value(second, "shop").keys() == {"117", "shop0", "shop1"}
    assert rows_by_value(third, "shop").keys() == {"117", "shop1", "shop2"}
    assert rows_by_value(third, "when:month").keys() == {"1", "2", "3"}
    assert rows_by_value(third, "shop")["117"][:-1] == rows_by_value(first, "shop")["117"][:-1]


def test_a_warm_start_learns_on_and_later_resumes_without_the_run_that_it_came_from(t2g, first, tmp_path):
    former = shutil.copytree(first, tmp_path / "former", ignore=shutil.ignore_patterns("checkpoints"))
    source, run = day(tmp_path, 1), tmp_path / "run"
    flags = ["--init", former, "--negative-rate", 0.5, "--checkpoint-every", 5, "--keep-checkpoints", 9, *QUICK]
    result = t2g("train", source, *flags, "--out", run, "--json").json
    assert "not its optimiser's state" in result["warnings"][0]["message"]
    unseen = day(tmp_path, 3)
    assert (
        t2g("evaluate", run, unseen, "--json").json["logloss"]
        < t2g("evaluate", first, unseen, "--json").json["logloss"]
    )

    shutil.rmtree(former)
    for path in sorted((run / "checkpoints").iterdir())[1:]:
        path.unlink()
    (run / "run.json").write_text((run / "run.json").read_text().replace('"finished"', '"stopped"'))
    assert t2g("resume", run, "--json").json["test"] == result["test"]


def test_what_a_warm_start_cannot_keep_is_refused_or_named(t2g, first, mixed_dataset, mixed_csv, tmp_path):
    source, out = day(tmp_path, 1), tmp_path / "run"
    for cause, *arguments in (
        ("has --width 8", source, "--width", 16),
        ("has --model table2graph", source, "--model", "group-fhim"),
        ("cannot predict another", source, "--target", "tier"),
        ("positive class", source, "--positive", "no"),
        ("cannot leave it out", source, "--ignore", "spend,tier,age"),
        ("cannot be --categorical", source, "--categorical", "age"),
        ("has no column", mixed_csv),
        ("was not prepared with the encoder", mixed_dataset.folder),
    ):
        outcome = t2g("train", *arguments, "--init", first, "--out", out)
        assert outcome.status == 2 and cause in outcome.err and not out.exists(), outcome.err
    assert "lies outside it" in t2g("train", source, "--init", first, "--out", first / "next").err
    assert "no such run" in t2g("train", source, "--init", tmp_path / "nothing", "--out", out).err
    assert "goes with --init" in t2g("train", source, "--target", "bought", "--forget-after", 1, "--out", out).err
    assert "column(s) 'tier'" in t2g("prepare", source, "--init", first, "--ignore", "spend,gone", "--out", out).err
    assert set(Dataset(out).schema.columns) == {"tier", *Encoder.load(first).schema.columns}
    (warning,) = t2g("prepare", day(tmp_path, 90), "--init", first, "--out", tmp_path / "far", "--json").json[
        "warnings"
    ][:1]
    assert warning["column"] == "age" and "far from" in warning["message"]


@pytest.mark.parametrize("flags", [["--model", "lr"], ["--hidden", 0, "--frequencies", 0, "--class-weight", "1=2"]])
def test_probabilities_are_calibrated_on_a_tenth_of_the_negative_rows(t2g, tmp_path, flags):
    random = np.random.default_rng(0)
    x = random.normal(size=60_000)
    source = write_csv(tmp_path / "t.csv", {"x": x.round(2), "y": (random.logistic(size=len(x)) < x - 2.5) * 1})
    flags = [*flags, "--negative-rate", 0.1, "--batch-size", 256, *QUICK]
    result = t2g("train", source, "--target", "y", *flags, "--out", tmp_path / "run", "--json").json
    negatives, positives = Dataset(tmp_path / "run/dataset").schema.target.counts
    assert result["step"] == result["steps"] == 3 * -(-(positives + round(negatives / 10)) // 256)
    assert t2g("evaluate", tmp_path / "run", source, "--json").json["calibration"] == pytest.approx(1, abs=0.05)


def test_a_model_that_has_stopped_early_on_a_tenth_of_the_negative_rows_is_calibrated_too(t2g, tmp_path):
    random = np.random.default_rng(0)
    shop = random.integers(200, size=40_000)
    clicked = random.logistic(size=len(shop)) < 1.5 * random.normal(size=200)[shop] - 2
    source = write_csv(tmp_path / "t.csv", {"shop": [f"s{number}" for number in shop], "y": clicked * 1})
    flags = ["--target", "y", "--negative-rate", 0.1, "--model", "lr", "--max-steps", 30, "--fractions", "2,1,1"]
    result = t2g("train", source, *flags, "--device", "cpu", "--out", tmp_path / "run", "--json").json
    assert result["test"]["calibration"] == pytest.approx(1, abs=0.05)


def test_only_two_classes_have_negative_rows(t2g, mixed_csv, tmp_path):
    outcome = t2g("train", mixed_csv, "--target", "tier", "--negative-rate", 0.5, "--out", tmp_path / "run")
    assert outcome.status == 2 and "needs two classes" in outcome.err
