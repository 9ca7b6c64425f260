"""What runs on the cluster: a job of one or more runs, from one pause to the next, in a process that is reused."""

import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from math import ceil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ray import tune
from threadpoolctl import threadpool_limits

from cluster.families.train_worker import load_trainer, train_worker
from cluster.launch.launcher import Launcher
from cluster.launch.node import tune_malloc
from cluster.launch.plan import JobPlan, LaunchOptions, Layout, Plan, WorkerInfo, not_shared
from cluster.launch.ray.remote import RayJob
from cluster.options import JobOptions
from cluster.outcomes import JobFailed, JobStopped, Outcome, outcome_of, repeating
from cluster.run_folder import RUN_FILE, RunRecord
from cluster.runs.configuration import Configuration
from cluster.runs.job import resume, train
from cluster.runs.sweep_record import SHARED_FOLDER, STOP_FILE, SWEEP_FILE
from cluster.sweeps.planner import Assignment, RunResult
from data_pipeline.errors import InputError
from data_pipeline.progress import no_bars
from data_pipeline.storage.locations import location, remove
from t2g.own_models import naming

SECONDS_BETWEEN_POLLS = 1


@dataclass(frozen=True)
class TrialJob:
    """An `Assignment`, with what it needs on the cluster."""

    sweep: str
    assignment: Assignment
    layout: Layout
    resources: dict[str, float]
    """What Tune sets aside for the trial's own process."""
    launching: LaunchOptions


def failed_run(error: str) -> RunResult:
    return {"state": "failed", "step": 0, "valid": None, "error": error}


class TrialLauncher(Launcher):
    """Trains a job's runs: those of one worker in this process, and those of several under `TorchTrainer`."""

    forks_here = False

    def __init__(self, job: TrialJob, environment: dict[str, str]) -> None:
        super().__init__(job.launching)
        self.job = job
        self.environment = environment
        self.pause_percent: int | None = None
        """The percentage of their steps at which the runs next stop."""
        self.signals: list[int] = []
        self.warm_starts: dict[Any, Any] = {}

    def look_for_stop_file(self) -> None:
        """Take the sweep's stop file for a SIGTERM."""
        with suppress(OSError):
            if not self.signals and (location(self.job.sweep) / STOP_FILE).exists():
                self.signals.append(signal.SIGTERM)

    def advance(self, run: Path, config: Configuration) -> RunResult:
        """Take one run to its next pause, or to its end."""
        if not (location(self.job.sweep) / SWEEP_FILE).exists():
            return failed_run(str(not_shared(self.job.sweep)))
        begun = (run / RUN_FILE).exists()
        too_late = not begun and time.time() > self.job.assignment.deadline
        if self.signals or too_late:
            return {"state": "waiting", "step": 0, "valid": None, "error": None}
        try:
            if begun:
                with naming([config.model.model]):
                    result = resume(run, {"workers": config.training.workers, "dataset": config.sources[0]}, self)
            else:
                remove(run)
                result = train(run, config, self)
        except (JobStopped, JobFailed) as error:
            result = error.result or {}
        except (InputError, OSError) as error:
            return failed_run(outcome_of(error).message)
        return {name: result.get(name) for name in ("state", "step", "valid", "error")}

    def layout(self, training: JobOptions) -> Layout:
        return self.job.layout

    def run(self, plan: JobPlan) -> Outcome:
        assert isinstance(plan, Plan)
        shared = location(self.job.sweep) / SHARED_FOLDER
        plan = replace(plan, scores_test=self.job.assignment.is_final, shared_folder=str(shared))
        if self.pause_percent:  # at the first validation from there on
            step = (RunRecord.load(location(plan.run)).steps or 0) * self.pause_percent / 100
            validate_every = plan.training["validate_every"]
            plan = replace(plan, pause_at=validate_every * ceil(step / validate_every))
        if plan.world_size == 1:
            return self._run_in_this_process(plan, WorkerInfo(threads=self.options.cpus))
        return RayJob(plan, self.options, self.options.cpus, self.environment).run(self.signals)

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
        self.environment = environment or {}
        os.environ.update(self.environment)
        tune_malloc()
        self.reset_config(config)

    def reset_config(self, config: dict[str, Any]) -> bool:
        self.launcher = TrialLauncher(config["job"], self.environment)
        self.pauses = iter(self.launcher.job.assignment.pauses)
        return True

    def step(self) -> dict[str, Any]:
        launcher = self.launcher
        launcher.pause_percent = next(self.pauses, None)
        launcher.look_for_stop_file()
        with repeating(launcher.look_for_stop_file, SECONDS_BETWEEN_POLLS):
            results = [launcher.advance(location(run), config) for run, config in launcher.job.assignment.runs]
        unfinished_states = {result["state"] for result in results} - {"finished"}
        paused = launcher.pause_percent and not launcher.signals and unfinished_states == {"stopped"}
        return {"outcomes": results, "progress": launcher.pause_percent if paused else 100, "done": not paused}
