"""Every use of Ray's private API. tests/cluster/launch/ray/test_internals.py fails when that API changes.

Ray has no public call for these needs:
- The autoscaler's limits tell a job that can never be supplied from one whose nodes have yet to start.
- A sweep under SLURM adds nodes to a cluster. `ray start` refuses a second node on one machine's loopback.
- A program may have imported Ray before it calls the API, and Ray decides on import where it will listen.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from typing import Any, NamedTuple

NODE_PORTS: dict[str, Any] = {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}
"""A node's ports. With 0 the system chooses, so two nodes can share a machine."""


class NodeType(NamedTuple):
    """The resources of one kind of node, and how many such nodes a cluster can have."""

    resources: dict[str, float]
    most: float


def autoscaler_node_types() -> list[NodeType]:
    """The kinds of node that the autoscaler may start. There are none for a cluster without an autoscaler."""
    from ray._private.state import state

    config = state.get_cluster_config()
    if not config:
        return []
    return [
        NodeType(dict(group.resources), group.max_count if group.max_count >= 0 else inf)
        for group in config.node_group_configs
    ]


def stays_on_loopback() -> bool:
    from ray._private.ray_constants import ENABLE_RAY_CLUSTER

    return not ENABLE_RAY_CLUSTER


@contextmanager
def running_node(address: str, cpus: int, object_store_bytes: int) -> Iterator[Callable[[], bool]]:
    """Run a node of the cluster at this address. Yields a test of whether its daemons are still alive."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    node = Node(RayParams(gcs_address=address, num_cpus=cpus, object_store_memory=object_store_bytes, **NODE_PORTS))
    try:
        yield node.remaining_processes_alive
    finally:
        node.kill_all_processes(check_alive=False, allow_graceful=True)
