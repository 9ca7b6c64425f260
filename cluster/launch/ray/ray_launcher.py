"""The launcher for Ray: what a cluster has, the tasks of a preparation, and the layout of a job."""

import os
import socket
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice
from math import inf
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cluster.launch.launcher import Launcher
from cluster.launch.machine import NOT_INSTALLED, installed_version, probe_in_subprocess, threads
from cluster.launch.plan import JobPlan, LaunchOptions, Layout
from cluster.launch.ray.internals import NodeType, autoscaler_node_types
from cluster.launch.ray.remote import RayJob, is_ready, run_task
from cluster.options import JobOptions
from cluster.outcomes import JobFailed, Outcome, on_signals
from data_pipeline.errors import InputError
from data_pipeline.preparation.journal import Advance, PreparationTask
from data_pipeline.progress import log
from t2g.devices import (
    GpuSupply,
    allocated_gpus,
    choose_device,
    cpu_build_fault,
    installed_gpus,
    machine_gpus,
    torch_build,
    unusable,
)

SECONDS_TO_ANSWER = 30
S3_KEYS = ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN")
S3_SETTINGS = ("REGION", "DEFAULT_REGION", "ENDPOINT_URL", "ENDPOINT_URL_S3", "EC2_METADATA_DISABLED")
COLLECTIVE_PREFIXES = ("NCCL_", "TORCH_NCCL_", "GLOO_")
TASKS_AHEAD = 1000
SECONDS_TO_CANCEL = 30
Bundle = dict[str, float]
"""Resources that Ray sets aside on one node."""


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


def forwarded_environment(private: bool) -> dict[str, str]:
    """The command's variables that the nodes need. Ray's own workers inherit only those of their node's daemon."""
    names = [f"AWS_{name}" for name in (*S3_KEYS, *S3_SETTINGS)]
    names += [name for name in os.environ if name.startswith(COLLECTIVE_PREFIXES)]
    if private:
        names.append("HOME")
    return {name: os.environ[name] for name in names if name in os.environ}


class RayLauncher(Launcher):
    """Starts a job's workers on the Ray cluster to which this process is connected."""

    forks_here = False

    def __init__(self, options: LaunchOptions, private: bool) -> None:
        """Use the connected cluster. private: whether the command has started it itself."""
        super().__init__(options)
        self.spread = self._spread
        self.private = private
        self.environment = forwarded_environment(private)
        self.live_nodes = [NodeType(node["Resources"], 1) for node in ray.nodes() if node["Alive"]]
        self.possible_nodes = autoscaler_node_types()
        self.device = cache(lambda asked: choose_device(asked, self._gpu_supply))
        """Chooses 'cpu' or 'gpu'. A cluster that has GPUs trains on them, or says why it cannot."""
        if not private:
            require_same_version()

    def capacity(self, bundle: Bundle, most_on_a_node: float = inf) -> float:
        """How many such bundles the cluster can ever hold, on its live nodes or on those of its autoscaler."""

        def held_by(kind: NodeType) -> float:
            on_each_node = int(min(kind.resources.get(name, 0) / amount for name, amount in bundle.items()))
            return min(on_each_node, most_on_a_node) * kind.most if on_each_node else 0

        return max(sum(map(held_by, kinds)) for kinds in (self.live_nodes, self.possible_nodes))

    def _gpu_supply(self) -> GpuSupply:
        has_gpus = self.capacity({"GPU": 1}) > 0
        if not self.private:
            return GpuSupply(expected=has_gpus, fault=cpu_build_on_gpu_node())
        supply = machine_gpus(lambda: probe_in_subprocess(self.options.wait_seconds))
        return replace(supply, expected=has_gpus or allocated_gpus())

    def bundle(self, layout: Layout, workers: int, gpu_share: float = 1) -> Bundle:
        """The resources of this many of a job's workers. Only a job of one worker shares its GPU."""
        bundle: Bundle = {"CPU": workers * self.options.cpus}
        if layout.device == "gpu":
            bundle["GPU"] = gpu_share if layout.world_size == 1 else workers
        return bundle

    def room_for(self, layout: Layout, bundles: int, gpu_share: float = 1) -> float:
        """How many such jobs the cluster can hold, each in this many bundles. Refuses one that will never fit."""
        bundle = self.bundle(layout, layout.world_size // bundles, gpu_share)
        capacity = self.capacity(bundle, most_on_a_node=1 if layout.nodes > 1 else inf)
        if capacity < bundles:
            wanted = " and ".join(f"{count:g} {name}(s)" for name, count in bundle.items())
            raise InputError(
                f"the job needs {bundles} x {wanted}, and the Ray cluster can supply {capacity:.0f}. "
                "Lower --nodes, --workers or --cpus-per-worker, or add nodes."
            )
        return capacity / bundles

    def asked_layout(self, training: JobOptions) -> Layout:
        """The layout that these options ask for, whether or not it fits."""
        nodes = self.options.nodes or 1
        device = self.device(training.device)
        return Layout(nodes=nodes, workers=training.workers, world_size=nodes * training.workers, device=device)

    def layout(self, training: JobOptions) -> Layout:
        layout = self.asked_layout(training)
        self.room_for(layout, bundles=layout.nodes)
        return layout

    def _spread(self, tasks: Sequence[PreparationTask], advance: Advance) -> Iterator[Any]:
        if not self.capacity({"CPU": self.options.cpus}):
            raise InputError(f"no node of the Ray cluster can have {self.options.cpus} CPU(s).")
        as_remote: Any = ray.remote(
            num_cpus=self.options.cpus, max_retries=self.options.max_restarts, scheduling_strategy="SPREAD"
        )
        remote_task = as_remote(run_task)
        environment = self.environment | {"POLARS_MAX_THREADS": str(self.options.cpus)}
        calls = (remote_task.remote(environment, ray.cloudpickle.dumps(task)) for task in tasks)
        pending = deque(islice(calls, TASKS_AHEAD))
        while pending:
            while not is_ready(pending[0], self.options.wait_seconds):
                is_idle = ray.available_resources().get("CPU", 0) >= ray.cluster_resources().get("CPU", 0)
                if is_idle:
                    raise JobFailed("Ray found no node to prepare on within --wait-minutes.")
                log.info("still waiting for Ray, whose CPUs are busy.")
            result, error = ray.get(pending.popleft())
            if error:
                for call in pending:
                    ray.cancel(call, force=True)
                if pending:  # none may still write once the folder is cleared
                    ray.wait(list(pending), num_returns=len(pending), timeout=SECONDS_TO_CANCEL)
                raise error
            pending.extend(islice(calls, 1))
            yield result

    def run(self, plan: JobPlan) -> Outcome:
        own_threads = self.options.cpus_per_worker or (threads(plan.workers) if self.private else 1)
        with on_signals() as signals:
            return RayJob(plan, self.options, own_threads, self.environment, on_one_node=plan.nodes == 1).run(signals)
