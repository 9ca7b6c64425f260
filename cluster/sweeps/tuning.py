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

from cluster.launch.plan import Layout
from cluster.launch.ray.connection import environment
from cluster.launch.ray.ray_launcher import RayLauncher, live_nodes, node_types
from cluster.outcomes import JobFailed, JobStopped, interrupted_twice, on_signals
from cluster.runs.configuration import Configuration
from cluster.runs.sweep_record import STOP_FILE
from cluster.sweeps.definition import Definition
from cluster.sweeps.planner import Assignment, Planner
from cluster.sweeps.trainable import JobTrainable, TrialJob, failed_run
from data_pipeline.errors import InputError
from data_pipeline.progress import log
from data_pipeline.storage.locations import absolute

DISABLED_FEATURES = ("AUTO_CALLBACK_LOGGERS", "SIGINT_HANDLER", "STRICT_METRIC_CHECKING")
SECONDS_TO_STOP = 100
MAX_SLOTS = 1000

Bundle = dict[str, float]
"""Resources that Ray sets aside on one node."""
ONLY_WAITS: Bundle = {"memory": 1 << 20}
"""The bundle of a trial that waits for Ray Train, which reserves the workers' own. Tune takes no empty bundle."""


class Resources:
    """What each trial asks of Ray, and how many fit at once."""

    def __init__(self, launcher: RayLauncher, definition: Definition) -> None:
        self.launcher = launcher
        self.options = definition.options
        self.nodes = launcher.options.nodes or 1
        self.node_types = node_types()
        distinct = {config.training: config for config in definition.corners}
        self.slots = int(min(max(map(self.room_for, distinct.values())), self.options.concurrent or MAX_SLOTS))
        """The most trials that can run at once."""
        log.info(f"Ray has {len(live_nodes())} node(s), with room for {self.slots} trial(s).")

    def layout(self, config: Configuration) -> Layout:
        workers = config.training.workers
        device = self.launcher.device(config.training.device)
        return Layout(nodes=self.nodes, workers=workers, world_size=workers * self.nodes, device=device)

    def bundle(self, layout: Layout, workers: int = 1) -> Bundle:
        """The resources of this many of a trial's workers."""
        bundle: Bundle = {"CPU": self.launcher.options.cpus * workers}
        if layout.device == "gpu":
            bundle["GPU"] = self.options.gpu_share if layout.world_size == 1 else workers
        return bundle

    def room_for(self, config: Configuration) -> float:
        """How many such trials the cluster can hold. Refuses one that will never fit."""
        layout = self.layout(config)
        bundles = self.nodes if self.nodes > 1 else layout.workers  # without --nodes, the workers may be anywhere
        bundle = self.bundle(layout, layout.world_size // bundles)
        capacity = self._capacity(bundle)
        if capacity < bundles:
            wanted = " and ".join(f"{count:g} {name}(s)" for name, count in bundle.items())
            raise InputError(
                f"a trial needs {bundles} x {wanted}, and the Ray cluster can supply {capacity:.0f}. "
                "Lower --workers, --nodes or --cpus-per-worker, or add nodes."
            )
        return capacity / bundles

    def _capacity(self, bundle: Bundle) -> float:
        """How many such bundles the cluster can hold."""
        capacity = 0.0
        for kind in self.node_types:
            on_each_node = int(min(kind.resources.get(name, 0) / amount for name, amount in bundle.items()))
            if self.nodes > 1:
                on_each_node = min(on_each_node, 1)
            if on_each_node:
                capacity += on_each_node * kind.most
        return capacity


class PlannedSearcher(Searcher):
    """A searcher that gives Tune the planner's jobs as its trials, and the planner their results."""

    def __init__(self, planner: Planner, resources: Resources, signals: list[int]) -> None:
        super().__init__()
        self.planner = planner
        self.resources = resources
        self.signals = signals
        self.jobs: dict[str, Assignment] = {}
        """The jobs that have not ended, by Tune's id."""
        self.upcoming: Assignment | None = None

    def _has_room(self, assignment: Assignment) -> bool:
        """Whether a job fits beside the others. Tune cannot tell where Ray Train reserves the workers."""
        configs = [job.runs[0][1] for job in (*self.jobs.values(), assignment)]
        if all(self.resources.layout(config).world_size == 1 for config in configs):
            return True
        return round(sum(1 / self.resources.room_for(config) for config in configs), 6) <= 1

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
        layout = self.resources.layout(assignment.runs[0][1])
        job = TrialJob(
            sweep=absolute(self.planner.folder),
            runs=assignment.runs,
            layout=layout,
            resources=self.resources.bundle(layout) if layout.world_size == 1 else ONLY_WAITS,
            launching=self.planner.definition.launching,
            pauses=assignment.pauses,
            scores_test=assignment.is_final,
            deadline=inf if assignment.is_final else self.planner.deadline,
        )
        return {"job": job}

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
        self.stop_deadline: float | None = None

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self.planner.begin(self.jobs[trial.trial_id])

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
        if self.signals:
            self._stop(running, now)
        elif now > self.last_busy + self.planner.definition.launching.wait_seconds:
            raise JobFailed("Ray had no room for the next trial within --wait-minutes.")
        self.tick()

    def _stop(self, running: bool, now: float) -> None:
        """Tell the trials to save, and raise once they have."""
        if self.stop_deadline is None:
            (self.planner.folder / STOP_FILE).write_text("")
            self.stop_deadline = now + SECONDS_TO_STOP
        if not running or interrupted_twice(self.signals) or now > self.stop_deadline:
            raise JobStopped(self.signals[0])


def run_trials(planner: Planner, resources: Resources, tick: Callable[[], None]) -> None:
    """Run the planner's jobs under Tune, until they end or a signal comes. tick: called several times a second."""
    signals: list[int] = []
    with on_signals(signals.append):
        try:
            _run_tune(PlannedSearcher(planner, resources, signals), tick)
        except Exception:
            if not signals:  # a scheduler signals Ray's own processes too
                raise
    if signals:
        raise JobStopped(signals[0])


def _run_tune(searcher: PlannedSearcher, tick: Callable[[], None]) -> None:
    launcher = searcher.resources.launcher
    settings = {f"TUNE_DISABLE_{name}": "1" for name in DISABLED_FEATURES}
    settings["TUNE_MAX_PENDING_TRIALS_PG"] = str(searcher.resources.slots)
    settings["TUNE_GLOBAL_CHECKPOINT_S"] = "1000000"
    settings["RAY_AIR_NEW_OUTPUT"] = "0"
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    with TemporaryDirectory(prefix="t2g-") as scratch, environment(settings), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tune.run(
            tune.with_parameters(JobTrainable, environment=launcher.environment),
            name=f"t2g-{time.time_ns()}",
            search_alg=searcher,
            scheduler=Pruner(searcher),
            callbacks=[Supervisor(searcher, tick)],
            num_samples=-1,
            max_concurrent_trials=searcher.planner.options.concurrent,
            max_failures=launcher.options.max_restarts,
            reuse_actors=True,
            raise_on_failed_trial=False,
            storage_path=scratch,
            trial_dirname_creator=lambda trial: trial.trial_id,
            trial_name_creator=lambda trial: trial.trial_id,
            verbose=0,
        )
