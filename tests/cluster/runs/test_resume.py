import json
import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from cluster.checkpoints import checkpoint_path, checkpoint_steps
from cluster.cli.entry import main
from tests.processes import alive, record, wait_until, workers_of
from tests.resumption import FLAGS, STEPS, assert_same_run, kill, saved_step, started
from tests.tables import mixed_table, prepared, read_csv, write_csv

pytestmark = pytest.mark.usefixtures("one_worker_in_process")


@pytest.fixture(scope="module")
def killed_once(mixed_dataset, tmp_path_factory):
    run = tmp_path_factory.mktemp("killed") / "run"
    with started("train", mixed_dataset.folder, "--out", run, "--workers", 2, *FLAGS) as job:
        job.reach(run, 300)
        kill(processes := [job, *workers_of(job)])
        wait_until(lambda: not any(map(alive, processes)))
    assert saved_step(run) < STEPS and saved_step(run) % 76, "the break must come in mid-epoch"
    return run


@pytest.fixture
def killed(killed_once, tmp_path):
    """A copy, so each test that resumes it also shows that a copied run resumes."""
    return Path(shutil.copytree(killed_once, tmp_path / "a copy; $(of it)"))


def files(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file() and "lock" not in path.name}


@pytest.mark.parametrize("workers", [2, 1, 3])
def test_a_killed_run_resumes_to_the_end_of_an_unbroken_one(t2g, killed, unbroken, workers):
    dead = t2g("status", killed, "--json").json
    assert (dead["state"], dead["alive"], dead["checkpoint_step"]) == ("failed", False, saved_step(killed))
    outcome = t2g("resume", killed, "--workers", workers, "--json")
    assert f"resuming from step {dead['checkpoint_step']} with {workers} CPU" in outcome.err
    assert (outcome.json["state"], outcome.json["step"], outcome.json["checkpoint_step"]) == ("finished", STEPS, STEPS)
    assert_same_run(killed, unbroken, exact=workers == 2)
    assert checkpoint_steps(killed) == [STEPS, 495, 450]


def test_each_signal_to_any_process_saves_the_step_that_it_came_in(t2g, mixed_dataset, unbroken, tmp_path):
    run = tmp_path / "run"
    arguments = ["train", mixed_dataset.folder, "--out", run, "--workers", 2, *FLAGS]
    for number, receiver in ((signal.SIGINT, 0), (signal.SIGTERM, 2), (signal.SIGUSR1, 1)):
        before = saved_step(run)
        with started(*arguments) as job:
            job.reach(run, before + 1)
            processes = [job, *workers_of(job)]
            live = t2g("status", run, "--json").json
            processes[receiver].send_signal(number)
            status, out, err = job.finish()
        assert (live["state"], live["alive"]) == ("running", True) and live["rows_per_second"] > 0
        assert status == 128 + number and "Traceback" not in err and not any(map(alive, processes))
        assert json.loads(out)["state"] == t2g("status", run, "--json").json["state"] == "stopped"
        assert json.loads(out)["step"] == json.loads(out)["checkpoint_step"] == saved_step(run)
        arguments = ["resume", run, "--json"]
    assert "rows/s" in t2g("status", run).out
    assert t2g("resume", run).status == 0
    assert_same_run(run, unbroken)


def test_two_jobs_cannot_write_one_run(t2g, killed, mixed_dataset):
    with started("resume", killed, "--epochs", 10_000) as job:
        wait_until(lambda: workers_of(job))
        for arguments in (["resume", killed], ["train", mixed_dataset.folder, "--device", "cpu", "--out", killed]):
            outcome = t2g(*arguments)
            assert outcome.status == 2 and "in use" in outcome.err
        assert job.poll() is None and record(killed)["state"] == "running"


def test_early_stopping_remembers_its_patience(t2g, tmp_path):
    random = np.random.default_rng(0)
    table = {f"x{i}": random.normal(size=600) for i in range(10)} | {"y": random.integers(2, size=600)}
    flags = ["--epochs", 500, "--validate-every", 20, "--patience", 14, "--checkpoint-every", 90, "--device", "cpu"]
    run = tmp_path / "run"
    whole = t2g("train", write_csv(tmp_path / "t.csv", table), "--target", "y", *flags, "--out", run, "--json").json
    assert whole["step"] == whole["best_step"] + 14 * 20 and whole["best_step"] < checkpoint_steps(run)[1]
    checkpoint_path(run, whole["step"]).unlink()
    (run / "model.npz").unlink()
    (run / "run.json").write_text(json.dumps(record(run) | {"state": "running"}))
    again = t2g("resume", run, "--json").json
    assert [again[key] for key in ("step", "best_step", "test")] == [
        whole[key] for key in ("step", "best_step", "test")
    ]


