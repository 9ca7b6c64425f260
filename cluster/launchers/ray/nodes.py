"""What runs on a Ray cluster: Ray Train, one of its workers on each node to start ours, and a mailbox between them."""

import os
import time
from tempfile import TemporaryDirectory, TemporaryFile
from threading import Lock
from typing import Any

import ray
import ray.train
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from cluster.core.outcomes import Outcome, outcome_of
from cluster.launchers.node import free_port, run_workers
from cluster.launchers.plan import JobPlan, WorkerInfo, not_shared
from data_pipeline.preparation.journal import Task

SECONDS_BETWEEN_CALLS = 0.3


class Mailbox:
    """Carries notes and endings to the command, and signals to the nodes. Ray Train ends when this actor does."""

    def __init__(self) -> None:
        self.lock, self.heard = Lock(), float("-inf")
        self.notes: list[bytes] = []
        self.endings: list[Outcome] = []
        self.signals: list[int] = []

    def fit(self, config: dict[str, Any], resources: dict[str, int], restarts: int) -> str | None:
        """Returns why Ray Train gave up, if it did."""
        scaling = ray.train.ScalingConfig(
            num_workers=config["plan"].nodes,
            use_gpu="GPU" in resources,
            resources_per_worker=dict(resources),
            placement_strategy="STRICT_SPREAD",
        )
        # Ray Train stores nothing of ours. A new folder keeps it from taking up an old run of its own.
        with TemporaryDirectory(prefix="t2g-") as folder:
            failures = ray.train.FailureConfig(max_failures=restarts)
            run = ray.train.RunConfig(name=f"t2g-{config['plan'].job}", storage_path=folder, failure_config=failures)
            try:
                DataParallelTrainer(run_node, train_loop_config=config, scaling_config=scaling, run_config=run).fit()
            except ray.train.TrainingFailedError as error:
                return str(error).strip().splitlines()[-1]
        return None

    def post(self, notes: bytes, ending: Outcome | None = None) -> list[int]:
        with self.lock:
            self.heard = time.monotonic()
            self.notes.append(notes)
            self.endings += [ending] if ending else []
            return self.signals

    def collect(self, signals: list[int]) -> tuple[bytes, list[Outcome], float]:
        """What is new, and the seconds since any node last called."""
        with self.lock:
            news = b"".join(self.notes), self.endings, time.monotonic() - self.heard
            self.notes, self.endings, self.signals = [], [], signals
            return news


def run_node(config: dict[str, Any]) -> None:
    """Ray Train calls this again on every node after a failure, and the workers go on from the newest checkpoint."""
    plan: JobPlan = config["plan"]
    os.environ.update(config["environment"])
    mailbox, node = config["mailbox"], ray.train.get_context().get_world_rank()
    host, port = broadcast_from_rank_zero((ray.util.get_node_ip_address(), free_port()))
    worker = WorkerInfo(
        rank=node * plan.workers,
        threads=config["threads"],
        host=host if plan.nodes > 1 else None,
        port=port,
        serves=True,
    )
    signals: list[int] = []
    read, called = 0, 0.0

    with TemporaryFile() as notes:

        def post(ending: Outcome | None = None) -> bool:
            nonlocal read, called
            if ending or time.monotonic() > called + SECONDS_BETWEEN_CALLS:
                text = os.pread(notes.fileno(), 1 << 20, read)
                signals[:] = ray.get(mailbox.post.remote(text, ending))
                read, called = read + len(text), time.monotonic()
            return False

        try:
            plan.check_visible()
            ending = run_workers(plan, worker, plan.workers, signals, post, notes.fileno())
        except Exception as error:
            ending = outcome_of(error)
        post(ending)
    if ending.failed and not ending.lasting:
        raise RuntimeError(ending.message)


def run_task(environment: dict[str, str], pickled: bytes) -> tuple[Any, BaseException | None]:
    """A task of a preparation. It is unpickled here, once its paths can find their keys."""
    os.environ.update(environment)
    try:
        task: Task = ray.cloudpickle.loads(pickled)
        return task(lambda _: None), None
    except FileNotFoundError as error:
        return None, not_shared(error.filename or error)
    except Exception as error:
        return None, error
