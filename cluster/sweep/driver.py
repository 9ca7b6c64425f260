"""A sweep from outside: open its folder, prepare its data, run its trials, and write its results."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from cluster.core.outcomes import BAD_INPUT, JobFailed, JobStopped, on_signals, outcome_of
from cluster.core.run_folder import DATASET_FOLDER, REPORT_FILE
from cluster.launchers.options import LaunchOptions
from cluster.launchers.ray.connection import connected
from cluster.machine.devices import cores, device_for_workers
from cluster.report.summaries import dataset_facts, describe_dataset
from cluster.runs.opening import refuse_if_queued
from cluster.runs.sweep_record import (
    STOP_FILE,
    SWEEP_FILE,
    TRIALS_FILE,
    SweepRecord,
    Trial,
    fold_dataset,
    trial_run,
)
from cluster.runs.tracking import TrackingOptions, track
from cluster.sweep.definition import Definition
from cluster.sweep.planner import Assignment, Planner
from cluster.sweep.table import LiveTable, describe_trial
from data_pipeline.core.errors import InputError
from data_pipeline.core.progress import log
from data_pipeline.dataset.folder import Dataset, is_dataset
from data_pipeline.preparation.journal import Spread, in_threads
from data_pipeline.readers.writing import write_tables
from data_pipeline.storage.atomic import new_folder, remove_partials, replacing
from data_pipeline.storage.locations import absolute, remove
from t2g.metrics import metric_names

SECONDS_BETWEEN_RECORDS = 2


def sweep(folder: Path, definition: Definition, launching: LaunchOptions, tracking: TrackingOptions) -> dict[str, Any]:
    """On the user's Ray cluster, or on a private one."""
    address, cpus = launching.ray_address() if launching.launcher == "ray" else None, launching.cpus_per_worker or 1
    check(folder, definition)
    workers = max(config.training.workers for config in definition.corners)
    if not address:
        device_for_workers("cpu", workers)
        if cpus > cores() or (launching.nodes or 1) > 1:
            raise InputError(
                f"a trial cannot have that many nodes or CPUs: this machine has {cores()} CPU(s). "
                "Use --launcher ray with --address, or slurm."
            )
    with connected(address, workers * cpus):
        return Driver(folder, definition, launching, tracking, private=not address).run()


def check(folder: Path, definition: Definition) -> SweepRecord:
    """Raise what can be known before anything starts."""
    record = definition.record(folder)
    if record.fingerprint is None:
        definition.check_sources(folder)
    refuse_if_queued(folder)
    return record


