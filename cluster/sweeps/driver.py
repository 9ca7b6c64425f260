"""A sweep from outside: open its folder, prepare its data, run its trials, and write its results."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from cluster.core.outcomes import BAD_INPUT, JobFailed, JobStopped, Outcome, outcome_of
from cluster.core.run_folder import DATASET_FOLDER, REPORT_FILE
from cluster.jobs.training import prepare_once
from cluster.launchers.ray.connection import connected
from cluster.machine.devices import cores, device_for_workers
from cluster.report.summaries import dataset_facts, describe_dataset
from cluster.runs.opening import refuse_if_queued
from cluster.runs.sweep_record import STOP_FILE, SWEEP_FILE, TRIALS_FILE, SweepRecord, Trial, fold_dataset
from cluster.runs.tracking import SweepTracker
from cluster.sweeps.definition import Definition
from cluster.sweeps.planner import Planner
from cluster.sweeps.table import LiveTable, describe_trial
from data_pipeline.core.errors import InputError
from data_pipeline.core.progress import log
from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.schema import Target
from data_pipeline.preparation.journal import Spread, in_threads
from data_pipeline.readers.writing import write_tables
from data_pipeline.storage.atomic import new_folder, remove_partials, replacing
from data_pipeline.storage.locations import remove
from t2g.metrics import LOSS, WEIGHTS, extras_of, metric_names, require_metric

SECONDS_BETWEEN_RECORDS = 2


def sweep(folder: Path, definition: Definition) -> dict[str, Any]:
    """Run the sweep on the user's Ray cluster, or on a private one."""
    launching = definition.launching
    address = launching.ray_address() if launching.launcher == "ray" else None
    cpus = launching.cpus_per_worker or 1
    check(folder, definition)
    workers = definition.most_workers
    if not address:
        device_for_workers("cpu", workers)
        if cpus > cores() or (launching.nodes or 1) > 1:
            raise InputError(
                f"a trial cannot have that many nodes or CPUs: this machine has {cores()} CPU(s). "
                "Use --launcher ray with --address, or slurm."
            )
    with connected(address, workers * cpus):
        return Driver(folder, definition, private=not address).run()


def check(folder: Path, definition: Definition) -> None:
    """Raise what can be known before anything starts."""
    if definition.record(folder).fingerprint is None:
        definition.check_sources(folder)
    refuse_if_queued(folder)


