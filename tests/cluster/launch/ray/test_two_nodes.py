"""Jobs and sweeps that share one Ray cluster of two nodes. The last test hides a folder from a node for good."""

import json
import os

import psutil
import pytest

from cluster.checkpoints import checkpoint_path
from data_pipeline.dataset.folder import Dataset
from data_pipeline.storage.locations import location
from tests.browser import opened_page
from tests.gpus import needs_cpu_build
from tests.processes import record, wait_until, workers_of
from tests.resumption import ENDLESS, FLAGS, assert_same_run, saved_step, started
from tests.servers.commands import run_commands
from tests.servers.ray_nodes import node_of, trials_of
from tests.tables import mixed_table, prepared, write_csv

pytest.importorskip("ray")
FHIM = ["--model", "group-fhim", "--grid", "lambda_factors=0.3,0.03,0.01", "--json"]


def on(cluster, *arguments, **variables):
    environment = os.environ | cluster.variables | variables
    return started(*arguments, "--launcher", "ray", "--address", cluster.address, env=environment)


def each_on(cluster, *commands):
    """The exit status and the log of each command. They share one process."""
    commands = [[*command, "--launcher", "ray", "--address", cluster.address] for command in commands]
    return run_commands(commands, os.environ | cluster.variables)


def finish(job, expected=0):
    status, out, err = job.finish()
    assert status == expected, err
    return json.loads(out)


def test_a_job_survives_the_replacement_of_a_node_and_lists_its_workers_warning(
    ray_nodes, mixed_csv, unbroken, tmp_path
):
    run = tmp_path / "run"
    source = [mixed_csv, "--target", "bought", "--ignore", "spend,tier"]
    with on(ray_nodes, "train", *source, "--out", run, "--nodes", 2, *FLAGS) as job:
        job.reach(run, 90)
        checkpoint_path(run, 999).write_bytes(b"damaged")  # only the worker that resumes will find it
        ray_nodes.order("remove")
        ray_nodes.order("add")
        status, out, err = job.finish(400)
    assert status == 0 and "resuming from step" in err and "on 2 nodes" in err, err
    result = json.loads(out)
    assert result["state"] == "finished"
    assert sum("999.npz is damaged" in warning["message"] for warning in result["warnings"]) == 1, err
    assert_same_run(run, unbroken)


def test_prepare_spreads_files_and_file_splits_and_gives_the_local_dataset(ray_nodes, tmp_path):
    sources = [write_csv(tmp_path / f"{rows}.csv", mixed_table(rows, rows)) for rows in (3000, 40, 500)]
    unlabelled = tmp_path / "unlabelled.csv"
    unlabelled.write_text(sources[0].read_text().replace(",yes,", ",,", 1))
    flags = ["--target", "bought", "--split-megabytes", 0.03]
    (status, err), (bad_status, bad_err) = each_on(
        ray_nodes,
        ["prepare", *sources, *flags, "--out", tmp_path / "data"],
        ["prepare", unlabelled, *sources[1:], *flags, "--out", tmp_path / "bad"],
    )
    assert status == 0, err
    assert Dataset(tmp_path / "data").fingerprint == prepared(sources, target="bought").fingerprint
    assert bad_status == 2 and "unlabelled.csv, line" in bad_err and not (tmp_path / "bad").exists()


def test_resources_that_the_cluster_can_never_supply_are_refused(ray_nodes, mixed_dataset, tmp_path):
    train = ["train", mixed_dataset.folder, "--out", tmp_path / "run"]
    *jobs, sweep = each_on(
        ray_nodes,
        [*train, "--nodes", 3],
        [*train, "--workers", 2],
        [*train, "--device", "gpu"],
        ["sweep", mixed_dataset.folder, *FLAGS, "--grid", "workers=3", "--out", tmp_path / "sweep"],
    )
    for status, err in jobs:
        assert status == 2 and "the Ray cluster can supply" in err, err
    status, err = sweep
    assert status == 2 and "can supply 2" in err, err
    assert not list(tmp_path.iterdir())


