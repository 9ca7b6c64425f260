"""Ray Tune, driven by the planner. Tune's own state is thrown away: it loses finished trials and ASHA's rungs."""

import logging
import time
import warnings
from collections.abc import Callable
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

from ray import tune
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler
from ray.tune.search import Searcher

from cluster.core.outcomes import JobFailed, JobStopped, interrupted_twice
from cluster.launchers.options import LaunchOptions
from cluster.launchers.ray.connection import environment
from cluster.runs.sweep_record import STOP_FILE
from cluster.sweeps.planner import RUNGS, Assignment, Planner
from cluster.sweeps.trainable import Job, JobTrainable, failed_run

DISABLED_FEATURES = ("AUTO_CALLBACK_LOGGERS", "SIGINT_HANDLER", "STRICT_METRIC_CHECKING")
SECONDS_TO_STOP = 100


class Rungs(FIFOScheduler):
    """ASHA, whose rungs are kept in the sweep's record and filled again from it."""

    def __init__(self, tuning: "Tuning") -> None:
        super().__init__()
        self.tuning = tuning
        self.asha = ASHAScheduler(
            "progress", "score", "max", max_t=100, grace_period=RUNGS[0], reduction_factor=RUNGS[1] / RUNGS[0]
        )
        for trial in tuning.planner.record.trials:
            for rung, score in zip(RUNGS, trial.rungs, strict=False):
                self._decide(trial.number, rung, score)

    def _decide(self, number: int, rung: int, score: float) -> str:
        # ASHA reads only the id of a trial, and nothing of the controller.
        stand_in: Any = SimpleNamespace(trial_id=number)
        self.asha.on_trial_add(stand_in, stand_in)
        return self.asha.on_trial_result(stand_in, stand_in, {"progress": rung, "score": score})

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        planner = self.tuning.planner
        job = self.tuning.jobs[trial.trial_id]
        recorded, _ = job.folds[0]
        if result["progress"] not in RUNGS[len(recorded.rungs) :]:
            return self.CONTINUE
        score = planner.rung_score(result["outcomes"])
        recorded.rungs.append(score)
        decision = self._decide(recorded.number, result["progress"], score)
        if decision == self.STOP:
            del self.tuning.jobs[trial.trial_id]
            planner.end(job, result["outcomes"], pruned=True)
        planner.record.save(planner.folder)
        return decision


class PlannedSearcher(Searcher):
    """Gives Tune the planner's jobs as its trials, and the planner their results."""

    def __init__(self, tuning: "Tuning") -> None:
        super().__init__()
        self.tuning = tuning

    def suggest(self, trial_id: str) -> Any:
        tuning = self.tuning
        if tuning.signals:
            return self.FINISHED
        job = tuning.planner.next()
        if job is None:
            return self.FINISHED if tuning.planner.closing else None
        tuning.jobs[trial_id] = job
        return {"job": tuning.make_job(job)}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        if not error and trial_id in self.tuning.jobs:
            self.tuning.planner.end(self.tuning.jobs.pop(trial_id), result["outcomes"])

    def save(self, checkpoint_path: str) -> None:
        """The sweep's record holds all that there is."""


class Supervisor(tune.Callback):
    """Records starts and crashes, and ends Tune's loop on a signal or when no trial can start."""

    def __init__(self, tuning: "Tuning", tick: Callable[[], None]) -> None:
        self.tuning = tuning
        self.tick = tick
        self.last_busy = time.monotonic()
        self.stop_deadline: float | None = None

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self.tuning.planner.begin(self.tuning.jobs[trial.trial_id])

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        if self.tuning.signals or trial.trial_id not in self.tuning.jobs:
            return
        job = self.tuning.jobs.pop(trial.trial_id)
        cause = " ".join(str(trial.get_error() or "").split())[-300:]
        crash = failed_run(f"its process kept dying, perhaps for lack of memory: {cause}")
        self.tuning.planner.end(job, [crash] * len(job.runs))

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        now = time.monotonic()
        running = any(trial.status == "RUNNING" for trial in trials)
        if running:
            self.last_busy = now
        if self.tuning.signals:
            self._stop(running, now)
        elif now > self.last_busy + self.tuning.launching.wait_seconds:
            raise JobFailed("Ray had no room for the next trial within --wait-minutes.")
        self.tick()

    def _stop(self, running: bool, now: float) -> None:
        """Tell the trials to save, and raise once they have."""
        signals = self.tuning.signals
        if self.stop_deadline is None:
            (self.tuning.planner.folder / STOP_FILE).write_text("")
            self.stop_deadline = now + SECONDS_TO_STOP
        if not running or interrupted_twice(signals) or now > self.stop_deadline:
            raise JobStopped(signals[0])


class Tuning:
    """One call of Tune, and the state that its searcher, scheduler and callback share."""

    def __init__(
        self, planner: Planner, make_job: Callable[[Assignment], Job], launching: LaunchOptions, signals: list[int]
    ) -> None:
        self.planner = planner
        self.make_job = make_job
        self.launching = launching
        self.signals = signals
        self.jobs: dict[str, Assignment] = {}
        """Those that have not ended, by Tune's id."""

    def run(self, slots: int, variables: dict[str, str], tick: Callable[[], None]) -> None:
        """slots: the jobs that can run at once. tick: called several times a second."""
        settings = {f"TUNE_DISABLE_{name}": "1" for name in DISABLED_FEATURES}
        settings["TUNE_MAX_PENDING_TRIALS_PG"] = str(slots)
        settings["TUNE_GLOBAL_CHECKPOINT_S"] = "1000000"
        settings["RAY_AIR_NEW_OUTPUT"] = "0"
        logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
        with TemporaryDirectory(prefix="t2g-") as scratch, environment(settings), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tune.run(
                tune.with_parameters(JobTrainable, environment=variables),
                name=f"t2g-{time.time_ns()}",
                search_alg=PlannedSearcher(self),
                scheduler=Rungs(self),
                callbacks=[Supervisor(self, tick)],
                num_samples=-1,
                max_concurrent_trials=self.planner.options.concurrent,
                max_failures=self.launching.max_restarts,
                reuse_actors=True,
                raise_on_failed_trial=False,
                storage_path=scratch,
                trial_dirname_creator=lambda trial: trial.trial_id,
                trial_name_creator=lambda trial: trial.trial_id,
                verbose=0,
            )
        if self.signals:
            raise JobStopped(self.signals[0])
