"""The launcher for Ray: check what the cluster can supply, spread tasks, and watch Ray Train from outside."""

import os
import socket
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import ray
from ray._private.state import state as cluster_state
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cluster.core.options import JobOptions
from cluster.core.outcomes import FAILED, SIGNALLED, JobFailed, Outcome, first_cause, insisted, on_signals
from cluster.core.versions import NOT_INSTALLED, installed_version
from cluster.launchers.local import Launcher
from cluster.launchers.options import LaunchOptions
from cluster.launchers.plan import JobPlan, Layout
from cluster.launchers.ray.nodes import Mailbox, run_task
from cluster.machine.devices import probe_in_subprocess
from data_pipeline.core.errors import InputError
from data_pipeline.core.progress import log
from data_pipeline.core.warning import add_to_collected
from data_pipeline.preparation.journal import Advance, Task
from t2g.devices.choice import GpuSupply, allocated_gpus, choose_device, machine_gpus
from t2g.devices.nvidia import installed_gpus
from t2g.devices.wheels import cpu_build_fault, torch_build, unusable

S3_KEYS = ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN")
S3_SETTINGS = ("REGION", "DEFAULT_REGION", "ENDPOINT_URL", "ENDPOINT_URL_S3", "EC2_METADATA_DISABLED")
COLLECTIVE_PREFIXES = ("NCCL_", "TORCH_NCCL_", "GLOO_")
TASKS_AHEAD = 1000
SECONDS_TO_ANSWER = 30
QUIET_SECONDS = 5
"""Nodes that have not called for this long are not running."""


def node_shapes() -> list[tuple[dict[str, float], float]]:
    """The resources of each kind of node, and how many of it there are or the autoscaler may start."""
    # Ray has no public call for the autoscaler's limits.
    if (config := cluster_state.get_cluster_config()) and config.node_group_configs:
        return [
            (dict(x.resources), x.max_count if x.max_count >= 0 else float("inf")) for x in config.node_group_configs
        ]
    return live_shapes()


def live_shapes() -> list[tuple[dict[str, float], float]]:
    return [(node["Resources"], 1) for node in ray.nodes() if node["Alive"]]


def _fitting(wanted: dict[str, int]) -> float:
    return max(
        sum(count for has, count in shapes if all(has.get(name, 0) >= n for name, n in wanted.items()))
        for shapes in (node_shapes(), live_shapes())
    )


def forwarded_environment(private: bool) -> dict[str, str]:
    """The command's variables that the nodes need. Ray's own workers inherit only those of their node's daemon."""
    names = [f"AWS_{name}" for name in (*S3_KEYS, *S3_SETTINGS)]
    names += [name for name in os.environ if name.startswith(COLLECTIVE_PREFIXES)]
    names += ["HOME"] if private else []
    return {name: os.environ[name] for name in names if name in os.environ}


def _ask_nodes(resource: str, question: Callable[[], Any]) -> dict[str, Any]:
    """The answers, by host name, of the live nodes that have this resource and answer in time."""
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get(resource)]
    if not nodes:
        return {}
    task: Any = ray.remote(num_cpus=0)(question)
    places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=True) for node in nodes]
    calls = [task.options(scheduling_strategy=place).remote() for place in places]
    ready, _ = ray.wait(calls, num_returns=len(calls), timeout=SECONDS_TO_ANSWER)
    answered = [(node, call) for node, call in zip(nodes, calls, strict=True) if call in ready]
    return {node["NodeManagerHostname"]: ray.get(call) for node, call in answered}


def _check_installed() -> None:
    absent = NOT_INSTALLED

    def installed() -> str | None:  # a local function travels whole, so it runs where the package is missing
        from importlib import metadata, util

        if util.find_spec("cluster") is None:
            return None
        return next((each.version for each in metadata.distributions(name="table2graph")), absent)

    own = installed_version()
    for host, found in _ask_nodes("CPU", installed).items():
        if found != own:
            raise InputError(
                f"table2graph is {found or absent} on node {host}, and {own} here. Install one version on every node."
            )


def _cpu_build_on_gpu_node() -> str | None:
    """Nodes that have yet to start are checked by their workers, as is whether a GPU computes."""

    def fault() -> str | None:
        build = torch_build()
        return None if build.has_gpu_support else cpu_build_fault(socket.gethostname(), build.version, installed_gpus())

    for found in _ask_nodes("GPU", fault).values():
        if found:
            return str(unusable(found))
    return None


