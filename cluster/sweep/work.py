"""What runs on the cluster: a job of one or more runs, a stretch at a time, in a process that is used again."""

import ctypes
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from math import ceil
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event, Thread
from typing import Any

import ray
from ray import tune
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from threadpoolctl import threadpool_limits

from cluster.core.options import JobOptions
from cluster.core.outcomes import JobFailed, JobStopped, Outcome, first_cause, outcome_of
from cluster.core.run_folder import RUN_FILE, RunRecord
from cluster.families.training import load_trainer, train_worker
from cluster.jobs import training as job
from cluster.launchers.local import Launcher
from cluster.launchers.node import MALLOC, free_port, run_workers, worker_environment
from cluster.launchers.options import LaunchOptions
from cluster.launchers.plan import JobPlan, Layout, Plan, WorkerInfo, not_shared
from cluster.runs.configuration import Configuration
from cluster.runs.sweep_record import STOP_FILE, SWEEP_FILE
from data_pipeline.core.errors import InputError
from data_pipeline.core.progress import no_bars
from data_pipeline.storage.locations import location, remove

SECONDS_BETWEEN_LOOKS = 1
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


@dataclass(frozen=True)
class Job:
    sweep: str
    runs: list[tuple[str, Configuration]]
    layout: Layout
    bundles: list[dict[str, float]]
    """What Ray sets aside. Each holds an equal share of the workers."""
    launching: LaunchOptions
    pauses: tuple[int, ...] = ()
    """The percentages of their steps at which the runs stop and report."""
    scores_test: bool = False
    deadline: float = float("inf")
    """Past this moment it is not begun."""


@contextmanager
def _watching(sweep: str) -> Iterator[list[int]]:
    """Signals, which gets one when the sweep is told to stop."""
    signals, ended, marker = list[int](), Event(), location(sweep) / STOP_FILE

    def watch() -> None:
        while not signals and not ended.wait(SECONDS_BETWEEN_LOOKS):
            with suppress(OSError):
                signals.extend([signal.SIGTERM] * marker.exists())

    signals.extend([signal.SIGTERM] * marker.exists())
    Thread(target=watch, daemon=True).start()
    try:
        yield signals
    finally:
        ended.set()


