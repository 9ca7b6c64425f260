"""Ray's private API, as cluster/launch/ray/internals.py uses it. No cluster is started."""

import inspect
import re
from math import inf
from pathlib import Path
from unittest import mock

import pytest

import cluster
from cluster.launch.ray import internals


@pytest.fixture(autouse=True)
def installed():
    pytest.importorskip("ray")


def test_one_file_uses_rays_private_api_and_only_inside_functions():
    package = Path(cluster.__file__).parent
    users = [path for path in package.rglob("*.py") if "ray._" in path.read_text()]
    assert users == [Path(internals.__file__)]
    assert not re.search(r"^(from|import) ray", users[0].read_text(), re.MULTILINE)


def test_where_ray_will_listen_is_read_from_its_own_constant():
    for listens_outside in (False, True):
        with mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", listens_outside):
            assert internals.stays_on_loopback() is not listens_outside


def test_the_autoscalers_limits_are_read_from_rays_own_message():
    from ray._private.state import state
    from ray.core.generated.autoscaler_pb2 import ClusterConfig, NodeGroupConfig

    groups = [NodeGroupConfig(resources={"GPU": 4}, max_count=2), NodeGroupConfig(resources={"CPU": 8}, max_count=-1)]
    with mock.patch.object(state, "get_cluster_config", autospec=True) as get_config:
        get_config.return_value = ClusterConfig(node_group_configs=groups)
        assert internals.autoscaler_node_types() == [({"GPU": 4}, 2), ({"CPU": 8}, inf)]
        get_config.return_value = None
        assert internals.autoscaler_node_types() == []


def test_a_node_is_started_and_ended_by_calls_that_ray_still_has():
    from ray._private import node

    assert inspect.signature(node.Node).parameters["head"].default is False
    with mock.patch.object(node, "Node", autospec=True) as node_class:
        with internals.running_node("127.0.0.1:1", cpus=2, object_store_bytes=200 << 20) as is_alive:
            is_alive()
        (parameters,) = node_class.call_args.args
    assert (parameters.gcs_address, parameters.num_cpus) == ("127.0.0.1:1", 2)
    node_class.return_value.remaining_processes_alive.assert_called_once()
    node_class.return_value.kill_all_processes.assert_called_once()
