"""Jobs on three hosts that have addresses of their own. `python -m benchmarks.faults` tries every fault under both."""

import pytest

from tests.faults import FLAGS, under_ray, under_torchrun
from tests.resumption import assert_same_run
from tests.servers.hosts import separate_hosts

HEARTBEAT_TIMEOUT = 10


@pytest.fixture
def hosts(closed):
    if not closed:
        pytest.skip("separate hosts need network namespaces")
    with separate_hosts(3) as hosts:
        yield hosts


@pytest.fixture(scope="module")
def unbroken_on_three(trained_once, mixed_dataset):
    return trained_once("unbroken-on-three", mixed_dataset.folder, "--workers", "3", *FLAGS)


def test_under_torchrun_a_cut_link_and_a_frozen_worker_are_named_and_the_run_resumes(
    hosts, mixed_dataset, unbroken_on_three, tmp_path
):
    under_torchrun(hosts, mixed_dataset.folder, tmp_path / "run", ["a cut link", "a frozen worker"], HEARTBEAT_TIMEOUT)
    assert_same_run(tmp_path / "run", unbroken_on_three)


def test_under_ray_a_killed_node_is_named_and_the_job_restarts(hosts, mixed_dataset, unbroken_on_three, tmp_path):
    pytest.importorskip("ray")
    under_ray(hosts, mixed_dataset.folder, tmp_path / "run", ["a killed node"], timeout=60)
    assert_same_run(tmp_path / "run", unbroken_on_three)
