"""A training job from outside: prepare if need be, start the workers, and record how they ended."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from secrets import token_hex
from typing import Any

from cluster.core.outcomes import JobFailed, JobStopped, Outcome, outcome_of
from cluster.core.run_folder import DATASET_FOLDER, RunRecord
from cluster.launchers.local import Launcher
from cluster.launchers.plan import Layout, Plan
from cluster.report.summaries import dataset_facts, describe_dataset
from cluster.runs.configuration import Configuration
from cluster.runs.opening import Run, new_run, old_run
from data_pipeline.core.options import PrepareOptions
from data_pipeline.core.progress import log
from data_pipeline.dataset.folder import Dataset, is_dataset
from data_pipeline.preparation.journal import Spread
from data_pipeline.storage.locations import absolute


def train(out: Path, config: Configuration, launcher: Launcher) -> dict[str, Any]:
    """Train on a dataset folder, or on sources that are first prepared inside the run folder. Returns its record."""
    layout = launcher.layout(config.training)
    with new_run(out, config, layout.gpus) as run:
        return _run_job(run, layout, launcher)


def resume(folder: Path, changes: Mapping[str, Any], launcher: Launcher) -> dict[str, Any]:
    with old_run(folder, changes) as run:
        if run.record.state == "finished":
            return run.finished_already()
        run.config.family.require_model(run.config.model.model)
        return _run_job(run, launcher.layout(run.config.training), launcher)


def _run_job(run: Run, layout: Layout, launcher: Launcher) -> dict[str, Any]:
    job = token_hex(8)
    run.record.state = "running"
    run.record.error = None
    run.record.job = job
    run.record.nodes = layout.nodes
    run.record.workers = layout.workers
    run.record.device = layout.device
    run.save()

    def plan(dataset: Path) -> Plan:
        return Plan(
            **asdict(layout),
            run=absolute(run.folder),
            job=job,
            wait_seconds=launcher.options.wait_seconds,
            heartbeat_timeout=launcher.options.heartbeat_timeout,
            dataset=absolute(dataset),
            model=asdict(run.config.model),
            training=asdict(run.config.training),
        )

    try:
        if not run.dataset:
            launcher.get_ready(plan(run.folder / DATASET_FOLDER))
        dataset = run.dataset or _prepare(run, layout, launcher)
        launcher.run(plan(dataset.folder)).raise_for_status()
    except (Exception, JobStopped) as error:
        record = _record_end(run, outcome_of(error))
        if isinstance(error, JobFailed | JobStopped):
            error.result = record.result(run.folder)
        raise
    return RunRecord.load(run.folder).result(run.folder)


def _record_end(run: Run, outcome: Outcome) -> RunRecord:
    """Mark the run as failed or stopped. The record is read again, since the workers have written to it."""
    record = run.record
    with suppress(OSError):  # a full disk must not hide the first error
        record = RunRecord.load(run.folder)
        record.state = "failed" if outcome.failed else "stopped"
        record.error = outcome.message if outcome.failed else None
        record.save(run.folder)
    return record


def prepare_once(sources: Sequence[str], folder: Path, options: PrepareOptions, spread: Spread) -> bool:
    """Prepare a dataset, unless an earlier job has done so. Returns whether it is new."""
    from data_pipeline.preparation.pipeline import prepare

    if is_dataset(folder):
        return False
    prepare(sources, folder, options, spread)
    return True


def _prepare(run: Run, layout: Layout, launcher: Launcher) -> Dataset:
    folder = run.folder / DATASET_FOLDER
    prepare_once(run.config.sources, folder, run.config.preparing, launcher.spread)
    dataset = Dataset(folder, run.config.training)
    run.use(dataset, layout.gpus)
    run.save()
    log.info(describe_dataset(dataset_facts(dataset)))
    return dataset
