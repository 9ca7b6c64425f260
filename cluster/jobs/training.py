"""A training job from outside: prepare if need be, start the workers, and record how they ended."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from secrets import token_hex
from typing import Any

from cluster.core.outcomes import JobFailed, JobStopped, outcome_of
from cluster.core.run_folder import DATASET_FOLDER, RunRecord
from cluster.launchers.local import Launcher
from cluster.launchers.plan import Layout, Plan
from cluster.report.summaries import dataset_facts, describe_dataset
from cluster.runs.configuration import Configuration
from cluster.runs.opening import Run, new_run, old_run
from data_pipeline.core.progress import log
from data_pipeline.dataset.folder import Dataset, is_dataset
from data_pipeline.storage.locations import absolute


def train(out: Path, config: Configuration, launcher: Launcher) -> dict[str, Any]:
    """Train on a dataset folder, or on sources that are first prepared inside the run folder. Returns its record."""
    layout = launcher.layout(config.training)
    with new_run(out, config, layout.gpus) as run:
        return _carry_out(run, layout, launcher)


def resume(folder: Path, changes: Mapping[str, Any], launcher: Launcher) -> dict[str, Any]:
    with old_run(folder, changes) as run:
        if run.record.state == "finished":
            return run.finished_already()
        return _carry_out(run, launcher.layout(run.config.training), launcher)


def _carry_out(run: Run, layout: Layout, launcher: Launcher) -> dict[str, Any]:
    record, folder = run.record, run.folder
    record.state, record.error, record.job = "running", None, token_hex(8)
    record.nodes, record.workers, record.device = layout.nodes, layout.workers, layout.device
    run.save()
    try:
        dataset = run.dataset or _prepare(run, layout, launcher)
        options = {"model": asdict(run.config.model), "training": asdict(run.config.training)}
        places = {"run": absolute(folder), "dataset": absolute(dataset.folder), "job": record.job}
        everything: dict[str, Any] = asdict(layout) | options | places
        launcher.run(Plan(**everything, wait_seconds=60 * launcher.options.wait_minutes)).raise_for_status()
    except (Exception, JobStopped) as error:
        with suppress(OSError):  # a full disk must not hide the first error
            record = RunRecord.load(folder)
            outcome = outcome_of(error)
            record.state, record.error = ("failed", outcome.message) if outcome.failed else ("stopped", None)
            record.save(folder)
        if isinstance(error, JobFailed | JobStopped):
            error.result = record.result(folder)
        raise
    return RunRecord.load(folder).result(folder)


def _prepare(run: Run, layout: Layout, launcher: Launcher) -> Dataset:
    from data_pipeline.preparation.pipeline import prepare

    if not is_dataset(folder := run.folder / DATASET_FOLDER):
        prepare(run.config.sources, folder, run.config.preparing, launcher.spread)
    run.use(dataset := Dataset(folder, run.config.training), layout.gpus)
    run.save()
    log.info(describe_dataset(dataset_facts(dataset)))
    return dataset
