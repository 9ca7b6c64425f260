import ipaddress
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from cluster.launchers.ray.connection import private_environment
from data_pipeline.dataset.folder import Dataset
from tests.gpus import needs_cpu_build
from tests.processes import alive, record, wait_until
from tests.resumption import FLAGS, assert_same_run, saved_step, started, workers_of
from tests.servers.network import free_ports
from tests.tables import mixed_table, prepared, write_csv

pytest.importorskip("ray")


def on(cluster, *arguments, **variables):
    environment = os.environ | cluster.variables | variables
    return started(*arguments, "--launcher", "ray", "--address", cluster.address, env=environment)


def agents_of(job):
    found = []
    for process in job.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [process] if "".join(process.cmdline()).endswith("Agent") else []
    return found


def test_a_private_cluster_is_told_to_contact_nothing(tmp_path):
    variables = private_environment(tmp_path)
    assert variables["HOME"] == str(tmp_path) and (tmp_path / "ray_bootstrap_config.yaml").exists()
    assert variables["RAY_USAGE_STATS_ENABLED"] == variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    assert variables["RAY_USAGE_STATS_REPORT_URL"].startswith("http://127.0.0.1:")


def test_a_private_home_does_not_hide_the_users_own_packages(tmp_path):
    command = [sys.executable, "-m", "site", "--user-base"]
    outside = subprocess.run(command, capture_output=True, text=True)
    inside = subprocess.run(command, capture_output=True, text=True, env=os.environ | private_environment(tmp_path))
    assert inside.stdout == outside.stdout != ""


def test_a_killed_command_leaves_no_agent_of_its_private_cluster(mixed_dataset, tmp_path):
    with started("train", mixed_dataset.folder, "--out", tmp_path / "run", "--launcher", "ray", *FLAGS) as job:
        wait_until(lambda: len(agents_of(job)) == 2)
        processes = job.children(recursive=True)
        job.kill()
        wait_until(lambda: not any(map(alive, processes)), 10)


def test_a_private_cluster_restarts_a_killed_worker_stops_on_a_signal_and_ends(t2g, mixed_dataset, unbroken, tmp_path):
    run, user = tmp_path / "run", {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    with started(
        "train", mixed_dataset.folder, "--out", run, "--workers", 2, "--launcher", "ray", *FLAGS, env=user
    ) as job:
        job.reach(run, 1)
        processes, workers = job.children(recursive=True), workers_of(job)
        raylet = next(process for process in processes if process.name() == "raylet").environ()
        assert raylet["HOME"] != workers[0].environ()["HOME"] == user["HOME"]
        assert raylet["RAY_USAGE_STATS_ENABLED"] == raylet["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
        for process in (job, *processes):
            with suppress(psutil.NoSuchProcess):
                for address in (ipaddress.ip_address(each.laddr.ip) for each in process.net_connections()):
                    assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, process.cmdline()
        workers[1].kill()
        job.reach(run, saved_step(run) + 90)
        processes += job.children(recursive=True)
        job.send_signal(signal.SIGTERM)
        status, out, err = job.finish()
        wait_until(lambda: not any(map(alive, processes)), 30)
    assert status == 143 and "worker 1 died of SIGKILL" in err and "resuming from step" in err, err
    assert json.loads(out)["step"] == saved_step(run)
    assert t2g("resume", run).status == 0
    assert_same_run(run, unbroken)


def test_a_job_on_two_nodes_finishes_though_one_is_removed_and_replaced(ray_nodes, mixed_csv, unbroken, tmp_path):
    run, source = tmp_path / "run", [mixed_csv, "--target", "bought", "--ignore", "spend,tier"]
    with on(ray_nodes, "train", *source, "--out", run, "--nodes", 2, *FLAGS) as job:
        job.reach(run, 90)
        ray_nodes.order("remove")
        ray_nodes.order("add")
        status, out, err = job.finish(400)
    assert status == 0 and "resuming from step" in err and "on 2 nodes" in err, err
    assert json.loads(out)["state"] == "finished"
    assert_same_run(run, unbroken)


def test_prepare_spreads_files_and_parts_and_gives_the_local_dataset(ray_nodes, tmp_path):
    sources = [write_csv(tmp_path / f"{rows}.csv", mixed_table(rows, rows)) for rows in (3000, 40, 500)]
    flags = ["--target", "bought", "--part-megabytes", 0.03, "--out", tmp_path / "data"]
    with on(ray_nodes, "prepare", *sources, *flags) as job:
        status, _, err = job.finish()
    assert status == 0, err
    assert Dataset(tmp_path / "data").fingerprint == prepared(sources, target="bought").fingerprint

    sources[0].write_text(sources[0].read_text().replace(",yes,", ",,", 1))
    with on(ray_nodes, "prepare", *sources, *flags[:-1], tmp_path / "bad") as job:
        status, _, err = job.finish()
    assert status == 2 and "3000.csv, line" in err and not (tmp_path / "bad").exists()


@pytest.mark.parametrize("flags", ["--nodes 3", "--workers 2", "--device gpu"])
def test_resources_that_the_cluster_can_never_supply_are_refused(ray_nodes, mixed_dataset, tmp_path, flags):
    with on(ray_nodes, "train", mixed_dataset.folder, "--out", tmp_path / "run", *flags.split()) as job:
        status, _, err = job.finish(90)
    assert status == 2 and "the Ray cluster can supply" in err and not list(tmp_path.iterdir())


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


def test_a_folder_that_a_node_cannot_see_is_an_error(ray_nodes, closed, mixed_dataset, mixed_csv, tmp_path):
    if not closed:
        pytest.skip("hiding a folder from one node needs a mount namespace")
    ray_nodes.order("remove")
    ray_nodes.order(f"add {tmp_path}")
    train = ["train", mixed_dataset.folder, "--out", tmp_path / "runs/a", "--nodes", 2]
    prepare = ["prepare", mixed_csv, "--target", "bought", "--part-megabytes", 0.02, "--out", tmp_path / "data"]
    for arguments in (train, prepare):
        with on(ray_nodes, *arguments) as job:
            status, _, err = job.finish(120)
        assert status == 2 and f"cannot see {tmp_path}" in err, err
    assert record(tmp_path / "runs/a")["state"] == "failed"


@pytest.mark.parametrize(
    ("address", "cause"), [("127.0.0.1:PORT", "no Ray cluster can be reached"), ("ray://127.0.0.1:1", "HOST:PORT")]
)
def test_an_unreachable_cluster_is_an_error(t2g, mixed_dataset, tmp_path, address, cause):
    address = address.replace("PORT", str(*free_ports(1)))
    outcome = t2g("train", mixed_dataset.folder, "--out", tmp_path / "run", "--launcher", "ray", "--address", address)
    assert outcome.status == 2 and cause in outcome.err and not list(tmp_path.iterdir())
