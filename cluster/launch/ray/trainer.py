"""A job as Ray Train's `TorchTrainer`, each of whose processes is one worker. Only the cluster imports this file."""

import logging
import os
import signal
import socket
import time
from dataclasses import dataclass, replace
from tempfile import TemporaryDirectory, TemporaryFile
from threading import Lock, Thread
from typing import Any

import ray
import ray.train
from ray.train.backend import Backend
from ray.train.collective import barrier, broadcast_from_rank_zero
from ray.train.torch import TorchConfig, TorchTrainer, get_device

from cluster.launch.node import run_watched
from cluster.launch.plan import WorkerInfo
from cluster.launch.ray.remote import SECONDS_BETWEEN_REPORTS, RayJob
from cluster.outcomes import FAILED, STOP_SIGNALS, Outcome, outcome_of
from data_pipeline.progress import show_notes

SECONDS_FOR_CAUSE = 5
"""A worker that has only lost the others waits this long, so that Ray Train first finds the one that has gone."""
MAX_LOG_BYTES = 1 << 20
"""The most bytes of log in one report."""
_signals: list[int] = []
"""The stop signals that this worker has had, itself or from the command."""
_nodes: set[str] = set()
"""The ids of the job's nodes. Ray Train's local ranks go by address, which nodes with separate disks may share."""


class _Backend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        nodes = worker_group.execute(lambda: ray.get_runtime_context().get_node_id())
        worker_group.execute(_set_up, nodes)


def _set_up(nodes: list[str]) -> None:
    """Prepare a worker. This runs on its main thread, which alone can set signal handlers."""
    _nodes.update(nodes)
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, _: _signals.append(number))


@dataclass
class OwnRendezvous(TorchConfig):
    """Leaves the process group to the workers. Ray would form it over a TCP store, which listens on every interface."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _Backend


class _LostWorkers(ray.train.UserCallback):
    """Tells the relay of each worker that Ray Train has lost, since that one cannot report itself."""

    def __init__(self, relay: Any) -> None:
        self.relay = relay

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        for rank, error in worker_exceptions.items():
            kind = type(error).__name__
            if kind.startswith("WorkerHealthCheck"):
                ray.get(self.relay.lose.remote(rank, is_silent="Timeout" in kind))


def fit(job: RayJob, relay: Any) -> str | None:
    """Run the job under Ray Train. Returns why that gave up, if it did."""
    plan = job.plan
    # The watcher is a process of its own, and its news never reaches our workers.
    os.environ.setdefault("RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0")
    os.environ.setdefault("RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S", str(plan.heartbeat_timeout))
    # Ray has no strategy for a given number of workers on each node.
    across_nodes = "STRICT_SPREAD" if plan.workers == 1 else "PACK"
    scaling = ray.train.ScalingConfig(
        num_workers=plan.world_size,
        use_gpu=plan.device == "gpu",
        resources_per_worker={"CPU": job.options.cpus},
        placement_strategy="STRICT_PACK" if job.on_one_node else across_nodes,
    )
    # Ray Train stores nothing of ours. A new folder keeps it from resuming an old run of its own.
    with TemporaryDirectory(prefix="t2g-") as folder:
        run = ray.train.RunConfig(
            name=f"t2g-{plan.job}",
            storage_path=folder,
            failure_config=ray.train.FailureConfig(max_failures=job.options.max_restarts),
            callbacks=[_LostWorkers(relay)],  # type: ignore[list-item]  # mypy sees the RunConfig of Train V1
        )
        trainer = TorchTrainer(
            lambda: _work(job, relay), torch_config=OwnRendezvous(), scaling_config=scaling, run_config=run
        )
        try:
            trainer.fit()
        except ray.train.TrainingFailedError as error:
            return str(error).strip().splitlines()[-1]
    return None


def _work(job: RayJob, relay: Any) -> None:
    """Be one worker. After a failure Ray Train calls this again, and the workers resume from the newest checkpoint."""
    os.environ.update(job.environment)
    rank = ray.train.get_context().get_world_rank()
    show_notes(logging.ERROR if rank else logging.INFO)
    reporter = _Reporter(relay, rank, job.plan.heartbeat_timeout)
    with TemporaryDirectory(prefix="t2g-") as own_scratch:
        host, port, scratch = broadcast_from_rank_zero((ray.util.get_node_ip_address(), _free_port(), own_scratch))
        worker = WorkerInfo(rank=rank, local_rank=get_device().index or 0, threads=job.threads)
        if len(_nodes) > 1:  # on one node the workers share rank 0's scratch folder, and meet in a file there
            worker = replace(worker, host=host, port=port, serves=True)
            scratch = own_scratch
        try:
            job.plan.check_visible()
            outcome = run_watched(job.plan, worker, scratch, _signals)
        except Exception as error:
            outcome = outcome_of(error)
        reporter.report(outcome)
        if outcome.failed:
            time.sleep(SECONDS_FOR_CAUSE if outcome.secondary or outcome.permanent else 0)
            raise RuntimeError(outcome.message)  # so that Ray Train restarts the job
        barrier()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class _Reporter:
    """A worker's end of the relay. From now on it sends all that this process prints, and receives signals."""

    def __init__(self, relay: Any, rank: int, timeout: float) -> None:
        self.relay = relay
        self.rank = rank
        self.timeout = timeout
        self.lock = Lock()
        self.sent_bytes = 0
        with TemporaryFile() as log:
            for stream in (1, 2):
                os.dup2(log.fileno(), stream)
        Thread(target=self._keep_reporting, daemon=True).start()

    def report(self, outcome: Outcome | None = None) -> None:
        with self.lock:
            log = os.pread(2, MAX_LOG_BYTES, self.sent_bytes)
            self.sent_bytes += len(log)
            call = self.relay.report.remote(self.rank, socket.gethostname(), log, outcome)
            signals = ray.get(call, timeout=self.timeout)
        if not _signals:
            _signals.extend(signals)

    def _keep_reporting(self) -> None:
        try:
            while True:
                self.report()
                time.sleep(SECONDS_BETWEEN_REPORTS)
        finally:
            os._exit(FAILED)  # the job is over, or this node is cut off and the job goes on elsewhere
