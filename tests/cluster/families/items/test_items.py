"""The commands on a log of who chose what."""

import json
import shutil
from collections import defaultdict

import numpy as np
import pyarrow.parquet as pq
import pytest

from cluster.checkpoints import opened
from cluster.cli.entry import main
from data_pipeline.dataset.folder import Dataset
from tests.browser import opened_page
from tests.logs import LOG_FLAGS, events, read_back, write_log
from tests.processes import record
from tests.resumption import kill, saved_step, started
from tests.runs import evaluated
from tests.tables import floats, read_csv

pytestmark = pytest.mark.usefixtures("one_worker_in_process")
ROWS = events()
FLAGS = [*LOG_FLAGS, "--model", "nais", "--width", "16", "--epochs", "20", "--batch-size", "100", "--targets", "120"]
FLAGS += ["--attention-targets", "80", "--embedding-learning-rate", "0.03"]
FLAGS += ["--checkpoint-every", "5", "--device", "cpu"]
CHOSEN = defaultdict(set)
for user, item, _ in ROWS:
    CHOSEN[user].add(item)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    source = write_log(tmp_path_factory.mktemp("log") / "log.csv", ROWS)
    assert main(["train", str(source), *FLAGS, "--workers", "2", "--out", str(source.parent / "run")]) == 0
    return source.parent / "run"


@pytest.fixture
def predict(t2g, run, tmp_path):
    def predicted(rows, *flags, names=("who", "what")):
        source = [write_log(tmp_path / "rows.csv", rows, names)] if rows else []
        (out := tmp_path / "out.csv").unlink(missing_ok=True)
        outcome = t2g("predict", run, *flags, *source, "--out", out)
        assert outcome.status == 0, outcome.err
        return read_csv(out), outcome.err

    return predicted


def last_state(run):
    with opened(run, saved_step(run)) as checkpoint:
        return checkpoint.arrays()


def test_a_killed_run_resumes_exactly(t2g, run, tmp_path):
    with started("train", run.parent / "log.csv", *FLAGS, "--workers", 2, "--out", broken := tmp_path / "run") as job:
        job.reach(broken, 10)
        kill([job, *job.children(recursive=True)])
    assert saved_step(broken) < 60 and t2g("resume", broken, "--json").json["test"] == record(run)["test"]
    assert all(np.array_equal(values, last_state(run)[name]) for name, values in last_state(broken).items())


def test_one_and_two_workers_agree(t2g, run, tmp_path):
    assert t2g("train", run.parent / "log.csv", *FLAGS, "--out", tmp_path / "run").status == 0
    ours, theirs = last_state(tmp_path / "run"), last_state(run)
    assert ours["module/reward.updates"] == 60 and ours["module/network.attention.head"].any()
    assert all(ours[name] == pytest.approx(theirs[name], abs=1e-9) for name in ours if name.startswith("module"))


def test_evaluate_agrees_with_ranks_counted_from_predictions(t2g, run, predict, tmp_path):
    assert evaluated(t2g("evaluate", run, "--json")) == record(run)["test"] and record(run)["test"]["hr@10"] > 0.7
    cases = read_back(Dataset(run / "dataset"), "test")
    rows = [(case["user"], item) for case in cases for item in (case["item"], *case["negatives"])]
    scores = np.array(predict(rows)[0]["prediction"], dtype=float).reshape(-1, 100)
    ranks = (scores >= scores[:, :1]).sum(axis=1)
    lines = ("\t".join([f"({x['user']},{x['item']})", *x["negatives"]]) for x in cases)
    (tmp_path / "listed").write_text("\n".join(lines))
    result = t2g("evaluate", run, tmp_path / "listed", "--json").json
    assert result["hr@10"] == np.mean(ranks <= 10) > result["all_items"]["hr@10"] > 0.4
    assert result["ndcg@10"] == pytest.approx(np.mean((ranks <= 10) / np.log2(ranks + 1)))
    assert (
        t2g("evaluate", run, write_log(tmp_path / "t.csv", rows[::100], ("who", "what")), "--json").json["rows"] == 300
    )
    one = write_log(tmp_path / "one.csv", rows[1::100], ("who", "what"))
    assert t2g("evaluate", run, "--negatives", one, "--json").json["hr@10"] == 1


def test_top_gives_unseen_items_of_the_users_taste_with_their_scores(predict):
    top = predict([], "--top", 4)[0]
    pairs = list(zip(top["who"], top["what"], strict=True))
    assert top["rank"] == ["1", "2", "3", "4"] * 300 and not any(item in CHOSEN[user] for user, item in pairs)
    assert np.mean([int(user[1:]) % 6 == int(item[:2]) for user, item in pairs]) > 0.95
    again = predict(pairs[::-1], "--keep", "what")[0]
    assert again["what"] == top["what"][::-1]
    assert np.array(again["prediction"][::-1], float) == pytest.approx(np.array(top["prediction"], float), abs=1e-4)
    assert len(predict([("u7",)], "--top", 1000, names=["WHO"])[0]["what"]) == 150 - len(CHOSEN["u7"])


