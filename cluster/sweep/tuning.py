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
from cluster.sweep.planner import RUNGS, Assignment, Planner
from cluster.sweep.work import Job, Work

QUIET = ("AUTO_CALLBACK_LOGGERS", "SIGINT_HANDLER", "STRICT_METRIC_CHECKING")
SECONDS_TO_STOP = 100


class Rungs(FIFOScheduler):
    """ASHA, whose rungs are kept in the sweep's record and filled again from it."""

    def __init__(self, tuning: "Tuning") -> None:
        super().__init__()
        self.tuning, rate = tuning, RUNGS[1] / RUNGS[0]
        self.asha = ASHAScheduler("progress", "score", "max", max_t=100, grace_period=RUNGS[0], reduction_factor=rate)
        for trial in tuning.planner.record.trials:
            for rung, score in zip(RUNGS, trial.rungs, strict=False):
                self._decide(trial.number, rung, score)

    def _decide(self, number: int, rung: int, score: float) -> str:
        anything: Any = SimpleNamespace(trial_id=number)
        self.asha.on_trial_add(anything, anything)
        return self.asha.on_trial_result(anything, anything, {"progress": rung, "score": score})

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        planner, job = self.tuning.planner, self.tuning.jobs[trial.trial_id]
        own = job.places[0][0]
        if result["progress"] not in RUNGS[len(own.rungs) :]:
            return self.CONTINUE
        own.rungs.append(planner.rung_score(result["outcomes"]))
        if (decision := self._decide(own.number, result["progress"], own.rungs[-1])) == self.STOP:
            planner.end(self.tuning.jobs.pop(trial.trial_id), result["outcomes"], pruned=True)
        planner.record.save(planner.folder)
        return decision


class Source(Searcher):
    def __init__(self, tuning: "Tuning") -> None:
        super().__init__()
        self.tuning = tuning

    def suggest(self, trial_id: str) -> Any:
        tuning = self.tuning
        if tuning.signals:
            return self.FINISHED
        if (job := tuning.planner.next()) is None:
            return self.FINISHED if tuning.planner.closing else None
        tuning.jobs[trial_id] = job
        return {"job": tuning.make(job)}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        if not error and (job := self.tuning.jobs.pop(trial_id, None)):
            self.tuning.planner.end(job, result["outcomes"])

    def save(self, checkpoint_path: str) -> None:
        """The sweep's record holds all that there is."""


class Watch(tune.Callback):
    def __init__(self, tuning: "Tuning", tick: Callable[[], None]) -> None:
        self.tuning, self.tick, self.busy = tuning, tick, time.monotonic()
        self.stopping: float | None = None

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self.tuning.planner.begin(self.tuning.jobs[trial.trial_id])

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        if not self.tuning.signals and (job := self.tuning.jobs.pop(trial.trial_id, None)):
            cause = " ".join(str(trial.get_error() or "").split())[-300:]
            crash = {
                "state": "failed",
                "step": 0,
                "error": f"its process kept dying, perhaps for lack of memory: {cause}",
            }
            self.tuning.planner.end(job, [crash] * len(job.runs))

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        tuning, now = self.tuning, time.monotonic()
        running = any(trial.status == "RUNNING" for trial in trials)
        self.busy = now if running else self.busy
        if tuning.signals:
            if self.stopping is None:
                (tuning.planner.folder / STOP_FILE).write_text("")
                self.stopping = now
            if not running or interrupted_twice(tuning.signals) or now > self.stopping + SECONDS_TO_STOP:
                raise JobStopped(tuning.signals[0])
        elif now > self.busy + tuning.launching.wait_seconds:
            raise JobFailed("Ray had no room for the next trial within --wait-minutes.")
        self.tick()


class Tuning:
    def __init__(
        self, planner: Planner, make: Callable[[Assignment], Job], launching: LaunchOptions, signals: list[int]
    ):
        self.planner, self.make, self.launching, self.signals = planner, make, launching, signals
        self.jobs: dict[str, Assignment] = {}

    def run(self, slots: int, variables: dict[str, str], tick: Callable[[], None]) -> None:
        """slots: the jobs that can run at once. tick: called several times a second."""
        settings = {f"TUNE_DISABLE_{name}": "1" for name in QUIET} | {"TUNE_MAX_PENDING_TRIALS_PG": str(slots)}
        settings |= {"TUNE_GLOBAL_CHECKPOINT_S": "1000000", "RAY_AIR_NEW_OUTPUT": "0"}
        logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
        with TemporaryDirectory(prefix="t2g-") as scratch, environment(settings), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tune.run(
                tune.with_parameters(Work, environment=variables),
                name=f"t2g-{time.time_ns()}",
                search_alg=Source(self),
                scheduler=Rungs(self),
                callbacks=[Watch(self, tick)],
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