class RayLauncher(Launcher):
    """Needs a connection to Ray. private: the command has started the cluster itself."""

    def __init__(self, options: LaunchOptions, private: bool) -> None:
        super().__init__(options)
        self.private, self.cpus = private, options.cpus_per_worker or 1
        # These travel as arguments of tasks, which Ray does not write down as it does a runtime environment.
        self.environment = forwarded_environment(private)
        self._devices: dict[str, str] = {}
        if not private:
            _check_installed()

    def device(self, asked: str) -> str:
        """'cpu' or 'gpu'. A cluster that has GPUs trains on them, or says why it cannot."""
        if asked not in self._devices:
            self._devices[asked] = choose_device(asked, self._gpu_supply)
        return self._devices[asked]

    def _gpu_supply(self) -> GpuSupply:
        has_gpus = _fitting({"GPU": 1}) > 0
        if not self.private:
            return GpuSupply(expected=has_gpus, fault=_cpu_build_on_gpu_node())
        supply = machine_gpus(lambda: probe_in_subprocess(self.options.wait_seconds))
        return replace(supply, expected=has_gpus or allocated_gpus())

    def _resources(self, workers: int, device: str) -> dict[str, int]:
        return {"CPU": workers * self.cpus} | ({"GPU": workers} if device == "gpu" else {})

    def layout(self, training: JobOptions) -> Layout:
        nodes, workers = self.options.nodes or 1, training.workers
        device = self.device(training.device)
        wanted = self._resources(workers, device)
        if (most := _fitting(wanted)) < nodes:
            each = " and ".join(f"{count} {name}(s)" for name, count in wanted.items())
            raise InputError(
                f"the job needs {nodes} node(s) with {each} each, and the Ray cluster can supply {most:.0f}. "
                "Lower --nodes, --workers or --cpus-per-worker, or add nodes."
            )
        return Layout(nodes=nodes, workers=workers, world_size=nodes * workers, device=device)

    def spread(self, tasks: Sequence[Task], advance: Advance) -> Iterator[Any]:
        if not _fitting({"CPU": self.cpus}):
            raise InputError(f"no node of the Ray cluster can have {self.cpus} CPU(s).")
        remote: Any = ray.remote(
            num_cpus=self.cpus, max_retries=self.options.max_restarts, scheduling_strategy="SPREAD"
        )
        run, environment = remote(run_task), self.environment | {"POLARS_MAX_THREADS": str(self.cpus)}
        calls = (run.remote(environment, ray.cloudpickle.dumps(task)) for task in tasks)
        waiting = deque(islice(calls, TASKS_AHEAD))
        while waiting:
            if not ray.wait([waiting[0]], timeout=self.options.wait_seconds)[0]:
                if ray.available_resources().get("CPU", 0) >= ray.cluster_resources().get("CPU", 0):
                    raise JobFailed("Ray found no node to prepare on within --wait-minutes.")
                log.info("still waiting for Ray, whose CPUs are busy.")
                continue
            result, error = ray.get(waiting.popleft())
            if error:
                self._cancel(list(waiting))
                raise error
            waiting.extend(islice(calls, 1))
            yield result

    def _cancel(self, calls: list[Any]) -> None:
        """No task may still write once the folder is cleared."""
        for call in calls:
            ray.cancel(call, force=True)
        if calls:
            ray.wait(calls, num_returns=len(calls), timeout=30)

    def run(self, plan: JobPlan) -> Outcome:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        mailbox: Any = ray.remote(Mailbox).options(num_cpus=0, max_concurrency=4, scheduling_strategy=here).remote()
        threads = self.options.cpus_per_worker or (None if self.private else 1)
        config = {"plan": plan, "mailbox": mailbox, "environment": self.environment, "threads": threads}
        fitting = mailbox.fit.remote(config, self._resources(plan.workers, plan.device), self.options.max_restarts)
        log.info(f"asking Ray for {plan.nodes} node(s).")
        signals: list[int] = []
        with on_signals(signals.append):
            try:
                return self._watch(plan, mailbox, fitting, signals)
            finally:
                ray.kill(mailbox)

    def _watch(self, plan: JobPlan, mailbox: Any, fitting: Any, signals: list[int]) -> Outcome:
        started, failures, running = time.monotonic(), list[Outcome](), False
        while True:
            over = ray.wait([fitting], timeout=0.2)[0]
            notes, endings, quiet = ray.get(mailbox.collect.remote(signals))
            sys.stderr.write(notes.decode(errors="replace"))
            sys.stderr.flush()
            add_to_collected(warning for each in endings for warning in each.warnings)
            # A stop is reported only once its checkpoint is whole.
            if final := [each for each in endings if each.lasting or each.status > SIGNALLED]:
                return first_cause(final)
            if over and (reason := ray.get(fitting)):
                cause = first_cause([*failures[-plan.nodes :], *endings, Outcome(FAILED, reason, unexplained=True)])
                restarts = self.options.max_restarts
                preface = f"Ray gave up after {restarts} restart(s): " if restarts else ""
                return Outcome(FAILED, preface + cause.message)
            if over:
                return Outcome()
            for failure in (each for each in endings if each.failed):
                failures.append(failure)
                text = "a worker lost the others." if failure.unexplained else failure.message
                if self.options.max_restarts:
                    log.warning(f"{text} The job restarts from its last checkpoint.")
            was_running, running = running, quiet < QUIET_SECONDS
            if was_running and not running:
                log.info(f"waiting for Ray to supply {plan.nodes} node(s).")
            if insisted(signals) or (signals and not running):
                return Outcome(SIGNALLED + signals[0])
            if min(quiet, time.monotonic() - started) > plan.wait_seconds:
                advice = "See what holds them with 'ray status', or raise --wait-minutes."
                return Outcome(FAILED, f"Ray did not supply {plan.nodes} free node(s) in time. {advice}")