def _run_bundle(
    own: Job, environment: dict[str, str], plan: Plan, worker: WorkerInfo, abandoned: Callable[[], bool] = bool
) -> Outcome:
    os.environ.update(environment)
    with _watching(own.sweep) as signals:
        try:
            plan.check_visible()
            return run_workers(plan, worker, plan.world_size // len(own.bundles), signals, abandoned)
        except Exception as error:
            return outcome_of(error)


class Lost(BaseException):
    """A node has gone. Tune then starts the job again."""


class TrialLauncher(Launcher):
    def __init__(
        self,
        own: Job,
        signals: list[int],
        percent: int | None,
        environment: dict[str, str],
        warm_starts: dict[Any, Any],
    ) -> None:
        super().__init__(own.launching)
        self.warm_starts = warm_starts
        self.job, self.signals, self.percent, self.environment = own, signals, percent, environment

    def layout(self, training: JobOptions) -> Layout:
        return self.job.layout

    def run(self, plan: JobPlan) -> Outcome:
        assert isinstance(plan, Plan)
        plan, worker = (
            replace(plan, scores_test=self.job.scores_test),
            WorkerInfo(threads=self.options.cpus_per_worker or 1),
        )
        if self.percent:
            record, every = RunRecord.load(location(plan.run)), plan.training["validate_every"]
            plan = replace(plan, pause_at=every * ceil((record.steps or 0) * self.percent / 100 / every))
        if plan.world_size == 1:
            return self._here(plan, worker)
        return _run_bundle(self.job, {}, plan, worker) if len(self.job.bundles) == 1 else self._spread(plan, worker)

    def _here(self, plan: Plan, worker: WorkerInfo) -> Outcome:
        """A new process would take longer to load its libraries than many trials take."""
        load_trainer(plan)
        import torch
        import torch.distributed as dist

        os.environ.update({name: value for name, value in worker_environment(1, worker).items() if "IFNAME" in name})
        torch.set_num_threads(worker.threads or 1)
        try:
            with TemporaryDirectory(prefix="t2g-") as scratch, threadpool_limits(worker.threads), no_bars():
                train_worker(plan, worker, Path(scratch), self.signals, self.warm_starts)
            return Outcome()
        except (Exception, JobStopped) as error:
            return outcome_of(error, "the trial")
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()

    def _spread(self, plan: Plan, worker: WorkerInfo) -> Outcome:
        own, each = self.job, plan.world_size // len(self.job.bundles)
        worker = replace(worker, host=ray.util.get_node_ip_address(), port=free_port(), serves=True)
        calls, group = [], ray.util.get_current_placement_group()
        assert group
        for i, bundle in list(enumerate(own.bundles))[1:]:
            place = PlacementGroupSchedulingStrategy(group, i)
            remote: Any = ray.remote(
                num_cpus=bundle["CPU"], num_gpus=bundle.get("GPU", 0), max_retries=0, scheduling_strategy=place
            )
            calls.append(remote(_run_bundle).remote(own, self.environment, plan, replace(worker, rank=i * each)))

        def others(seconds: float) -> list[Outcome]:
            return ray.get(ray.wait(calls, num_returns=len(calls), timeout=seconds)[0])

        try:
            ending = _run_bundle(own, {}, plan, worker, lambda: any(each.failed for each in others(0)))
            return first_cause([ending, *others(20)])
        except ray.exceptions.RayError as error:
            raise Lost(str(error)) from None
        finally:
            for call in calls:
                ray.cancel(call, force=True)


class Work(tune.Trainable):
    """Each of Tune's steps takes the job's runs to the next pause, or to their end."""

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> Any:
        own: Job = config["job"]
        return tune.PlacementGroupFactory(own.bundles, "STRICT_SPREAD" if own.layout.nodes > 1 else "PACK")

    def setup(self, config: dict[str, Any], environment: dict[str, str] | None = None) -> None:
        """environment: it may hold keys, so it stays out of the config, which Tune writes down."""
        self.reset_config(config)
        self.environment = environment or {}
        os.environ.update(self.environment)
        with suppress(AttributeError):  # not glibc
            for setting, size in zip((M_MMAP_THRESHOLD, M_TRIM_THRESHOLD), MALLOC.values(), strict=True):
                ctypes.CDLL(None).mallopt(setting, size)

    def reset_config(self, config: dict[str, Any]) -> bool:
        self.job: Job = config["job"]
        self.pauses = list(self.job.pauses)
        self.warm_starts: dict[Any, Any] = {}
        return True

    def step(self) -> dict[str, Any]:
        percent, outcomes = self.pauses.pop(0) if self.pauses else None, list[dict[str, Any]]()
        if not (location(self.job.sweep) / SWEEP_FILE).exists():
            failure = {"state": "failed", "error": str(not_shared(self.job.sweep)), "step": 0, "valid": None}
            return {"outcomes": [failure] * len(self.job.runs), "progress": 100, "done": True}
        with _watching(self.job.sweep) as signals:
            for run, config in self.job.runs:
                outcomes.append(
                    self._advance(
                        location(run),
                        config,
                        TrialLauncher(self.job, signals, percent, self.environment, self.warm_starts),
                    )
                )
        done = bool(signals) or not percent or {each["state"] for each in outcomes} - {"finished"} != {"stopped"}
        return {"outcomes": outcomes, "progress": 100 if done else percent, "done": done}

    def _advance(self, run: Path, config: Configuration, launcher: TrialLauncher) -> dict[str, Any]:
        begun = (run / RUN_FILE).exists()
        if launcher.signals or (not begun and time.time() > self.job.deadline):
            return {"state": "waiting", "step": 0, "valid": None, "error": None}
        try:
            if begun:
                result = job.resume(run, {"workers": config.training.workers, "dataset": config.sources[0]}, launcher)
            else:
                remove(run)
                result = job.train(run, config, launcher)
        except Lost as error:
            raise RuntimeError(f"a node was lost: {error}") from None
        except (JobStopped, JobFailed) as error:
            result = error.result or {}
        except (InputError, OSError) as error:
            result = {"state": "failed", "error": outcome_of(error).message, "step": 0}
        return {name: result.get(name) for name in ("state", "step", "valid", "error")}