class Driver:
    """Needs a connection to Ray."""

    def __init__(
        self, folder: Path, definition: Definition, launching: LaunchOptions, tracking: TrackingOptions, private: bool
    ) -> None:
        from cluster.launchers.ray.launcher import RayLauncher, live_shapes
        from cluster.sweep.resources import Resources

        self.folder, self.definition, self.launching, self.tracking = folder, definition, launching, tracking
        self.launcher = RayLauncher(launching, private)
        self.resources = Resources(
            self.launcher, definition.options, private and (definition.options.allocation or launching.nodes or 1) == 1
        )
        self.slots = max(map(self.resources.slots, {x.training: x for x in definition.corners}.values()))
        log.info(f"Ray has {len(live_shapes())} node(s), with room for {self.slots} trial(s).")
        self.spread: Spread = in_threads if private else self.launcher.spread
        self.table, self.due = LiveTable(), 0.0

    def run(self) -> dict[str, Any]:
        folder = self.folder
        with new_folder(folder, self.definition.record):
            self.record = record = self.definition.record(folder)
            record.state, record.error, self.started = "running", None, time.monotonic() - record.seconds
            remove_partials(folder)
            remove(folder / STOP_FILE)
            record.save(folder)
            try:
                self._prepare()
                self._tune()
            except (Exception, JobStopped) as error:
                ending = outcome_of(error)
                if ending.status == BAD_INPUT and not record.trials:
                    for name in (DATASET_FOLDER, "folds", SWEEP_FILE):
                        remove(folder / name)
                    raise
                record.state, record.error = ("failed", ending.message) if ending.failed else ("stopped", None)
                with suppress(OSError):
                    result = self._conclude()
                    if isinstance(error, JobFailed | JobStopped):
                        error.result = result
                raise
            record.state = "finished"
            return self._conclude()

    def _prepare(self) -> None:
        from data_pipeline.preparation.pipeline import prepare

        definition, record = self.definition, self.record
        if not definition.given and not is_dataset(place := fold_dataset(self.folder, None)):
            prepare(definition.sources, place, definition.preparing, self.spread)
            log.info(describe_dataset(dataset_facts(Dataset(place))))
        dataset = definition.given or Dataset(place)
        if record.fingerprint not in (None, dataset.fingerprint):
            raise InputError(f"{dataset.folder} is not the dataset that {self.folder} was begun on: it has changed.")
        for config in definition.corners:
            config.for_table(dataset)
        names, asked = (*metric_names(dataset.schema.target.task), "loss"), definition.options.metric
        if asked not in (*names, "auto"):
            raise InputError(
                f"--metric takes {', '.join(names)} for a {dataset.schema.target.task} target, not {asked}."
            )
        for fold in range(definition.options.runs) if definition.options.folds else ():
            if not is_dataset(place := fold_dataset(self.folder, fold)):
                sources, options = definition.fold_source(fold)
                prepare(sources, place, options, self.spread)
            if (rows := Dataset(place).rows)["test"] != dataset.rows["test"] or sum(rows.values()) != sum(
                dataset.rows.values()
            ):
                raise InputError(f"the source files have changed since {dataset.folder} was prepared from them.")
        record.fingerprint, record.metric = dataset.fingerprint, names[0] if asked == "auto" else asked

    def _tune(self) -> None:
        from cluster.sweep.tuning import Tuning
        from cluster.sweep.work import Job

        planner, record, signals = (
            Planner(self.folder, self.definition, self.record, self._ended),
            self.record,
            list[int](),
        )

        def make(job: Assignment) -> Job:
            place = (absolute(self.folder), job.runs, *self.resources.of(job.runs[0][1]))
            deadline = planner.deadline if job.places else float("inf")
            return Job(*place, self.launching, job.pauses, not job.places, deadline)

        with on_signals(signals.append):
            try:
                Tuning(planner, make, self.launching, signals).run(self.slots, self.launcher.environment, self._tick)
            except Exception:
                if signals:  # a scheduler signals Ray's own processes too
                    raise JobStopped(signals[0]) from None
                raise
        if not record.best_done:
            cause = record.error or next((trial.error for trial in record.trials if trial.error), None)
            what = "the winner's last run failed" if record.ranked() else "no trial finished"
            raise JobFailed(f"{what}. The first cause: {cause}" if cause else f"{what} within --minutes.")

    def _ended(self, trial: Trial) -> None:
        self.table.clear()
        log.info(describe_trial(trial, str(self.record.metric)))

    def _tick(self) -> None:
        if (now := time.monotonic()) > self.due:
            self.record.seconds, self.due = now - self.started, now + SECONDS_BETWEEN_RECORDS
            self._track()
            self.record.save(self.folder)
            self.table.show(lambda: self.record.result(self.folder))

    def _track(self) -> None:
        for trial in (
            x for x in self.record.trials if self.tracking.wanted and not x.logged and x.state in ("finished", "pruned")
        ):
            runs = (trial_run(self.folder, trial, fold) for fold in range(len(trial.scores)))
            for run in runs:
                track(run, self.tracking, self.folder)
            trial.logged = True

    def _conclude(self) -> dict[str, Any]:
        from cluster.sweep.page import render

        record, folder = self.record, self.folder
        self.table.clear()
        for trial in record.trials:
            trial.state = "waiting" if trial.state == "running" else trial.state
        self._track()
        record.seconds = time.monotonic() - self.started
        record.save(folder)
        result = record.result(folder)
        if record.trials:
            write_tables(folder / TRIALS_FILE, [_as_table(result, self.definition.space.names)], replace=True)
        if record.state == "finished":
            with replacing(folder / REPORT_FILE) as partial:
                partial.write_text(render(folder, record, result, self.definition.space.names), encoding="utf-8")
            result["report"] = str(folder / REPORT_FILE)
        return result


def _as_table(result: dict[str, Any], names: list[str]) -> pa.Table:
    def cell(value: Any) -> Any:
        return ",".join(map(str, value)) if isinstance(value, list) else value

    rows = [
        {"trial": trial["number"]}
        | {name: cell(trial["params"].get(name)) for name in names}
        | {f"valid_{result['metric']}": trial["metric"]}
        | {name: trial[name] for name in ("spread", "state", "steps", "error")}
        for trial in result["trials"]
    ]
    return pa.Table.from_pylist(rows)
