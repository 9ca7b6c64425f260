"""Which job comes next, and what a job's results mean for its trials."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np

from cluster.families.family import PathPosition
from cluster.run_folder import DATASET_FOLDER, RUN_FILE, RunRecord
from cluster.runs.configuration import Configuration
from cluster.runs.sweep_record import BEST_FOLDER, SweepRecord, TrialRecord, fold_dataset, trial_runs
from cluster.sweeps.definition import Definition
from cluster.sweeps.space import Params
from data_pipeline.progress import log
from data_pipeline.storage.atomic import copy_folder
from data_pipeline.storage.locations import absolute, names_in, remove
from t2g.metrics.definitions import merit

RUNGS = (12, 36)
"""The points at which ASHA may prune a trial, in percent of its planned steps."""
REDUCTION_FACTOR = 3
"""One trial in this many passes a rung."""

RunResult = dict[str, Any]
"""A run's `state`, `step`, `valid` and `error`, as a job reports them."""


def passes_rung(score: float, earlier_scores: list[float]) -> bool:
    """ASHA's rule: a trial continues if its score is in the best third of those that reached the rung before it."""
    if not earlier_scores:
        return True
    cutoff = np.nanpercentile(earlier_scores, (1 - 1 / REDUCTION_FACTOR) * 100)
    return not score < cutoff


@dataclass
class Assignment:
    """The runs that one job takes, one after another."""

    folds: list[tuple[TrialRecord, int]]
    """Each run's trial and fold."""
    runs: list[tuple[str, Configuration]]
    """Each run's folder and configuration."""
    pauses: tuple[int, ...] = ()
    """The rungs that the runs have yet to reach."""
    deadline: float = inf
    """The time after which no run is begun."""

    @property
    def is_final(self) -> bool:
        """Whether this is the winner's last run, which belongs to no fold and is scored on the test rows."""
        return not self.folds


