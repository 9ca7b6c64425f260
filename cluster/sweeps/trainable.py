"""What runs on the cluster: a job of one or more runs, from one pause to the next, in a process that is reused."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from math import ceil
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event, Thread
from typing import Any

from ray import tune
from threadpoolctl import threadpool_limits

from cluster.families.train_worker import load_trainer, train_worker
from cluster.launch.launcher import Launcher
from cluster.launch.node import tune_malloc
from cluster.launch.plan import JobPlan, LaunchOptions, Layout, Plan, WorkerInfo, not_shared
from cluster.launch.ray.ray_launcher import placement_of
from cluster.launch.ray.remote import RayJob
from cluster.options import JobOptions
from cluster.outcomes import JobFailed, JobStopped, Outcome, outcome_of
from cluster.run_folder import RUN_FILE, RunRecord
from cluster.runs.configuration import Changes, Configuration
from cluster.runs.job import resume, train
from cluster.runs.sweep_record import SHARED_FOLDER, STOP_FILE, SWEEP_FILE
from cluster.sweeps.planner import RunResult
from data_pipeline.errors import InputError
from data_pipeline.progress import no_bars
from data_pipeline.storage.locations import location, remove
from t2g.own_models import naming

SECONDS_BETWEEN_POLLS = 1


@dataclass(frozen=True)
class TrialJob:
    """An `Assignment` as it travels to the cluster."""

    sweep: str
    runs: list[tuple[str, Configuration]]
    layout: Layout
    resources: dict[str, float]
    """What Tune sets aside for the trial's own process."""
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


class TrialLauncher(Launcher):
    """Trains a run of one worker in the trial's own process, and a run of several under `TorchTrainer`."""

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
        if plan.world_size == 1:
            return self._run_in_this_process(plan, WorkerInfo(threads=self.options.cpus))
        return RayJob(plan, self.options, placement_of(plan), self.options.cpus, self.environment).run(self.signals)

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

        from data_pipeline.dataset.device_loader import GPU_SHARE

        os.environ[GPU_SHARE] = str(self.job.resources.get("GPU", 1))
        torch.set_num_threads(worker.threads or 1)
        try:
            with TemporaryDirectory(prefix="t2g-") as scratch, threadpool_limits(worker.threads), no_bars():
                train_worker(plan, worker, Path(scratch), self.signals, self.warm_starts)
            return Outcome()
        except (Exception, JobStopped) as error:
            return outcome_of(error, "the trial")


class JobTrainable(tune.Trainable):
    """A job as Tune's trainable. Each of Tune's steps takes its runs to the next pause, or to their end."""

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> Any:
        return tune.PlacementGroupFactory([config["job"].resources])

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
                changes = Changes.of({"workers": config.training.workers, "dataset": config.sources[0]})
                with naming([config.model.model]):
                    result = resume(run, changes, launcher)
            else:
                remove(run)
                result = train(run, config, launcher)
        except (JobStopped, JobFailed) as error:
            result = error.result or {}
        except (InputError, OSError) as error:
            return failed_run(outcome_of(error).message)
        return {name: result.get(name) for name in ("state", "step", "valid", "error")}
