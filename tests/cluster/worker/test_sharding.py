"""`--embeddings sharded` in real process groups, against one process that holds the whole table."""

import json
import shutil

import numpy as np
import pytest

from cluster.checkpoints import checkpoint_path, checkpoint_steps, read_state
from t2g import model_file as weights
from t2g.embeddings import on_disk as mapped
from t2g.embeddings.placement import choose_embeddings
from tests.processes import record
from tests.resumption import last_state
from tests.tables import floats, prepared, write_csv

pytestmark = pytest.mark.usefixtures("one_worker_in_process")

FLAGS = ["--batch-size", "100", "--max-steps", "60", "--validate-every", "10", "--checkpoint-every", "20"]
FLAGS += ["--cross", "shop:region", "--learning-rate", "0.03", "--device", "cpu", "--json"]


def log_with_rare_ids(rows, seed):
    random = np.random.default_rng(seed)
    user = random.zipf(1.15, rows) % 3000
    shop = random.zipf(1.3, rows) % 200
    region = random.integers(6, size=rows)
    amount = random.normal(size=rows)
    odds = 1.5 * np.sin(user) + np.cos(shop * region) + amount + 2 * (shop % 2 - 0.5) * (region % 2 - 0.5)
    return {
        "user": [f"u{each}" for each in user],
        "shop": [f"s{each}" for each in shop],
        "region": [f"r{each}" for each in region],
        "amount": amount,
        "tags": ["|".join(f"t{tag}" for tag in random.zipf(1.2, 1 + row % 3) % 500) for row in range(rows)],
        "bought": (random.logistic(size=rows) < odds).astype(int),
    }


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_csv(tmp_path_factory.mktemp("ids") / "log.csv", log_with_rare_ids(2501, 0))


@pytest.fixture(scope="module")
def dataset(source):
    return prepared(source, target="bought", list=("tags",), min_count=1).folder


@pytest.fixture(scope="module")
def alone(trained_once, dataset):
    return trained_once("ids-alone", dataset, *FLAGS)


@pytest.fixture(scope="module")
def sharded(trained_once, dataset):
    """The last batch of each epoch leaves some of the three workers without rows."""
    return trained_once("ids-sharded", dataset, *FLAGS, "--workers", "3", "--embeddings", "sharded")


def assert_same_bits(run, other):
    ours, theirs = last_state(run), last_state(other)
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if ours[name].tobytes() != theirs[name].tobytes()] == []
    assert (run / "test_predictions.csv").read_bytes() == (other / "test_predictions.csv").read_bytes()


def set_back(run, step):
    """As if its job had been killed after that step's checkpoint."""
    for later in checkpoint_steps(run):
        if later > step:
            checkpoint_path(run, later).unlink()
    (run / "test_predictions.csv").unlink()
    (run / "run.json").write_text(json.dumps(record(run) | {"state": "stopped"}))


def test_a_sharded_table_ends_with_the_bits_of_one_process(alone, sharded):
    assert (record(alone)["embeddings"], record(sharded)["embeddings"]) == ("replicated", "sharded")
    assert record(sharded)["kernel"] == "fused" and record(sharded)["test"]["auc"] > 0.7
    assert_same_bits(sharded, alone)


def test_sampled_negatives_and_a_graph_from_every_third_tile_keep_those_bits(t2g, dataset, tmp_path):
    flags = [*FLAGS, "--negative-rate", 0.5, "--graph-interval", 3]
    assert t2g("train", dataset, *flags, "--out", tmp_path / "one").status == 0
    assert (
        t2g("train", dataset, *flags, "--workers", 2, "--embeddings", "sharded", "--out", tmp_path / "two").status == 0
    )
    assert_same_bits(tmp_path / "two", tmp_path / "one")


def test_only_the_files_that_a_model_or_a_checkpoint_names_are_kept(sharded):
    named = {entry["file"] for step in (20, 40, 60) for entry in read_state(checkpoint_path(sharded, step))["files"]}
    with np.load(sharded / "model.npz") as model:
        assert "embedding.table" not in model
        named |= {entry["file"] for entry in json.loads(str(model["options"]))["stored_table"]["files"]}
    assert {str(path.relative_to(sharded)) for path in sharded.glob("*/*.f32")} == named


