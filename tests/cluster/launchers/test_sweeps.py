import json
import os
import re
from contextlib import suppress

import psutil
import pytest

from data_pipeline.storage.locations import location
from tests.browser import opened_page
from tests.processes import alive, record, wait_until
from tests.resumption import FLAGS, assert_same_run, saved_step, started, workers_of
from tests.runs import evaluated
from tests.servers.slurm import ask
from tests.tables import read_csv

pytest.importorskip("ray")
FHIM = ["--model", "group-fhim", "--grid", "lambda_factors=0.3,0.03,0.01", "--json"]


def finish(job, expected=0):
    status, out, err = job.finish()
    assert status == expected, err
    return json.loads(out)


def trials_of(process):
    found = []
    for child in process.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [child] if re.fullmatch(r"ray::\w+\.train", "".join(child.cmdline())) else []
    return found


def node_of(process):
    return next(parent.pid for parent in process.parents() if parent.name() == "raylet")


def test_a_killed_sweep_goes_on_and_a_diverging_trial_spoils_nothing(t2g, mixed_dataset, unbroken, tmp_path):
    sweep, grid = tmp_path / "<i>", ["--grid", "learning_rate=0.01,1e30,1e-5", "--grid", "lambda2=0.003"]
    command = ["sweep", mixed_dataset.folder, *grid, *FLAGS, "--asha", "--concurrent", 1, "--out", sweep]
    with started(*command) as job:
        job.reach(sweep / "trials/0000", 225)
        live, processes = t2g("status", sweep, "--json").json, job.children(recursive=True)
        trials = trials_of(job)
        job.kill()
        wait_until(lambda: not any(map(alive, processes)), 20)
    assert trials
    assert live["state"] == live["trials"][0]["state"] == "running" and "killed" in t2g("status", sweep).out
    with started(*command, "--logger", "CSVLogger", "--logger-option", f"save_dir={tmp_path}") as job:
        result = finish(job)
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


def test_folds_and_paths_run_on_two_nodes_and_a_larger_grid_runs_only_what_is_new(t2g, ray_nodes, mixed_csv, tmp_path):
    sweep, environment = tmp_path / "sweep", os.environ | ray_nodes.variables
    command = ["sweep", mixed_csv, "--target", "bought", "--ignore", "spend,tier", *FHIM, "--folds", 2, "--out", sweep]
    command += ["--launcher", "ray", "--address", ray_nodes.address, "--grid", "lambda_linear=0.1"]
    cluster, nodes = psutil.Process(ray_nodes.process.pid), set()
    with started(*command, env=environment) as job:
        wait_until(lambda: nodes.update(map(node_of, trials_of(cluster))) or len(nodes) == 2)
        first = finish(job)
    written = {path: path.stat().st_mtime_ns for path in sweep.glob("trials/*/*/model.npz")}
    with started(*command, "--grid", "lambda_linear=0.003", env=environment) as job:
        second = finish(job)
    assert second["trials"][:3] == first["trials"] and len(written) == 6 and second["best_trial"] >= 3
    assert all(path.stat().st_mtime_ns == moment for path, moment in written.items())
    assert record(sweep / f"earlier-best-{first['best_trial']}")["test"] == first["test"]
    last = second["trials"][-1]
    scores = [record(sweep / "trials/0005" / name)["valid"] for name in ("fold-0", "fold-1")]
    assert last["metric"] == pytest.approx((scores[0]["auc"] + scores[1]["auc"]) / 2) and last["spread"] > 0
    again = t2g("train", "--config", f"{last['runs'][1]}/config.yaml", "--out", tmp_path / "again", "--json").json
    assert again["valid"] == scores[1]
    with opened_page(sweep / "report.html") as page:
        assert (
            page.locator("#pair-1 > svg").count() == 1
            and "age x city" in page.locator("#stability text").all_text_contents()
        )


def test_a_trial_spans_two_nodes_and_the_sweep_outlasts_the_loss_of_one(ray_nodes, mixed_dataset, unbroken, tmp_path):
    sweep, cluster = tmp_path / "sweep", psutil.Process(ray_nodes.process.pid)
    command = [
        "sweep",
        mixed_dataset.folder,
        *FLAGS,
        "--launcher",
        "ray",
        "--address",
        ray_nodes.address,
        "--out",
        sweep,
    ]
    with started(*command, "--grid", "workers=3", env=os.environ | ray_nodes.variables) as job:
        status, _, err = job.finish()
    assert status == 2 and "can supply 2" in err and not sweep.exists()
    with started(*command, "--grid", "workers=2", env=os.environ | ray_nodes.variables) as job:
        job.reach(sweep / "trials/0000", 315)
        assert len({node_of(worker) for worker in workers_of(cluster)}) == 2
        ray_nodes.order("remove")
        ray_nodes.order("add")
        assert finish(job)["trials"][0]["state"] == "finished"
    assert_same_run(sweep / "best", unbroken)


def test_a_sweep_in_s3_saves_on_a_signal_and_fails_if_every_trial_does(t2g, ray_nodes, s3, mixed_dataset):
    sweep, ray = location("s3://bucket/sweep"), ["--launcher", "ray", "--address", ray_nodes.address]
    command = ["sweep", mixed_dataset.folder, *FLAGS, *ray, "--epochs", 1000, "--checkpoint-every", 100]
    with started(*command, "--grid", "seed=0", "--out", sweep, env=os.environ | ray_nodes.variables) as job:
        job.reach(sweep / "trials/0000", 100)
        job.terminate()
        assert finish(job, 143)["state"] == t2g("status", sweep, "--json").json["state"] == "stopped"
    assert record(sweep / "trials/0000")["step"] == saved_step(sweep / "trials/0000")
    command += ["--grid", "learning_rate=1e30", "--out", sweep.with_name("failing")]
    with started(*command, env=os.environ | ray_nodes.variables) as job:
        assert "no longer finite" in finish(job, 1)["error"]


def test_an_optuna_search_under_slurm_starts_ray_on_two_nodes(t2g, slurm, mixed_dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ["--range", "lambda_linear=0.003..0.03", "--trials", 6]
    flags += ["--launcher", "slurm", "--allocation", 2, "--out", "my sweep"]
    job = t2g("sweep", mixed_dataset.folder, *FHIM, *flags).json
    assert job["state"] == "running" and "in use" in t2g("sweep", mixed_dataset.folder, *FHIM, *flags).err
    wait_until(lambda: not ask("squeue", "-h", "-j", job["slurm_job"]), 150)
    result, log = t2g("status", "my sweep", "--json").json, (tmp_path / job["log"]).read_text()
    assert result["state"] == "finished" and len(result["trials"]) == 6 and result["test"]["auc"] > 0.9, log
    assert "2 node(s)" in log and "ExitCode=0:0" in ask("scontrol", "show", "job", job["slurm_job"])