@needs_cpu_build
def test_a_cluster_with_gpus_and_a_cpu_build_of_torch_names_the_wheel(ray_nodes, mixed_dataset, tmp_path):
    ray_nodes.order("add-gpu")
    try:
        with on(ray_nodes, "train", mixed_dataset.folder, "--out", tmp_path / "run") as job:
            status, _, err = job.finish(90)
    finally:
        ray_nodes.order("remove-gpu")
    assert status == 2 and "is a CPU build" in err and "cu130" in err and not list(tmp_path.iterdir()), err


def test_the_doctors_workers_get_the_commands_gloo_settings(ray_nodes, tmp_path):
    flags = ["--nodes", 2, "--out", tmp_path, "--wait-minutes", 3, "--json"]
    with on(ray_nodes, "doctor", *flags, GLOO_SOCKET_IFNAME="absent0") as job:
        status, out, err = job.finish()
    (failure,) = (check for check in json.loads(out)["checks"] if not check["ok"])
    assert status == 1 and failure["name"] == "collective" and "Traceback" not in err
    assert "absent0" in failure["message"] and "Set GLOO_SOCKET_IFNAME" in failure["message"]


def test_folds_and_paths_run_on_two_nodes_and_a_larger_grid_runs_only_what_is_new(t2g, ray_nodes, mixed_csv, tmp_path):
    sweep = tmp_path / "sweep"
    command = ["sweep", mixed_csv, "--target", "bought", "--ignore", "spend,tier", *FHIM, "--folds", 2, "--out", sweep]
    command += ["--grid", "lambda_linear=0.003"]
    cluster = psutil.Process(ray_nodes.process.pid)
    nodes = set()
    with on(ray_nodes, *command) as job:
        wait_until(lambda: nodes.update(map(node_of, trials_of(cluster))) or len(nodes) == 2)
        first = finish(job)
    written = {path: path.stat().st_mtime_ns for path in sweep.glob("trials/*/*/model.npz")}
    with on(ray_nodes, *command, "--grid", "lambda_linear=0.1") as job:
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


def test_a_trial_spans_two_nodes_and_the_sweep_survives_the_loss_of_one(ray_nodes, mixed_dataset, unbroken, tmp_path):
    sweep = tmp_path / "sweep"
    cluster = psutil.Process(ray_nodes.process.pid)
    with on(ray_nodes, "sweep", mixed_dataset.folder, *FLAGS, "--grid", "workers=2", "--out", sweep) as job:
        job.reach(sweep / "trials/0000", 315)
        assert len({node_of(worker) for worker in workers_of(cluster)}) == 2
        ray_nodes.order("remove")
        ray_nodes.order("add")
        assert finish(job)["trials"][0]["state"] == "finished"
    assert_same_run(sweep / "best", unbroken)


def test_a_sweep_in_s3_saves_on_a_signal_and_fails_if_every_trial_does(t2g, ray_nodes, s3, mixed_dataset):
    sweep = location("s3://bucket/sweep")
    command = ["sweep", mixed_dataset.folder, *ENDLESS]
    with on(ray_nodes, *command, "--grid", "seed=0", "--out", sweep) as job:
        job.reach(sweep / "trials/0000", 100)
        job.terminate()
        assert finish(job, 143)["state"] == t2g("status", sweep, "--json").json["state"] == "stopped"
    assert record(sweep / "trials/0000")["step"] == saved_step(sweep / "trials/0000")
    with on(ray_nodes, *command, "--grid", "learning_rate=1e30", "--out", sweep.with_name("failing")) as job:
        assert "no longer finite" in finish(job, 1)["error"]


def test_a_folder_that_a_node_cannot_see_is_an_error(ray_nodes, closed, mixed_dataset, mixed_csv, tmp_path):
    if not closed:
        pytest.skip("hiding a folder from one node needs a mount namespace")
    ray_nodes.order("remove")
    ray_nodes.order(f"add {tmp_path}")
    train = ["train", mixed_dataset.folder, "--out", tmp_path / "runs/a", "--nodes", 2]
    prepare = ["prepare", mixed_csv, "--target", "bought", "--split-megabytes", 0.02, "--out", tmp_path / "data"]
    for status, err in each_on(ray_nodes, train, prepare):
        assert status == 2 and f"cannot see {tmp_path}" in err, err
    assert record(tmp_path / "runs/a")["state"] == "failed"
