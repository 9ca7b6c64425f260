"""What a Ray cluster has: its resources, and what is installed on its nodes."""

import socket
import time
from collections.abc import Callable, Mapping
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cluster.core.versions import NOT_INSTALLED, installed_version
from cluster.launchers.ray.internals import NodeType, autoscaler_node_types
from data_pipeline.core.errors import InputError
from t2g.devices.nvidia import installed_gpus
from t2g.devices.wheels import cpu_build_fault, torch_build, unusable

SECONDS_TO_ANSWER = 30
SECONDS_BETWEEN_LISTINGS = 2


def live_nodes() -> list[NodeType]:
    return [NodeType(node["Resources"], 1) for node in ray.nodes() if node["Alive"]]


def node_types() -> list[NodeType]:
    """The nodes that the autoscaler may start, or without one the live nodes."""
    return autoscaler_node_types() or live_nodes()


def nodes_with(wanted: Mapping[str, int]) -> float:
    """The most nodes that the cluster can ever have with these resources each."""

    def count(types: list[NodeType]) -> float:
        return sum(kind.most for kind in types if all(kind.resources.get(name, 0) >= wanted[name] for name in wanted))

    return max(count(autoscaler_node_types()), count(live_nodes()))


class LostNodes:
    """Tells once of each node that Ray has declared dead."""

    def __init__(self) -> None:
        self.known: set[str] = set()
        self.next_listing = 0.0

    def among(self, node_ids: set[str]) -> list[str]:
        """The host names of those that have died since the last listing."""
        if time.monotonic() < self.next_listing:
            return []
        self.next_listing = time.monotonic() + SECONDS_BETWEEN_LISTINGS
        watched = node_ids - self.known
        lost = [node for node in ray.nodes() if node["NodeID"] in watched and not node["Alive"]]
        self.known.update(node["NodeID"] for node in lost)
        return [node["NodeManagerHostname"] for node in lost]


def _ask_nodes(resource: str, question: Callable[[], Any]) -> dict[str, Any]:
    """The answers, by host name, of the live nodes that have this resource and answer in time."""
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get(resource)]
    if not nodes:
        return {}
    task: Any = ray.remote(num_cpus=0)(question)
    placements = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=True) for node in nodes]
    calls = [task.options(scheduling_strategy=placement).remote() for placement in placements]
    ready, _ = ray.wait(calls, num_returns=len(calls), timeout=SECONDS_TO_ANSWER)
    answered = [(node, call) for node, call in zip(nodes, calls, strict=True) if call in ready]
    return {node["NodeManagerHostname"]: ray.get(call) for node, call in answered}


def require_same_version() -> None:
    """Refuse a cluster on which a node lacks this version of table2graph."""
    absent = NOT_INSTALLED

    def version() -> str | None:  # a local function is pickled whole, so it runs where the package is missing
        from importlib import metadata, util

        if util.find_spec("cluster") is None:
            return None
        return next((each.version for each in metadata.distributions(name="table2graph")), absent)

    own = installed_version()
    for host, found in _ask_nodes("CPU", version).items():
        if found != own:
            raise InputError(
                f"table2graph is {found or absent} on node {host}, and {own} here. Install one version on every node."
            )


def cpu_build_on_gpu_node() -> str | None:
    """The fault of a live GPU node whose torch is a CPU build. Other faults of GPUs are found by the workers."""

    def fault() -> str | None:
        build = torch_build()
        if build.has_gpu_support:
            return None
        return str(unusable(cpu_build_fault(socket.gethostname(), build.version, installed_gpus())))

    return next(filter(None, _ask_nodes("GPU", fault).values()), None)