class Planner:
    """Hands out a sweep's jobs, and keeps their results in its record. It knows nothing of Ray."""

    def __init__(
        self, folder: Path, definition: Definition, record: SweepRecord, on_trial_end: Callable[[TrialRecord], None]
    ) -> None:
        self.folder = folder
        self.definition = definition
        self.record = record
        self.on_trial_end = on_trial_end
        self.options = definition.options
        self.space = definition.space
        self.dataset = definition.given.folder if definition.given else folder / DATASET_FOLDER
        minutes = self.options.minutes
        self.deadline = inf if minutes is None else time.time() + 60 * minutes - record.seconds
        self.open_jobs = 0
        self.closing = False
        """Whether all trials have ended."""
        self.can_draw = self.options.method != "grid"

        known = {repr(sorted(trial.params.items())) for trial in record.trials}
        for params in [] if self.can_draw else self.space.corners():
            if len(record.trials) < self.space.size and repr(sorted(params.items())) not in known:
                self._new_trial(params)
        for trial in record.trials:
            if trial.state in ("running", "failed"):
                trial.state = "waiting"
                trial.error = None
        self.queue = deque(self._assignments([trial for trial in record.trials if trial.state == "waiting"]))

    def _new_trial(self, params: Params) -> TrialRecord:
        runs = self.options.runs
        trial = TrialRecord(len(self.record.trials), params, scores=[None] * runs, steps=[0] * runs)
        self.record.trials.append(trial)
        return trial

    def _assignments(self, trials: list[TrialRecord]) -> list[Assignment]:
        """A path of warm starts is one job, as are the folds of a trial that may be pruned."""
        configs = {trial.number: self._configuration(trial) for trial in trials}
        positions = {number: start.position for number, (_, start) in configs.items() if start}
        jobs: dict[Hashable, Assignment] = defaultdict(lambda: Assignment([], [], deadline=self.deadline))
        for trial in sorted(trials, key=lambda trial: positions.get(trial.number, 0)):
            config, start = configs[trial.number]
            path = (start.path, config.training) if start else trial.number
            may_be_pruned = self.options.asha and config.family.has_schedule
            for fold, scores in enumerate(trial.scores):
                if scores and not may_be_pruned:
                    continue
                job = jobs[trial.number if may_be_pruned else (path, fold)]
                job.folds.append((trial, fold))
                dataset = fold_dataset(self.folder, fold) if self.options.folds else self.dataset
                run = trial_runs(self.folder, trial)[fold]
                job.runs.append((absolute(run), replace(config, sources=[absolute(dataset)])))
                job.pauses = RUNGS[len(trial.rungs) :] if may_be_pruned else ()
        return list(jobs.values())

    def _configuration(self, trial: TrialRecord) -> tuple[Configuration, PathPosition | None]:
        """A trial's options and warm start. The way to that becomes part of those, so that `train` can repeat it."""
        config = self.definition.configuration(trial.params, self.dataset)
        start = config.family.warm_start(config.model, self.space.grid if self.options.method == "grid" else {})
        return (replace(config, model=start.options) if start else config), start

    def next(self) -> Assignment | None:
        """The next job, or None if there is nothing to start now. `closing` then says whether there ever will be."""
        within_budget = time.time() <= self.deadline and len(self.record.trials) < self.space.size
        if not self.queue and self.can_draw and within_budget:
            tried = [(trial.params, trial.merit(str(self.record.metric))) for trial in self.record.trials]
            params = self.space.draw(tried, self.definition.preparing.seed)
            self.can_draw = params is not None
            if params is not None:
                self.queue += self._assignments([self._new_trial(params)])
        if self.queue:
            self.open_jobs += 1
            return self.queue.popleft()
        if self.open_jobs or self.closing:
            return None
        self.closing = True
        return self._final_assignment()

    def _final_assignment(self) -> Assignment | None:
        """The winner's run resumes in the folder `best`, to be scored on the test rows. With folds it starts anew."""
        ranked = self.record.ranked()
        if not ranked:
            return None
        winner = ranked[0]
        best = self.folder / BEST_FOLDER
        same_winner = self.record.best_trial == winner.number
        if same_winner and self.record.best_done and best.exists():
            return None
        if not same_winner or not (best / RUN_FILE).exists():
            self._set_up_best(winner, best)
        config, _ = self._configuration(winner)
        return Assignment([], [(absolute(best), config)])

    def _set_up_best(self, winner: TrialRecord, best: Path) -> None:
        record = self.record
        if record.best_done and names_in(best):
            earlier = self.folder / f"earlier-best-{record.best_trial}"
            copy_folder(best, earlier)
            log.info(f"there is a new winner. The earlier one is now in {earlier}.")
        # The record names no winner while the folder is incomplete.
        record.best_trial = None
        record.best_done = False
        record.save(self.folder)
        remove(best)
        if not self.options.folds:
            copy_folder(trial_runs(self.folder, winner)[0], best)
            replace(RunRecord.load(best), state="stopped").save(best)
        record.best_trial = winner.number
        record.save(self.folder)

    def prunes(self, job: Assignment, progress: int, results: list[RunResult]) -> bool:
        """Record the score of a job that has paused at a rung, and end the job if ASHA prunes it there."""
        if progress not in job.pauses:  # the job has ended
            return False
        trial, _ = job.folds[0]
        rung = len(trial.rungs)
        if progress not in RUNGS[rung:]:  # the job was restarted after it passed this rung
            return False
        earlier_scores = [other.rungs[rung] for other in self.record.trials if len(other.rungs) > rung]
        metric = str(self.record.metric)
        if any(result["valid"][metric] is None for result in results):
            metric = "loss"
        score = mean(merit(result["valid"][metric], metric) for result in results)
        trial.rungs.append(score)
        pruned = not passes_rung(score, earlier_scores)
        if pruned:
            self.end(job, results, pruned=True)
        self.record.save(self.folder)
        return pruned

    def end(self, job: Assignment, results: list[RunResult], pruned: bool = False) -> None:
        """Record a job's results, one for each of its runs."""
        if job.is_final:
            self.record.best_done = results[0]["state"] == "finished"
            self.record.error = results[0]["error"]
            return
        self.open_jobs -= 1
        last_folds = {trial.number: fold for trial, fold in job.folds}
        for (trial, fold), result in zip(job.folds, results, strict=True):
            state_before = trial.state
            trial.steps[fold] = result["step"] or trial.steps[fold]
            if pruned or result["state"] == "finished":
                trial.scores[fold] = result["valid"]
            if result["state"] == "failed":
                trial.state = "failed"
                trial.error = trial.error or result["error"]
            elif all(trial.scores) and fold == last_folds[trial.number]:
                trial.state = "pruned" if pruned else "finished"
            if trial.state != state_before:
                self.on_trial_end(trial)
