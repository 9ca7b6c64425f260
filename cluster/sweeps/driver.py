"""A sweep from outside: open its folder, prepare its data, run its trials, and write its results."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from math import ceil
from pathlib import Path
from typing import Any

import pyarrow as pa

from cluster.config import write_config
from cluster.launch import slurm
from cluster.launch.launcher import membership
from cluster.launch.machine import cores, device_for_workers, is_loopback
from cluster.launch.ray.connection import allocation_environment, connected, joined
from cluster.outcomes import BAD_INPUT, JobFailed, JobStopped, Outcome, ignoring_signals, outcome_of, wait_until
from cluster.report.summaries import dataset_facts, describe_dataset
from cluster.run_folder import CONFIG_FILE, DATASET_FOLDER, REPORT_FILE
from cluster.runs.job import prepare_once, submit
from cluster.runs.opening import refuse_if_queued
from cluster.runs.sweep_record import STOP_FILE, SWEEP_FILE, TRIALS_FILE, SweepRecord, TrialRecord, fold_dataset
from cluster.runs.tracking import SweepTracker
from cluster.sweeps.definition import Definition
from cluster.sweeps.leaderboard import LiveTable, describe_trial, joined_if_list, judged
from cluster.sweeps.planner import Planner
from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.schema import Target
from data_pipeline.errors import InputError
from data_pipeline.preparation.journal import in_threads
from data_pipeline.progress import log
from data_pipeline.readers.writing import write_tables
from data_pipeline.storage.atomic import new_folder, remove_partials, replacing
from data_pipeline.storage.locations import absolute, remove
from t2g.devices import require_gpu_build
from t2g.metrics.definitions import LOSS, WEIGHTS, extras_of, metric_names, require_metric

SECONDS_BETWEEN_RECORDS = 2
TOKEN = "T2G_SWEEP_TOKEN"
"""The variable with Ray's password. The batch script draws it, srun hands it to every node, and it is never stored."""
PREAMBLE = f"export {TOKEN}=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \\n')"
FORWARDED_OPTIONS = ("nodes", "cpus_per_worker", "wait_minutes", "heartbeat_timeout", "max_restarts")


def start_sweep(folder: Path, definition: Definition) -> dict[str, Any] | None:
    """Submit the sweep to SLURM, take part in its batch job, or run it on the user's Ray cluster or a private one."""
    launching = definition.launching
    if launching.launcher == "slurm":
        return _submit(folder, definition)
    if TOKEN in os.environ and "SLURM_JOB_ID" in os.environ:
        return _take_part(folder, definition)
    address = launching.ray_address() if launching.launcher == "ray" else None
    cpus = launching.cpus
    _check(folder, definition)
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


def _check(folder: Path, definition: Definition) -> None:
    """Raise what can be known before anything starts."""
    if definition.record(folder).fingerprint is None:
        definition.check_sources(folder)
    refuse_if_queued(folder)


class Driver:
    """The driver of one sweep, on the Ray cluster to which this process is connected."""

    def __init__(self, folder: Path, definition: Definition, private: bool) -> None:
        # Ray reads its variables on import, so nothing that imports it is loaded before the connection.
        from cluster.launch.ray.ray_launcher import RayLauncher
        from cluster.sweeps.tuning import count_slots

        self.launcher = RayLauncher(definition.launching, private)
        self.folder = folder
        self.definition = definition
        self.slots = count_slots(self.launcher, definition)
        self.spread = in_threads if private else self.launcher.spread
        self.tracker = SweepTracker(folder, definition.tracking)
        self.table = LiveTable()
        self.next_save = 0.0

    def run(self) -> dict[str, Any]:
        from cluster.sweeps.tuning import run_trials

        with new_folder(self.folder, self.definition.record):
            self.record = self.definition.record(self.folder)
            self.started = time.monotonic() - self.record.seconds
            remove_partials(self.folder)
            remove(self.folder / STOP_FILE)
            self.record.save(self.folder)
            try:
                self._prepare()
                planner = Planner(self.folder, self.definition, self.record, self._announce)
                run_trials(planner, self.launcher, self.slots, self._tick)
                if not self.record.best_done:
                    raise JobFailed(_why_no_winner(self.record))
            except (Exception, JobStopped) as error:
                result = self._end_early(outcome_of(error))
                if isinstance(error, JobFailed | JobStopped):
                    error.result = result
                raise
            self.record.state = "finished"
            return self._write_results()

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
        dataset = self.definition.given
        if not dataset:
            prepare_once(self.definition.sources, self.folder / DATASET_FOLDER, self.definition.preparing, self.spread)
            dataset = Dataset(self.folder / DATASET_FOLDER)
            log.info(describe_dataset(dataset_facts(dataset)))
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

    def _prepare_fold(self, fold: int, whole: Dataset) -> None:
        folder = fold_dataset(self.folder, fold)
        sources, options = self.definition.fold_source(fold, whole.split)
        prepare_once(sources, folder, options, self.spread)
        rows = Dataset(folder).rows
        has_all_rows = whole.split["kind"] != "time" or fold + 1 == self.definition.options.folds
        if rows["test"] != whole.rows["test"] or (has_all_rows and sum(rows.values()) != sum(whole.rows.values())):
            raise InputError(f"the source files have changed since {whole.folder} was prepared from them.")

    def _announce(self, trial: TrialRecord) -> None:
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
            result = judged(result, record, self.definition.options.folds)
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
    rows = [
        {"trial": trial["number"]}
        | {name: joined_if_list(trial["params"].get(name)) for name in names}
        | {f"valid_{result['metric']}": trial["metric"]}
        | {name: trial[name] for name in ("spread", "state", "steps", "error")}
        for trial in result["trials"]
    ]
    return pa.Table.from_pylist(rows)


