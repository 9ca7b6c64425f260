"""A job and a sweep on the Ray cluster that a command starts for itself."""

import ipaddress
import json
import os
import signal
from contextlib import suppress

import psutil
import pytest

from cluster.runs.sweep_record import fold_dataset
from data_pipeline.dataset.folder import Dataset
from tests.browser import opened_page
from tests.events import events, saved
from tests.processes import alive, record, wait_until, workers_of
from tests.resumption import FLAGS, assert_same_run, saved_step, started
from tests.runs import evaluated
from tests.servers.ray_nodes import NORMAL_PRIORITY, agents_of, trials_of
from tests.tables import read_csv, split_rows

pytest.importorskip("ray")


def assert_on_loopback(job):
    for process in (job, *job.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            for address in (ipaddress.ip_address(each.laddr.ip) for each in process.net_connections()):
                assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, process.cmdline()


def test_a_private_cluster_restarts_a_killed_worker_stops_on_a_signal_and_ends(t2g, mixed_dataset, unbroken, tmp_path):
    run = tmp_path / "run"
    user = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | NORMAL_PRIORITY
    with started(
        "train", mixed_dataset.folder, "--out", run, "--workers", 2, "--launcher", "ray", *FLAGS, env=user
    ) as job:
        job.reach(run, 1)
        processes = job.children(recursive=True)
        workers = workers_of(job)
        raylet = next(process for process in processes if process.name() == "raylet").environ()
        assert raylet["HOME"] != user["HOME"]
        assert [worker.parent().name() for worker in workers] == ["raylet"] * 2, "Ray's own processes are the workers"
        assert raylet["RAY_USAGE_STATS_ENABLED"] == raylet["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
        assert_on_loopback(job)
        workers[1].kill()
        job.reach(run, saved_step(run) + 90)
        processes += job.children(recursive=True)
        job.send_signal(signal.SIGTERM)
        status, out, err = job.finish()
        wait_until(lambda: not any(map(alive, processes)), 30)
    assert status == 143 and "worker 1 has died" in err and "resuming from step" in err, err
    assert json.loads(out)["step"] == saved_step(run)
    assert t2g("resume", run).status == 0
    assert_same_run(run, unbroken)


def test_a_killed_sweep_leaves_no_process_and_resumes_and_a_diverging_trial_spoils_nothing(
    t2g, mixed_dataset, unbroken, tmp_path
):
    sweep = tmp_path / "<i>"
    grid = ["--grid", "learning_rate=0.01,1e30,1e-5", "--grid", "lambda2=0.003"]
    command = ["sweep", mixed_dataset.folder, *grid, *FLAGS, "--asha", "--concurrent", 1, "--out", sweep]
    with started(*command) as job:
        job.reach(sweep / "trials/0000", 225)
        live = t2g("status", sweep, "--json").json
        processes = job.children(recursive=True)
        trials = trials_of(job)
        agents = agents_of(job)
        job.kill()
        wait_until(lambda: not any(map(alive, processes)), 10)
    assert trials and len(agents) == 2
    assert live["state"] == live["trials"][0]["state"] == "running" and "killed" in t2g("status", sweep).out
    with started(*command, "--logger", "CSVLogger", "--logger-option", f"save_dir={tmp_path}") as job:
        status, out, err = job.finish()
    assert status == 0, err
    result = json.loads(out)
    good, diverged, slow = result["trials"]
    assert [trial["state"] for trial in result["trials"]] == ["finished", "failed", "pruned"]
    assert (
        "no longer finite" in diverged["error"] and slow["steps"] == 70 and len(list(tmp_path.glob("*/version_*"))) == 2
    )
    assert good["metric"] == record(unbroken)["valid"]["auc"] and record(sweep / "trials/0000")["test"] is None
    assert_same_run(sweep / "best", unbroken, exact=False)
    assert evaluated(t2g("evaluate", result["best"], "--json")) == result["test"]
    assert read_csv(sweep / "trials.csv")["state"] == ["finished", "failed", "pruned"]
    with opened_page(sweep / "report.html") as page:
        assert page.inner_text("h1") == "Sweep <i>" and page.locator("#trials tr").count() == 4
        assert page.locator("#curves > svg, #option-learning_rate > svg").count() == 2
    for change, message in (("--seed=1", "begun with --seed"), ("--grid=width=4", "sweeps a grid over")):
        assert message in t2g(*command, change).err


def test_trials_of_one_and_two_workers_take_turns_on_loopback_and_save_on_a_signal(mixed_dataset, tmp_path):
    sweep = tmp_path / "sweep"
    command = ["sweep", mixed_dataset.folder, *FLAGS, "--grid", "workers=1,2", "--wait-minutes", 3, "--out", sweep]
    with started(*command) as job:
        job.reach(sweep / "trials/0001", 1)
        assert len(workers_of(job)) == 2
        assert_on_loopback(job)
        job.terminate()
        assert job.finish()[0] == 143
    stopped = record(sweep / "trials/0001")
    assert stopped["step"] == saved_step(sweep / "trials/0001") and stopped["state"] in ("stopped", "finished")
    with started(*command) as job:
        status, out, err = job.finish()
    assert status == 0, err
    one, two = json.loads(out)["trials"]
    assert one["state"] == two["state"] == "finished" and one["metric"] == pytest.approx(two["metric"])


def test_a_sweep_of_a_log_is_a_backtest_ranked_by_weight_and_only_its_winner_takes_the_last_pass(tmp_path):
    log = saved(events(w=[0.5, 1.5] * 1500), tmp_path / "log.csv")
    sweep = tmp_path / "sweep"
    flags = ["--target", "y", "--weight", "w", "--model", "lr", "--max-steps", 20, "--device", "cpu", "--json"]
    with started("sweep", log, *flags, "--folds", 2, "--grid", "learning_rate=0.01,0.1", "--out", sweep) as job:
        status, out, err = job.finish()
    assert status == 0, err
    result = json.loads(out)
    assert (result["metric"], result["split"]["kind"]) == ("weighted_auc", "time")
    first, second = (Dataset(fold_dataset(sweep, fold)) for fold in range(2))
    for fold in (first, second):
        assert split_rows(fold, "train").row.max() < split_rows(fold, "valid").row.min()
    assert second.rows["train"] == first.rows["train"] + first.rows["valid"]
    assert list(sweep.rglob("refit/model.npz")) == [sweep / "best/refit/model.npz"]
