import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from cluster.launch.launcher import Membership
from cluster.launch.node import worker_variables
from cluster.launch.peers import join_attempt
from cluster.launch.plan import Plan, WorkerInfo
from cluster.outcomes import JobFailed
from cluster.worker import rendezvous

ADDRESS = "192.0.2.1"


def member(rank):
    return Membership(rank=rank, local_rank=0, processes=3, nodes=3, host="127.0.0.1", port=0)


def attempt_on(store):
    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(lambda rank: join_attempt(store, member(rank), "run", 20), range(3)))


def test_a_restart_that_no_agent_counts_is_a_new_attempt():
    store = dist.HashStore()
    first = attempt_on(store)
    first[0].set("outcome", "failed")
    second = attempt_on(store)
    second[0].set("plan", "")
    assert not first[0].check(["restarted"]) and second[0].check(["restarted"])
    assert all(each.check(["plan"]) and not each.check(["outcome"]) for each in second)


def test_processes_that_never_come_are_named():
    with pytest.raises(JobFailed, match=r"process\(es\) 1, 2 of the job did not reach"):
        join_attempt(dist.HashStore(), member(0), "run", 0.1)
    store = dist.HashStore()
    store.set_timeout(timedelta(seconds=0.1))
    with pytest.raises(JobFailed, match=r"rank\(s\) 0, 2 did not reach"):
        rendezvous.all_gather_text(store, "address", "", 1, 3)


@pytest.fixture
def interface(closed):
    """A second interface in the closed network. It leads nowhere."""
    if not closed:
        pytest.skip("adding an interface needs a network namespace")
    subprocess.run(["ip", "link", "add", "t2g0", "type", "bridge"], check=True)
    subprocess.run(["ip", "addr", "add", f"{ADDRESS}/24", "dev", "t2g0"], check=True)
    subprocess.run(["ip", "link", "set", "t2g0", "up"], check=True)
    yield
    subprocess.run(["ip", "link", "delete", "t2g0"], check=True)


@pytest.mark.parametrize(
    ("other", "given", "expected"),
    [
        ("127.0.0.1", {}, {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}),
        (ADDRESS, {}, {"GLOO_SOCKET_IFNAME": "t2g0"}),
        (ADDRESS, {"NCCL_SOCKET_IFNAME": "ib0"}, {"GLOO_SOCKET_IFNAME": "t2g0", "NCCL_SOCKET_IFNAME": "ib0"}),
        (ADDRESS, {"GLOO_SOCKET_IFNAME": "eth1"}, {"GLOO_SOCKET_IFNAME": "eth1"}),
    ],
)
def test_a_node_whose_name_is_loopback_takes_the_interface_to_its_peers(interface, monkeypatch, other, given, expected):
    """other: the address from which rank 1 reaches the rendezvous."""
    monkeypatch.setattr("socket.gethostname", lambda: "127.0.1.1")
    monkeypatch.setattr(dist, "init_process_group", lambda *_, **__: None)
    plan = Plan(
        workers=1, world_size=2, device="cpu", run="", dataset="", job="", model={}, training={}, wait_seconds=20
    )
    worker = WorkerInfo(host="127.0.1.1")
    store = dist.HashStore()
    store.set("address/1", other)
    with mock.patch.dict(os.environ, given, clear=True):
        os.environ.update(worker_variables(1, worker))
        rendezvous.form_process_group(plan, worker, torch.device("cpu"), store)
        assert {name: value for name, value in os.environ.items() if "IFNAME" in name} == expected