def _batch_script(folder: Path, definition: Definition) -> str:
    launching = definition.launching
    options = definition.options
    trial_nodes = launching.nodes or 1
    trial_world_size = definition.most_workers * trial_nodes
    nodes = options.allocation or trial_nodes
    gpus = launching.gpu_count * nodes
    if nodes < trial_nodes or 0 < gpus < trial_world_size:
        raise InputError("a trial would not fit the allocation. Raise --allocation or --gpus.")
    fitting = int(gpus / options.gpu_share) // trial_world_size if gpus else nodes // trial_nodes
    concurrent = options.concurrent or fitting
    workers_per_node = definition.most_workers * ceil(concurrent * trial_nodes / nodes)
    arguments = ["sweep", f"--config={absolute(folder / CONFIG_FILE)}", f"--out={absolute(folder)}"]
    return slurm.sbatch_script(arguments, replace(launching, nodes=nodes), workers_per_node, launching.gpus, PREAMBLE)


def _submit(folder: Path, definition: Definition) -> dict[str, Any]:
    script = _batch_script(folder, definition)
    if definition.launching.dry_run:
        return {"script": script}
    _check(folder, definition)
    if any(config.training.device == "gpu" for config in definition.corners):
        require_gpu_build()
    slurm.check(script)
    with new_folder(folder, definition.record):
        definition.record(folder).save(folder)
        values = asdict(definition.preparing) | definition.base | asdict(definition.options)
        values |= asdict(definition.tracking)
        values |= {name: getattr(definition.launching, name) for name in FORWARDED_OPTIONS}
        write_config(folder / CONFIG_FILE, {"source": definition.sources} | values)
    return submit(folder, script)


def _take_part(folder: Path, definition: Definition) -> dict[str, Any] | None:
    """Run this node of the batch job. Only the first node has a result."""
    member = membership()
    env = os.environ
    # Every node's address counts, since the first node may resolve its own name to loopback.
    one_machine = not member or all(map(is_loopback, slurm.node_addresses()))
    allocation = allocation_environment(env[TOKEN], one_machine)
    cpus = int(env["SLURM_CPUS_PER_TASK"])
    address_file = folder / f".t2g-address_file-{env['SLURM_JOB_ID']}-{env.get('SLURM_RESTART_COUNT', 0)}"
    seconds = definition.launching.wait_seconds
    if member and member.rank:
        _await("the first node's Ray", address_file.exists, seconds)
        with ignoring_signals(), joined(address_file.read_text(), cpus, allocation) as is_alive:
            wait_until(lambda: not (address_file.exists() and is_alive()), pause=1)
        return None
    with connected(None, cpus, allocation):
        import ray

        try:
            with replacing(address_file) as partial:
                partial.write_text(ray.get_runtime_context().gcs_address)
            _await("the other nodes", lambda: not member or len(ray.nodes()) >= member.nodes, seconds)
            return Driver(folder, definition, private=True).run()
        finally:
            remove(address_file)


def _await(what: str, has_appeared: Callable[[], bool], seconds: float) -> None:
    if not wait_until(has_appeared, seconds, pause=0.5):
        raise JobFailed(f"{what} did not appear within --wait-minutes.")