class Driver:
    """Runs one sweep on the Ray cluster to which this process is connected."""

    def __init__(self, folder: Path, definition: Definition, private: bool) -> None:
        # Ray reads its variables on import, so nothing that imports it is loaded before the connection.
        from cluster.launchers.ray.launcher import RayLauncher
        from cluster.sweeps.tuning import Resources

        launcher = RayLauncher(definition.launching, private)
        self.folder = folder
        self.definition = definition
        self.resources = Resources(launcher, definition)
        self.spread: Spread = in_threads if private else launcher.spread
        self.tracker = SweepTracker(folder, definition.tracking)
        self.table = LiveTable()
        self.next_save = 0.0

    def run(self) -> dict[str, Any]:
        with new_folder(self.folder, self.definition.record):
            self._begin()
            try:
                self._prepare()
                self._tune()
            except (Exception, JobStopped) as error:
                result = self._end_early(outcome_of(error))
                if isinstance(error, JobFailed | JobStopped):
                    error.result = result
                raise
            self.record.state = "finished"
            return self._write_results()

    def _begin(self) -> None:
        self.record = self.definition.record(self.folder)
        self.record.state = "running"
        self.record.error = None
        self.started = time.monotonic() - self.record.seconds
        remove_partials(self.folder)
        remove(self.folder / STOP_FILE)
        self.record.save(self.folder)

    def _end_early(self, outcome: Outcome) -> dict[str, Any] | None:
        """Record a stop or a failure. Bad input before the first trial leaves nothing behind."""
        if outcome.status == BAD_INPUT and not self.record.trials:
            for name in (DATASET_FOLDER, "folds", SWEEP_FILE):
                remove(self.folder / name)
            return None
        self.record.state = "failed" if outcome.failed else "stopped"
        self.record.error = outcome.message if outcome.failed else None
        with suppress(OSError):  # a full disk must not hide the first error
            return self._write_results()
        return None

    def _prepare(self) -> None:
        dataset = self.definition.given or self._prepare_dataset()
        if self.record.fingerprint not in (None, dataset.fingerprint):
            raise InputError(f"{dataset.folder} is not the dataset that {self.folder} was begun on: it has changed.")
        for config in self.definition.corners:
            config.for_table(dataset)  # which raises for a model that cannot take this data
        metric = self.record.metric or _choose_metric(self.definition, dataset.schema.target)
        if self.definition.options.folds:
            for fold in range(self.definition.options.runs):
                self._prepare_fold(fold, dataset)
        self.record.fingerprint = dataset.fingerprint
        self.record.metric = metric

    def _prepare_dataset(self) -> Dataset:
        folder = fold_dataset(self.folder, None)
        if prepare_once(self.definition.sources, folder, self.definition.preparing, self.spread):
            log.info(describe_dataset(dataset_facts(Dataset(folder))))
        return Dataset(folder)

    def _prepare_fold(self, fold: int, whole: Dataset) -> None:
        folder = fold_dataset(self.folder, fold)
        sources, options = self.definition.fold_source(fold, whole.split)
        prepare_once(sources, folder, options, self.spread)
        rows = Dataset(folder).rows
        has_all_rows = whole.split["kind"] != "time" or fold + 1 == self.definition.options.folds
        if rows["test"] != whole.rows["test"] or (has_all_rows and sum(rows.values()) != sum(whole.rows.values())):
            raise InputError(f"the source files have changed since {whole.folder} was prepared from them.")

    def _tune(self) -> None:
        from cluster.sweeps.tuning import run_trials

        planner = Planner(self.folder, self.definition, self.record, self._announce)
        run_trials(planner, self.resources, self._tick)
        if not self.record.best_done:
            raise JobFailed(_why_no_winner(self.record))

    def _announce(self, trial: Trial) -> None:
        self.table.clear()
        log.info(describe_trial(trial, str(self.record.metric)))

    def _tick(self) -> None:
        now = time.monotonic()
        if now <= self.next_save:
            return
        self.next_save = now + SECONDS_BETWEEN_RECORDS
        self.record.seconds = now - self.started
        self.tracker.send(self.record.trials)
        self.record.save(self.folder)
        self.table.show(lambda: self.record.result(self.folder))

    def _write_results(self) -> dict[str, Any]:
        from cluster.sweeps.page import render

        record = self.record
        names = self.definition.space.names
        self.table.clear()
        for trial in record.trials:
            if trial.state == "running":
                trial.state = "waiting"
        self.tracker.close(record.trials)
        record.seconds = time.monotonic() - self.started
        record.save(self.folder)

        result = record.result(self.folder)
        if record.trials:
            write_tables(self.folder / TRIALS_FILE, [_as_table(result, names)], replace=True)
        if record.state == "finished":
            with replacing(self.folder / REPORT_FILE) as partial:
                partial.write_text(render(self.folder, record, result, names), encoding="utf-8")
            result["report"] = str(self.folder / REPORT_FILE)
        return result


def _choose_metric(definition: Definition, target: Target) -> str:
    metric = definition.options.metric
    if metric == "auto":
        best_by = definition.base.get("best_by", LOSS)
        weighted = "weighted_" if WEIGHTS in extras_of(target) else ""
        metric = weighted + metric_names(target.task)[0] if best_by == LOSS else best_by
    require_metric("--metric", metric, target)
    return metric


def _why_no_winner(record: SweepRecord) -> str:
    what = "the winner's last run failed" if record.ranked() else "no trial finished"
    cause = record.error or next((trial.error for trial in record.trials if trial.error), None)
    return f"{what}. The first cause: {cause}" if cause else f"{what} within --minutes."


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
