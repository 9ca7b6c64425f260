"""Ray Tune, driven by the planner. Tune's own state is thrown away: it loses finished trials and ASHA's rungs."""

import logging
import time
import warnings
from collections.abc import Callable
from math import inf
from tempfile import TemporaryDirectory
from typing import Any

from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from cluster.launch.ray.connection import environment
from cluster.launch.ray.ray_launcher import Bundle, RayLauncher
from cluster.outcomes import JobFailed, JobStopped, interrupted_twice, on_signals
from cluster.runs.configuration import Configuration
from cluster.runs.sweep_record import STOP_FILE
from cluster.sweeps.definition import Definition
from cluster.sweeps.planner import Assignment, Planner
from cluster.sweeps.trainable import JobTrainable, TrialJob, failed_run
from data_pipeline.progress import log
from data_pipeline.storage.locations import absolute

DISABLED_FEATURES = ("AUTO_CALLBACK_LOGGERS", "SIGINT_HANDLER", "STRICT_METRIC_CHECKING")
SECONDS_TO_STOP = 100
MAX_SLOTS = 1000
ONLY_WAITS: Bundle = {"memory": 1 << 20}
"""The bundle of a trial that waits for Ray Train, which reserves the workers' own. Tune takes no empty bundle."""


def room_for(launcher: RayLauncher, config: Configuration, gpu_share: float) -> float:
    """How many such trials the cluster can hold. Without --nodes, a trial's workers may be anywhere."""
    layout = launcher.asked_layout(config.training)
    return launcher.room_for(layout, layout.nodes if layout.nodes > 1 else layout.workers, gpu_share)


def count_slots(launcher: RayLauncher, definition: Definition) -> int:
    """The most trials that can run at once. Refuses a trial that will never fit."""
    options = definition.options
    most = max(room_for(launcher, config, options.gpu_share) for config in definition.corners)
    slots = int(min(most, options.concurrent or MAX_SLOTS))
    log.info(f"Ray has {len(launcher.live_nodes)} node(s), with room for {slots} trial(s).")
    return slots


class PlannedSearcher(Searcher):
    """A searcher that gives Tune the planner's jobs as its trials, and the planner their results."""

    def __init__(self, planner: Planner, launcher: RayLauncher, signals: list[int]) -> None:
        super().__init__()
        self.planner = planner
        self.launcher = launcher
        self.gpu_share = planner.options.gpu_share
        self.signals = signals
        self.jobs: dict[str, Assignment] = {}
        """The jobs that have not ended, by Tune's id."""
        self.upcoming: Assignment | None = None

    def _has_room(self, assignment: Assignment) -> bool:
        """Whether a job fits beside the others. Tune cannot tell where Ray Train reserves the workers."""
        configs = [job.runs[0][1] for job in (*self.jobs.values(), assignment)]
        if all(self.launcher.asked_layout(config.training).world_size == 1 for config in configs):
            return True
        return round(sum(1 / room_for(self.launcher, config, self.gpu_share) for config in configs), 6) <= 1

    def suggest(self, trial_id: str) -> Any:
        if self.signals:
            return self.FINISHED
        assignment = self.upcoming = self.upcoming or self.planner.next()
        if assignment is None:
            return self.FINISHED if self.planner.closing else None
        if not self._has_room(assignment):
            return None
        self.upcoming = None
        self.jobs[trial_id] = assignment
        layout = self.launcher.asked_layout(assignment.runs[0][1].training)
        resources = self.launcher.bundle(layout, 1, self.gpu_share) if layout.world_size == 1 else ONLY_WAITS
        return {"job": TrialJob(absolute(self.planner.folder), assignment, layout, resources, self.launcher.options)}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        if not error and trial_id in self.jobs:
            self.planner.end(self.jobs.pop(trial_id), result["outcomes"])

    def save(self, checkpoint_path: str) -> None:
        """Save nothing, since the sweep's record holds all the state."""


class Pruner(FIFOScheduler):
    """Stops the jobs that the planner prunes."""

    def __init__(self, searcher: PlannedSearcher) -> None:
        super().__init__()
        self.planner = searcher.planner
        self.jobs = searcher.jobs

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if not self.planner.prunes(self.jobs[trial.trial_id], result["progress"], result["outcomes"]):
            return self.CONTINUE
        del self.jobs[trial.trial_id]
        return self.STOP


class Supervisor(tune.Callback):
    """Records starts and crashes, and ends Tune's loop on a signal or when no trial can start."""

    def __init__(self, searcher: PlannedSearcher, tick: Callable[[], None]) -> None:
        self.planner = searcher.planner
        self.jobs = searcher.jobs
        self.signals = searcher.signals
        self.tick = tick
        self.last_busy = time.monotonic()
        self.stop_deadline = inf

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        for record, _ in self.jobs[trial.trial_id].folds:
            if record.state == "waiting":
                record.state = "running"

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        if self.signals or trial.trial_id not in self.jobs:
            return
        job = self.jobs.pop(trial.trial_id)
        cause = " ".join(str(trial.get_error() or "").split())[-300:]
        crash = failed_run(f"its process kept dying, perhaps for lack of memory: {cause}")
        self.planner.end(job, [crash] * len(job.runs))

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        now = time.monotonic()
        running = any(trial.status == "RUNNING" for trial in trials)
        if running:
            self.last_busy = now
        if self.signals and self.stop_deadline == inf:
            (self.planner.folder / STOP_FILE).write_text("")  # which tells the trials to save
            self.stop_deadline = now + SECONDS_TO_STOP
        if self.signals and (not running or interrupted_twice(self.signals) or now > self.stop_deadline):
            raise JobStopped(self.signals[0])
        if not self.signals and now > self.last_busy + self.planner.definition.launching.wait_seconds:
            raise JobFailed("Ray had no room for the next trial within --wait-minutes.")
        self.tick()


def run_trials(planner: Planner, launcher: RayLauncher, slots: int, tick: Callable[[], None]) -> None:
    """Run the planner's jobs under Tune, until they end or a signal comes. tick: called several times a second."""
    settings = {f"TUNE_DISABLE_{name}": "1" for name in DISABLED_FEATURES}
    settings["TUNE_MAX_PENDING_TRIALS_PG"] = str(slots)
    settings["TUNE_GLOBAL_CHECKPOINT_S"] = "1000000"
    settings["RAY_AIR_NEW_OUTPUT"] = "0"
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    with TemporaryDirectory(prefix="t2g-") as scratch, environment(settings), on_signals() as signals:
        searcher = PlannedSearcher(planner, launcher, signals)
        try:
            with warnings.catch_warnings(action="ignore"):
                tune.run(
                    tune.with_parameters(JobTrainable, environment=launcher.environment),
                    name=f"t2g-{time.time_ns()}",
                    search_alg=searcher,
                    scheduler=Pruner(searcher),
                    callbacks=[Supervisor(searcher, tick)],
                    num_samples=-1,
                    max_concurrent_trials=planner.options.concurrent,
                    max_failures=launcher.options.max_restarts,
                    reuse_actors=True,
                    raise_on_failed_trial=False,
                    storage_path=scratch,
                    trial_dirname_creator=lambda trial: trial.trial_id,
                    trial_name_creator=lambda trial: trial.trial_id,
                    verbose=0,
                )
        except Exception:
            if not signals:  # a scheduler signals Ray's own processes too
                raise
    if signals:
        raise JobStopped(signals[0])
