"""What runs on a Ray cluster: Ray Train, one of its workers on each node to start ours, and a relay between them.

The command imports this file too, and has no use for Ray Train, which takes a second to load.
"""

import os
import time
from math import inf
from tempfile import TemporaryDirectory, TemporaryFile
from threading import Lock
from typing import Any, NamedTuple

import ray

from cluster.launch.node import free_port, run_workers
from cluster.launch.plan import JobPlan, WorkerInfo, not_shared
from cluster.outcomes import Outcome, outcome_of
from data_pipeline.preparation.journal import PreparationTask

SECONDS_BETWEEN_REPORTS = 0.3
MAX_LOG_BYTES = 1 << 20
"""The most bytes of log in one report."""


class News(NamedTuple):
    """What the nodes have reported since the command last asked."""

    log: bytes
    outcomes: list[Outcome]
    quiet_seconds: float
    """The time since any node last reported."""
    nodes: set[str]
    """Ray's ids of all nodes that have ever reported."""


class Relay:
    """An actor that carries logs and outcomes to the command, and signals to the nodes. Ray Train ends with it."""

    def __init__(self) -> None:
        self.lock = Lock()
        self.last_report = -inf
        self.log: list[bytes] = []
        self.outcomes: list[Outcome] = []
        self.signals: list[int] = []
        self.nodes: set[str] = set()

    def fit(self, config: dict[str, Any], resources: dict[str, int], restarts: int) -> str | None:
        """Run the job under Ray Train. Returns why that gave up, if it did."""
        import ray.train
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

        plan: JobPlan = config["plan"]
        # The watcher is a process of its own, and its news never reaches our workers.
        os.environ.setdefault("RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0")
        os.environ.setdefault("RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S", str(plan.heartbeat_timeout))
        scaling = ray.train.ScalingConfig(
            num_workers=plan.nodes,
            use_gpu="GPU" in resources,
            resources_per_worker=dict(resources),
            placement_strategy="STRICT_SPREAD",
        )
        # Ray Train stores nothing of ours. A new folder keeps it from resuming an old run of its own.
        with TemporaryDirectory(prefix="t2g-") as folder:
            failures = ray.train.FailureConfig(max_failures=restarts)
            run = ray.train.RunConfig(name=f"t2g-{plan.job}", storage_path=folder, failure_config=failures)
            try:
                DataParallelTrainer(run_node, train_loop_config=config, scaling_config=scaling, run_config=run).fit()
            except ray.train.TrainingFailedError as error:
                return str(error).strip().splitlines()[-1]
        return None

    def report(self, node: str, log: bytes, outcome: Outcome | None = None) -> list[int]:
        """Take a node's log and outcome, and return the signals that the command has had."""
        with self.lock:
            self.last_report = time.monotonic()
            self.nodes.add(node)
            self.log.append(log)
            if outcome:
                self.outcomes.append(outcome)
            return self.signals

    def collect(self, signals: list[int]) -> News:
        """Give the command the nodes' news, and take the signals that it has had."""
        with self.lock:
            quiet_seconds = time.monotonic() - self.last_report
            news = News(b"".join(self.log), self.outcomes, quiet_seconds, set(self.nodes))
            self.log = []
            self.outcomes = []
            self.signals = signals
            return news


class _Reporter:
    """A node's end of the relay. It sends what the workers have written to `log_file`, and receives signals."""

    def __init__(self, relay: Any, log_file: int, timeout: float) -> None:
        self.relay = relay
        self.timeout = timeout
        self.node = ray.get_runtime_context().get_node_id()
        self.log_file = log_file
        self.signals: list[int] = []
        self.sent_bytes = 0
        self.last_report = 0.0

    def report(self, outcome: Outcome | None = None) -> None:
        log = os.pread(self.log_file, MAX_LOG_BYTES, self.sent_bytes)
        # On a node that is cut off this raises, which ends its workers. The job goes on elsewhere.
        self.signals[:] = ray.get(self.relay.report.remote(self.node, log, outcome), timeout=self.timeout)
        self.sent_bytes += len(log)
        self.last_report = time.monotonic()

    def poll(self) -> bool:
        """Report if that is due. Never abandons the workers, since Ray Train itself ends them when a node fails."""
        if time.monotonic() > self.last_report + SECONDS_BETWEEN_REPORTS:
            self.report()
        return False


def run_node(config: dict[str, Any]) -> None:
    """Ray Train calls this again on every node after a failure, and the workers resume from the newest checkpoint."""
    import ray.train
    from ray.train.collective import broadcast_from_rank_zero

    plan: JobPlan = config["plan"]
    os.environ.update(config["environment"])
    node_rank = ray.train.get_context().get_world_rank()
    host, port = broadcast_from_rank_zero((ray.util.get_node_ip_address(), free_port()))
    first = WorkerInfo(
        rank=node_rank * plan.workers,
        threads=config["threads"],
        host=host if plan.nodes > 1 else None,
        port=port,
        serves=True,
    )
    with TemporaryFile() as log:
        reporter = _Reporter(config["relay"], log.fileno(), plan.heartbeat_timeout)
        try:
            plan.check_visible()
            outcome = run_workers(plan, first, plan.workers, reporter.signals, reporter.poll, stderr=log.fileno())
        except Exception as error:
            outcome = outcome_of(error)
        reporter.report(outcome)
    if outcome.failed and not outcome.permanent:
        raise RuntimeError(outcome.message)  # so that Ray Train restarts the job


def run_task(environment: dict[str, str], pickled: bytes) -> tuple[Any, BaseException | None]:
    """Run a task, and return its result or its error. It is unpickled here, once its S3 paths can find their keys."""
    os.environ.update(environment)
    try:
        task: PreparationTask = ray.cloudpickle.loads(pickled)
        return task(lambda _: None), None
    except FileNotFoundError as error:
        return None, not_shared(error.filename or error)
    except Exception as error:
        return None, error
