"""What runs on the cluster: a job of one or more runs, from one pause to the next, in a process that is reused."""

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

from cluster.families.train_worker import load_trainer, train_worker
from cluster.launch.launcher import Launcher
from cluster.launch.node import free_port, run_workers, tune_malloc
from cluster.launch.plan import JobPlan, LaunchOptions, Layout, Plan, WorkerInfo, not_shared
from cluster.options import JobOptions
from cluster.outcomes import JobFailed, JobStopped, Outcome, first_cause, outcome_of
from cluster.run_folder import RUN_FILE, RunRecord
from cluster.runs.configuration import Configuration
from cluster.runs.job import resume, train
from cluster.runs.sweep_record import SHARED_FOLDER, STOP_FILE, SWEEP_FILE
from cluster.sweeps.planner import RunResult
from data_pipeline.errors import InputError
from data_pipeline.progress import no_bars
from data_pipeline.storage.locations import location, remove
from t2g.own_models import naming

SECONDS_BETWEEN_POLLS = 1
SECONDS_TO_REPORT = 20


@dataclass(frozen=True)
class TrialJob:
    """An `Assignment` as it travels to the cluster."""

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
    """The time after which no run is begun."""


def failed_run(error: str) -> RunResult:
    return {"state": "failed", "step": 0, "valid": None, "error": error}


@contextmanager
def _stop_signals(sweep: str) -> Iterator[list[int]]:
    """Yield a list that receives SIGTERM when the sweep's stop file appears."""
    stop_file = location(sweep) / STOP_FILE
    signals: list[int] = []
    ended = Event()

    def poll() -> None:
        if stop_file.exists():
            signals.append(signal.SIGTERM)

    def watch() -> None:
        while not signals and not ended.wait(SECONDS_BETWEEN_POLLS):
            with suppress(OSError):
                poll()

    poll()
    Thread(target=watch, daemon=True).start()
    try:
        yield signals
    finally:
        ended.set()