def test_a_new_user_with_a_known_users_history_gets_the_same_items(predict):
    known = predict([("u7",)], "--top", 5, names=["who"])[0]["what"]
    assert predict([("new", item) for item in [*CHOSEN["u7"], "junk"]], "--top", 5)[0]["what"] == known
    best, notes = predict([], "--top", 5, "--history", ",".join([*CHOSEN["u7"], "junk"]))
    assert best["what"] == known and "1 unknown item(s) in the histories" in notes


def test_ids_that_another_program_wrote_as_floats_keep_their_scores(predict):
    whole, _ = predict([("u0", "0001"), ("u1", "0102")])
    as_floats, notes = predict([("u0", "1.0"), ("u1", "102.0")])
    assert as_floats == whole and "unknown" not in notes


def test_unknown_users_and_items_are_scored_with_a_warning(predict):
    found, notes = predict([("x", "0001"), ("y", "0001"), ("u0", "junk"), ("u0", "0001"), ("", "")])
    stranger, other, odd, usual, empty = map(float, found["prediction"])
    assert stranger == other and odd == empty < min(stranger, usual)
    assert "3 row(s) have an unknown user" in notes and "2 row(s) have an unknown item" in notes


def test_explain_lists_and_draws_neighbours_of_the_same_genre_under_their_titles(t2g, run, tmp_path):
    run = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("dataset"))
    title = '"Né" <img src=x>, the: ${}$'.format
    lines = (f"{item}::{title(item)}::Drama|War\n" for item in sorted(set().union(*CHOSEN.values())))
    (tmp_path / "movies.dat").write_text("".join(lines), encoding="latin-1")
    assert "--encoding" in t2g("explain", run, "--names", tmp_path / "movies.dat").err
    result = t2g(
        "explain", run, "--names", tmp_path / "movies.dat", "--encoding", "latin-1", "--neighbours", 3, "--json"
    ).json
    edges = [(item, other) for item in result["items"] for other in item["neighbours"]]
    assert len(edges) == len(floats(run / "neighbours.csv", "strength")) == 450
    assert np.mean([a["item"][:2] == b["item"][:2] for a, b in edges]) > 0.95
    assert all(b["title"] == title(b["item"]) and b["graph_weight"] > 0 for _, b in edges)
    assert result["pairs"][0]["strength"] == max(b["strength"] for _, b in edges)
    with opened_page(run / "report.html") as page:
        assert edges[0][1]["title"] in page.locator("#neighbours").inner_text()
        assert page.locator("#star-1 svg").count() == page.locator("#reward svg").count() == 1


def test_a_model_of_the_wrong_kind_is_refused(t2g, run, mixed_dataset, mixed_csv, mixed_run, tmp_path):
    for message, *arguments in (
        ("Pass --model fism or nais", "train", run / "dataset"),
        ("Pass --model fism or nais", "train", run.parent / "log.csv", *LOG_FLAGS, "--model", "group-fhim"),
        ("Pass --model fism or nais", "sweep", run / "dataset"),
        ("with --user and --item", "train", mixed_dataset.folder, "--model", "fism"),
        ("with --user and --item", "train", mixed_csv, "--target", "bought", "--model", "nais"),
        ("--top is for a run of fism or nais", "predict", mixed_run, "--top", 3),
        ("--reasons is for a run on a table", "predict", run, run.parent / "log.csv", "--reasons", 3),
    ):
        outcome = t2g(*arguments, "--out", tmp_path / "out.csv")
        assert outcome.status == 2 and message in outcome.err and not list(tmp_path.iterdir())


def score_from_vectors(items, model, history, name):
    """The formula of docs/serving.md."""
    item, others = items[name], [other for other in history if other != name]
    bonus = sum(value for other, value in zip(item["neighbours"], item["bonuses"], strict=True) if other in others)
    products = np.array([items[other]["history_vector"] for other in others]) * item["vector"]
    weights = np.array(model["attention"]["weights"])
    hidden = (products[:, : weights.shape[1]] @ weights.T + model["attention"]["bias"]).clip(0)
    attention, power = np.exp((hidden @ model["attention"]["head"]).clip(-20, 20)), model["history_power"]
    return item["bias"] + attention @ products.sum(axis=1) / attention.sum() ** power + bonus / len(others) ** power


def test_the_exported_vectors_give_the_scores_of_predict(t2g, run, predict, tmp_path):
    exported = t2g("export", run, "--out", tmp_path / "export", "--json").json
    assert exported["files"] == ["items.parquet", "model.json", "users.parquet"]
    assert "only approximate" in exported["warnings"][0]["message"]
    items = {row["item"]: row for row in pq.read_table(tmp_path / "export/items.parquet").to_pylist()}
    users = {row["user"]: row for row in pq.read_table(tmp_path / "export/users.parquet").to_pylist()}
    model = json.loads((tmp_path / "export/model.json").read_text())
    assert {name: set(user["history"]) for name, user in users.items()} == CHOSEN
    best, _ = predict([], "--top", 2)
    for who, what, score in zip(best["who"], best["what"], best["prediction"], strict=True):
        history = users[who]["history"]
        assert score_from_vectors(items, model, history, what) == pytest.approx(float(score), abs=1e-4)
        summed = np.sum([items[name]["history_vector"] for name in history], axis=0)
        assert users[who]["vector"] == pytest.approx(summed / len(history) ** model["history_power"], abs=1e-5)