def test_a_finished_run_is_left_alone_unless_it_is_extended(t2g, unbroken, tmp_path):
    run = Path(shutil.copytree(unbroken, tmp_path / "run"))
    before = files(run)
    assert t2g("resume", run, "--json").json["state"] == "finished"
    shorter = t2g("resume", run, "--epochs", 3)
    assert shorter.status == 2 and f"at step {STEPS}" in shorter.err and files(run) == before
    longer = t2g("resume", run, "--epochs", 8, "--workers", 1, "--json").json
    assert (longer["state"], longer["step"]) == ("finished", STEPS + 76)
    assert longer["valid"]["logloss"] <= record(unbroken)["valid"]["logloss"]
    steps, earlier = (read_csv(each / "metrics.csv")["step"] for each in (run, unbroken))
    assert steps[: len(earlier)] == earlier and steps[-1] == str(STEPS + 76)


def test_a_damaged_checkpoint_gives_way_to_the_one_before(t2g, killed, unbroken):
    newest, before, _ = (checkpoint_path(killed, step) for step in checkpoint_steps(killed)[:3])
    content = bytearray(newest.read_bytes())
    content[len(content) // 2] ^= 1
    newest.write_bytes(content)
    outcome = t2g("resume", killed)
    assert outcome.status == 0 and f"{newest} is damaged" in outcome.err
    assert f"falls back to the checkpoint of step {int(before.stem[5:])}" in outcome.err
    assert_same_run(killed, unbroken)


@pytest.mark.parametrize(("harm", "cause"), [("cut", "no earlier checkpoint is intact"), ("lost", "is gone or empty")])
def test_a_run_without_an_intact_checkpoint_never_starts_again_from_zero(t2g, killed, harm, cause):
    for path in (killed / "checkpoints").iterdir():
        path.write_bytes(path.read_bytes()[:-100]) if harm == "cut" else path.unlink()
    for _ in range(2):
        outcome = t2g("resume", killed, "--workers", 1)
        assert outcome.status == 2 and cause in outcome.err


def test_a_full_disk_leaves_the_earlier_checkpoints_intact(killed):
    """A limit on the size of files fails a write half way, as a full disk does."""
    before = {path: content for path, content in files(killed / "checkpoints").items() if "partial" not in path.name}
    limit = min(map(len, before.values())) - 2000

    def limited():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    with started("resume", killed, "--workers", 1, preexec_fn=limited) as job:
        status, _, err = job.finish()
    assert status == 1 and "no room to write" in err and "Traceback" not in err
    assert files(killed / "checkpoints") == before and record(killed)["state"] == "failed"


def test_a_run_finds_its_moved_dataset_and_refuses_a_changed_one(t2g, tmp_path):
    (tmp_path / "here").mkdir()
    dataset = prepared(write_csv(tmp_path / "here/t.csv", mixed_table(300)), target="bought").folder
    assert t2g("train", dataset, "--max-steps", 5, "--device", "cpu", "--out", tmp_path / "here/run").status == 0
    moved = (tmp_path / "here").rename(tmp_path / "there")
    assert t2g("resume", moved / "run", "--max-steps", 8, "--json").json["step"] == 8

    def refusal(*flags):
        outcome = t2g("resume", moved / "run", "--max-steps", 11, *flags)
        assert outcome.status == 2
        return outcome.err

    elsewhere = (moved / dataset.name).rename(tmp_path / "elsewhere")
    assert "with --dataset" in refusal()
    assert prepared(write_csv(moved / "t.csv", mixed_table(300, seed=1)), target="bought").folder.name == dataset.name
    assert "it has changed" in refusal()
    shard = elsewhere / "train-00000.arrow"
    whole = shard.read_bytes()
    shard.write_bytes(whole[:2000] + bytes([whole[2000] ^ 1]) + whole[2001:])
    assert "train-00000.arrow has changed" in refusal("--dataset", elsewhere)
    shard.write_bytes(whole)
    assert t2g("resume", moved / "run", "--max-steps", 11, "--dataset", elsewhere, "--json").json["step"] == 11


def test_an_option_that_shaped_the_checkpoint_cannot_be_edited(t2g, killed):
    (killed / "config.yaml").write_text(
        (killed / "config.yaml").read_text().replace("batch_size: 32", "batch_size: 16")
    )
    outcome = t2g("resume", killed, "--workers", 1)
    assert outcome.status == 2 and "made with --batch-size 32" in outcome.err


def test_a_run_that_was_stopped_while_it_prepared_resumes(t2g, tmp_path):
    assert main(["generate", "clicks", "--rows", "20000", "--out", str(tmp_path / "t.csv")]) == 0
    run, flags = tmp_path / "run", ["--target", "label", "--split-megabytes", 0.5, "--max-steps", 3, "--device", "cpu"]
    with started("train", tmp_path / "t.csv", *flags, "--out", run) as job:
        wait_until(lambda: list(run.glob("dataset/.*/fit-1.json")))
        job.terminate()
        assert job.finish()[0] == 143
    assert "not prepared yet" in t2g("status", run).out
    outcome = t2g("resume", run, "--json")
    assert outcome.json["state"] == "finished" and "already done" in outcome.err
    assert outcome.json["fingerprint"] == prepared(tmp_path / "t.csv", target="label").fingerprint
