"""Which job comes next, and what a job's outcome means for its trials."""

import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean
from typing import Any

from cluster.core.run_folder import RUN_FILE, RunRecord
from cluster.families.family import WarmStart
from cluster.runs.configuration import Configuration
from cluster.runs.sweep_record import BEST_FOLDER, SweepRecord, Trial, fold_dataset, signed, trial_run
from cluster.sweep.definition import Definition
from cluster.sweep.space import Params
from data_pipeline.core.progress import log
from data_pipeline.storage.atomic import copy_folder
from data_pipeline.storage.locations import absolute, names_in, remove

RUNGS = (12, 36)
"""In percent of a trial's planned steps."""


@dataclass
class Assignment:
    places: list[tuple[Trial, int]]
    """Each run's trial and fold. The winner's last run has none."""
    runs: list[tuple[str, Configuration]]
    pauses: tuple[int, ...] = ()


class Planner:
    def __init__(
        self, folder: Path, definition: Definition, record: SweepRecord, ended: Callable[[Trial], None]
    ) -> None:
        self.folder, self.definition, self.record, self.ended = folder, definition, record, ended
        self.options, self.space = definition.options, definition.space
        self.dataset = definition.given.folder if definition.given else fold_dataset(folder, None)
        minutes = self.options.minutes
        self.deadline = float("inf") if minutes is None else time.time() + 60 * minutes - record.seconds
        self.open, self.closing, self.draws = 0, False, self.options.method != "grid"
        known = {repr(sorted(trial.params.items())) for trial in record.trials}
        for params in self.space.corners() if self.options.method == "grid" else []:
            if len(record.trials) < self.space.size and repr(sorted(params.items())) not in known:
                self._new_trial(params)
        for trial in record.trials:
            if trial.state in ("running", "failed"):
                trial.state, trial.error = "waiting", None
        self.queue = deque(self._assignments([trial for trial in record.trials if trial.state == "waiting"]))

    def _new_trial(self, params: Params) -> Trial:
        runs = self.options.runs
        self.record.trials.append(trial := Trial(len(self.record.trials), params, [None] * runs, [0] * runs))
        return trial

    def _assignments(self, trials: list[Trial]) -> list[Assignment]:
        """A path of warm starts is one job, as are the folds of a trial that may be stopped early."""
        jobs: dict[Any, Assignment] = defaultdict(lambda: Assignment([], []))
        models = {trial.number: self.definition.configuration(trial.params, self.dataset) for trial in trials}
        starts = {number: self._warm_start(config) for number, config in models.items()}
        positions = {number: start.position for number, start in starts.items() if start}
        for trial in sorted(trials, key=lambda trial: positions.get(trial.number, 0)):
            config = self._on_its_path(models[trial.number])
            start = starts[trial.number]
            path = start and (start.path, config.training)
            pruned = self.options.asha and config.family.has_schedule
            for fold in (fold for fold, scores in enumerate(trial.scores) if pruned or not scores):
                job = jobs[trial.number if pruned else (path or trial.number, fold)]
                dataset = fold_dataset(self.folder, fold) if self.options.folds else self.dataset
                job.places.append((trial, fold))
                job.runs.append(
                    (absolute(trial_run(self.folder, trial, fold)), replace(config, sources=[absolute(dataset)]))
                )
                job.pauses = RUNGS[len(trial.rungs) :] if pruned else ()
        return list(jobs.values())

    def _warm_start(self, config: Configuration) -> WarmStart | None:
        grid = self.space.grid if self.options.method == "grid" else {}
        return config.family.warm_start(config.model, grid)

    def _on_its_path(self, config: Configuration) -> Configuration:
        """The way to a warm start becomes part of the trial's options, so that `train` can repeat it."""
        start = self._warm_start(config)
        return replace(config, model=start.options) if start else config

    def next(self) -> Assignment | None:
        """None if there is nothing to start now. `closing` then says whether there ever will be."""
        trials, late = self.record.trials, time.time() > self.deadline
        if not self.queue and not late and self.draws and len(trials) < self.space.size:
            tried = [(trial.params, trial.merit(str(self.record.metric))) for trial in trials]
            params = self.space.draw(tried, self.definition.preparing.seed)
            self.draws = params is not None
            if params is not None:
                self.queue += self._assignments([self._new_trial(params)])
        if self.queue:
            self.open += 1
            return self.queue.popleft()
        if self.open or self.closing:
            return None
        self.closing = True
        return self._winner()

    def _winner(self) -> Assignment | None:
        """Its run goes on in the folder `best`, to be scored on the test rows. With folds it is trained again."""
        record, best = self.record, self.folder / BEST_FOLDER
        if not (ranked := record.ranked()) or (
            record.best_trial == ranked[0].number and record.best_done and best.exists()
        ):
            return None
        run = trial_run(self.folder, winner := ranked[0])
        if record.best_trial != winner.number or not (best / RUN_FILE).exists():
            if record.best_done and names_in(best):
                copy_folder(best, kept := self.folder / f"earlier-best-{record.best_trial}")
                log.info(f"there is a new winner. The earlier one is now in {kept}.")
            record.best_trial, record.best_done = None, False
            record.save(self.folder)
            remove(best)
            if not self.options.folds:
                copy_folder(run, best)
                replace(RunRecord.load(best), state="stopped").save(best)
            record.best_trial = winner.number
            record.save(self.folder)
        config = self._on_its_path(self.definition.configuration(winner.params, self.dataset))
        return Assignment([], [(absolute(best), config)])

    def begin(self, job: Assignment) -> None:
        for trial, _ in job.places:
            trial.state = "running" if trial.state == "waiting" else trial.state

    def rung_score(self, outcomes: list[dict[str, Any]]) -> float:
        metric = str(self.record.metric)
        metric = metric if all(each["valid"][metric] is not None for each in outcomes) else "loss"
        return signed(mean(each["valid"][metric] for each in outcomes), metric)

    def end(self, job: Assignment, outcomes: list[dict[str, Any]], pruned: bool = False) -> None:
        if not job.places:
            self.record.best_done, self.record.error = outcomes[0]["state"] == "finished", outcomes[0]["error"]
            return
        self.open -= 1
        for (trial, fold), outcome in zip(job.places, outcomes, strict=True):
            trial.steps[fold], before = outcome["step"] or trial.steps[fold], trial.state
            if pruned or outcome["state"] == "finished":
                trial.scores[fold] = outcome["valid"]
            if outcome["state"] == "failed":
                trial.state, trial.error = "failed", trial.error or outcome["error"]
            elif all(trial.scores) and (trial, fold) == [each for each in job.places if each[0] is trial][-1]:
                trial.state = "pruned" if pruned else "finished"
            if trial.state != before:
                self.ended(trial)