def _run_bundle(
    job: TrialJob,
    environment: dict[str, str],
    plan: Plan,
    first: WorkerInfo,
    is_abandoned: Callable[[], bool] = lambda: False,
) -> Outcome:
    """Run one bundle's share of the workers, on this node."""
    os.environ.update(environment)
    with _stop_signals(job.sweep) as signals:
        try:
            plan.check_visible()
            return run_workers(plan, first, plan.world_size // len(job.bundles), signals, is_abandoned)
        except Exception as error:
            return outcome_of(error)


class NodeLost(BaseException):
    """A node has gone. This passes the handler that would mark the run as failed, so Tune can restart the job."""


class TrialLauncher(Launcher):
    """Starts a run's workers within the bundles that Tune has set aside for its job."""

    forks_here = False

    def __init__(
        self,
        job: TrialJob,
        signals: list[int],
        pause_percent: int | None,
        environment: dict[str, str],
        warm_starts: dict[Any, Any],
    ) -> None:
        super().__init__(job.launching)
        self.job = job
        self.signals = signals
        self.pause_percent = pause_percent
        self.environment = environment
        self.warm_starts = warm_starts

    def layout(self, training: JobOptions) -> Layout:
        return self.job.layout

    def run(self, plan: JobPlan) -> Outcome:
        assert isinstance(plan, Plan)
        plan = replace(plan, scores_test=self.job.scores_test, pause_at=self._pause_step(plan))
        plan = replace(plan, shared_folder=str(location(self.job.sweep) / SHARED_FOLDER))
        first = WorkerInfo(threads=self.options.cpus_per_worker or 1)
        if plan.world_size == 1:
            return self._run_in_this_process(plan, first)
        if len(self.job.bundles) == 1:
            return _run_bundle(self.job, {}, plan, first)
        return self._run_on_all_bundles(plan, first)

    def _pause_step(self, plan: Plan) -> int | None:
        """The first validation at or after the percentage of the planned steps."""
        if not self.pause_percent:
            return None
        steps = RunRecord.load(location(plan.run)).steps or 0
        validate_every = plan.training["validate_every"]
        return validate_every * ceil(steps * self.pause_percent / 100 / validate_every)

    def _run_in_this_process(self, plan: Plan, worker: WorkerInfo) -> Outcome:
        """Train without a new process, which would take longer to load its libraries than many trials take."""
        load_trainer(plan)
        import torch

        torch.set_num_threads(worker.threads or 1)
        try:
            with TemporaryDirectory(prefix="t2g-") as scratch, threadpool_limits(worker.threads), no_bars():
                train_worker(plan, worker, Path(scratch), self.signals, self.warm_starts)
            return Outcome()
        except (Exception, JobStopped) as error:
            return outcome_of(error, "the trial")

    def _run_on_all_bundles(self, plan: Plan, first: WorkerInfo) -> Outcome:
        """Run the first bundle's workers here, and each other bundle's in a Ray task.

        `RayLauncher` cannot do this: Ray Train reserves resources of its own, and Tune already holds the job's.
        """
        first = replace(first, host=ray.util.get_node_ip_address(), port=free_port(), serves=True)
        calls = [self._start_bundle(index, plan, first) for index in range(1, len(self.job.bundles))]

        def other_outcomes(seconds: float) -> list[Outcome]:
            ready, _ = ray.wait(calls, num_returns=len(calls), timeout=seconds)
            return ray.get(ready)

        def another_failed() -> bool:
            return any(outcome.failed for outcome in other_outcomes(0))

        try:
            outcome = _run_bundle(self.job, {}, plan, first, another_failed)
            return first_cause([outcome, *other_outcomes(SECONDS_TO_REPORT)])
        except ray.exceptions.RayError as error:
            raise NodeLost(str(error)) from None
        finally:
            for call in calls:
                ray.cancel(call, force=True)

    def _start_bundle(self, index: int, plan: Plan, first: WorkerInfo) -> Any:
        bundle = self.job.bundles[index]
        group = ray.util.get_current_placement_group()
        assert group
        as_remote: Any = ray.remote(
            num_cpus=bundle["CPU"],
            num_gpus=bundle.get("GPU", 0),
            max_retries=0,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
        )
        rank = index * (plan.world_size // len(self.job.bundles))
        return as_remote(_run_bundle).remote(self.job, self.environment, plan, replace(first, rank=rank))


class JobTrainable(tune.Trainable):
    """A job as Tune's trainable. Each of Tune's steps takes its runs to the next pause, or to their end."""

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> Any:
        job: TrialJob = config["job"]
        return tune.PlacementGroupFactory(job.bundles, "STRICT_SPREAD" if job.layout.nodes > 1 else "PACK")

    def setup(self, config: dict[str, Any], environment: dict[str, str] | None = None) -> None:
        """Set the process up. The environment may hold keys, so it stays out of the config, which Tune writes down."""
        self.reset_config(config)
        self.environment = environment or {}
        os.environ.update(self.environment)
        tune_malloc()

    def reset_config(self, config: dict[str, Any]) -> bool:
        self.job: TrialJob = config["job"]
        self.pauses = list(self.job.pauses)
        self.warm_starts: dict[Any, Any] = {}
        return True

    def step(self) -> dict[str, Any]:
        job = self.job
        pause_percent = self.pauses.pop(0) if self.pauses else None
        if not (location(job.sweep) / SWEEP_FILE).exists():
            failure = failed_run(str(not_shared(job.sweep)))
            return {"outcomes": [failure] * len(job.runs), "progress": 100, "done": True}
        with _stop_signals(job.sweep) as signals:
            launcher = TrialLauncher(job, signals, pause_percent, self.environment, self.warm_starts)
            results = [self._advance(location(run), config, launcher) for run, config in job.runs]
        unfinished_states = {result["state"] for result in results} - {"finished"}
        paused = bool(pause_percent) and not signals and unfinished_states == {"stopped"}
        return {"outcomes": results, "progress": pause_percent if paused else 100, "done": not paused}

    def _advance(self, run: Path, config: Configuration, launcher: TrialLauncher) -> RunResult:
        begun = (run / RUN_FILE).exists()
        too_late = not begun and time.time() > self.job.deadline
        if launcher.signals or too_late:
            return {"state": "waiting", "step": 0, "valid": None, "error": None}
        try:
            if begun:
                with naming([config.model.model]):
                    result = resume(run, {"workers": config.training.workers, "dataset": config.sources[0]}, launcher)
            else:
                remove(run)
                result = train(run, config, launcher)
        except NodeLost as error:
            raise RuntimeError(f"a node was lost: {error}") from None
        except (JobStopped, JobFailed) as error:
            result = error.result or {}
        except (InputError, OSError) as error:
            return failed_run(outcome_of(error).message)
        return {name: result.get(name) for name in ("state", "step", "valid", "error")}