def test_a_run_that_changes_its_workers_and_its_store_twice_ends_with_the_same_bits(t2g, alone, sharded, tmp_path):
    run = shutil.copytree(sharded, tmp_path / "run")
    set_back(run, 20)
    assert "table is replicated" in t2g("resume", run, "--workers", 3, "--embeddings", "replicated").err
    assert_same_bits(run, alone)
    set_back(run, 40)
    outcome = t2g("resume", run, "--workers", 2, "--embeddings", "sharded", "--checkpoint-minutes", 0.003)
    assert "from step 40" in outcome.err and "table is sharded" in outcome.err
    assert_same_bits(run, alone)


def test_a_checkpoint_with_a_damaged_file_is_set_aside(t2g, alone, sharded, tmp_path):
    run = shutil.copytree(sharded, tmp_path / "run")
    set_back(run, 40)
    damaged = run / read_state(checkpoint_path(run, 40))["files"][1]["file"]
    damaged.write_bytes(damaged.read_bytes()[:-1])
    outcome = t2g("resume", run, "--workers", 1)
    assert f"{damaged.name} is cut off or changed" in outcome.err and "from step 20" in outcome.err
    assert_same_bits(run, alone)
    assert not damaged.exists()


@pytest.fixture
def stays_on_disk(monkeypatch):
    monkeypatch.setattr(weights, "LARGEST_LOADED_BYTES", 0)
    monkeypatch.setattr(mapped, "RESIDENT_ROWS", 60)
    monkeypatch.setattr(mapped, "SLOTS", 2000)


def test_a_table_on_disk_predicts_and_explains_as_one_in_memory(t2g, alone, sharded, source, stays_on_disk, tmp_path):
    found = []
    for run in (alone, sharded):
        run = shutil.copytree(run, tmp_path / str(len(found)))
        assert t2g("predict", run, source, "--out", run / "scores.csv").status == 0
        found.append(((run / "scores.csv").read_bytes(), t2g("explain", run, "--json").json["pairs"]))
    assert found[0] == found[1] and floats(run / "scores.csv").std() > 0.1


def test_a_sharded_job_starts_from_a_table_on_disk_as_one_process_does(t2g, alone, sharded, tmp_path):
    next_day = write_csv(tmp_path / "next.csv", log_with_rare_ids(900, 1))
    flags = ["--max-steps", 6, "--batch-size", 100, "--device", "cpu", "--json"]
    assert t2g("train", next_day, "--init", alone, *flags, "--out", tmp_path / "one").json
    flags += ["--workers", 2, "--embeddings", "sharded"]
    assert t2g("train", tmp_path / "one/dataset", "--init", sharded, *flags, "--out", tmp_path / "two").json
    assert_same_bits(tmp_path / "two", tmp_path / "one")


@pytest.mark.parametrize("kernel", ["torch", "triton"])
def test_the_other_back_ends_give_the_same_model_under_either_store(t2g, dataset, tmp_path, kernel):
    flags = ["--kernel", kernel, "--batch-size", 64, "--max-steps", 2, "--cross", "shop:region", "--no-blend"]
    flags += ["--workers", 2, "--device", "cpu", "--validate-every", 2, "--graphs", 1, "--json"]
    for store in ("replicated", "sharded"):
        assert t2g("train", dataset, *flags, "--embeddings", store, "--out", tmp_path / store).json["kernel"] == kernel
    assert_same_bits(tmp_path / "sharded", tmp_path / "replicated")


@pytest.mark.parametrize(
    ("rows", "world_size", "shares_memory", "chosen"),
    [
        (10**8, 1, True, "replicated"),
        (10**6, 8, True, "replicated"),
        (10**6, 4, False, "replicated"),
        (10**8, 2, True, "sharded"),
        (10**6, 8, False, "sharded"),
    ],
)
def test_auto_shards_a_large_table_or_a_wide_job(rows, world_size, shares_memory, chosen):
    assert choose_embeddings("auto", rows, 16, world_size, shares_memory)[0] == chosen
