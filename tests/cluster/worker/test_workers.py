import ipaddress
import json
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from cluster.launch.machine import python_environment
from cluster.launch.node import worker_variables
from cluster.launch.plan import WorkerInfo
from tests.processes import alive, endless_job, record, wait_until, workers_of
from tests.resumption import ENDLESS, FLAGS, assert_same_run, saved_step, started
from tests.tables import floats, mixed_table, prepared, write_csv

pytestmark = pytest.mark.usefixtures("one_worker_in_process")


@pytest.fixture(scope="module")
def awkward_dataset(tmp_path_factory):
    """1,201 training rows and 61 for validation, both prime: in the last batches some workers have no rows."""
    folder = tmp_path_factory.mktemp("awkward")
    train, valid, test = (write_csv(folder / f"{rows}.csv", mixed_table(rows, rows)) for rows in (1201, 61, 211))
    return prepared(train, target="bought", ignore=("spend", "tier"), valid=(str(valid),), test=(str(test),))


def test_one_two_and_three_workers_give_the_same_predictions_and_scores(t2g, awkward_dataset, tmp_path):
    flags = ["--precision", 32, "--batch-size", 100, "--epochs", 10, "--device", "cpu", "--json"]
    one, *others = (
        t2g("train", awkward_dataset.folder, *flags, "--workers", n, "--out", tmp_path / str(n)).json for n in (1, 2, 3)
    )
    assert one["valid"]["rows"] == 61 and one["test"]["auc"] > 0.85
    for other in others:
        assert other["traffic"]["collectives"] < 2.5 and other["step"] == one["step"]
        assert other["valid"] == pytest.approx(one["valid"], abs=1e-6)
        for name, column in (("test_predictions.csv", "prediction"), ("metrics.csv", "reward_average")):
            ours, theirs = (floats(Path(run["run"]) / name, column) for run in (one, other))
            assert ours.std() > 0 and np.array_equal(theirs, ours)


def own_trainer(dataset, out, workers):
    out.mkdir()
    script = [sys.executable, Path(__file__).with_name("own_trainer.py"), dataset.folder, out]
    shared = python_environment() | worker_variables(workers, WorkerInfo())
    processes = [
        subprocess.Popen([*script, str(rank), str(workers)], env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
        for rank in range(workers)
    ]
    try:
        assert [process.wait(180) for process in processes] == [0] * workers
    finally:
        for process in processes:
            process.kill()
    return [
        {
            f"{kernel} {name}": x
            for kernel in ("plain", "padded", "fused", "loaded")
            for name, x in np.load(out / f"{kernel}-{rank}.npz").items()
        }
        for rank in range(workers)
    ]


def test_every_process_holds_the_same_reward_average_graph_and_weights(awkward_dataset, tmp_path):
    (alone,), (first, *others) = (own_trainer(awkward_dataset, tmp_path / str(n), n) for n in (1, 3))
    assert len(set(alone["plain averages"])) == 2 * 13
    for name in alone:
        assert all(np.array_equal(first[name], other[name]) for other in others), name
        assert first[name] == pytest.approx(alone[name], abs=1e-5), name


@pytest.mark.parametrize("rank", [0, 1])
def test_a_dead_worker_ends_the_job_and_leaves_the_best_model_and_no_process(t2g, mixed_dataset, tmp_path, rank):
    with endless_job(mixed_dataset, tmp_path / "run") as (launcher, workers):
        workers[rank].kill()
        out, err = launcher.communicate(timeout=20)
        assert not any(map(alive, workers))
    assert launcher.returncode == 1 and f"worker {rank} died of SIGKILL" in err and "Traceback" not in err
    assert json.loads(out)["state"] == record(tmp_path / "run")["state"] == "failed"
    assert t2g("evaluate", tmp_path / "run", "--json").json["auc"] > 0.6


def test_workers_listen_on_loopback_only_and_end_when_the_launcher_is_killed(mixed_dataset, tmp_path):
    with endless_job(mixed_dataset, tmp_path / "run") as (launcher, _):
        family = launcher.children(recursive=True)
        sockets = [each for process in (launcher, *family) for each in process.net_connections()]
        addresses = [address.ip for each in sockets for address in (each.laddr, each.raddr) if address]
        assert addresses and all(ipaddress.ip_address(address).is_loopback for address in addresses)
        launcher.kill()
        wait_until(lambda: not any(map(alive, family)), 20)


def test_the_workers_of_a_machine_hold_one_table_between_them(mixed_dataset, tmp_path):
    def mapped_tables(worker):
        lines = Path(f"/proc/{worker.pid}/maps").read_text().splitlines()
        return {line.split()[4] for line in lines if "memfd:t2g-table" in line}

    with endless_job(mixed_dataset, tmp_path / "run") as (_, workers):
        first, second = map(mapped_tables, workers)
    assert len(first) == 2 and first == second, "the inodes of the rows and of their sums of squares"


def test_a_worker_is_named_if_it_freezes_and_its_run_resumes(t2g, mixed_dataset, unbroken, tmp_path):
    run = tmp_path / "run"
    with started("train", mixed_dataset.folder, "--out", run, "--workers", 2, "--heartbeat-timeout", 5, *FLAGS) as job:
        job.reach(run, 300)
        family = job.children(recursive=True)
        workers_of(job)[0].suspend()
        status, _, err = job.finish(30)
    assert status == 1 and f"worker 0 on {socket.gethostname()} is frozen" in err and "for 5 s" in err, err
    assert record(run)["state"] == "failed" and not any(map(alive, family))
    assert "resuming from step" in t2g("resume", run).err
    assert_same_run(run, unbroken, exact=False)


def test_a_jobs_only_worker_is_the_calling_process_and_saves_on_a_signal(mixed_dataset, tmp_path):
    run = tmp_path / "run"
    with started("train", mixed_dataset.folder, "--out", run, *ENDLESS) as job:
        job.reach(run, 1)
        assert not job.children()
        job.terminate()
        assert job.finish()[0] == 143
    assert (record(run)["state"], record(run)["step"]) == ("stopped", saved_step(run))
