"""Start a command's job: at once under its launcher, or as a SLURM batch job, after the checks that can be made now."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from cluster.core.run_folder import RUN_FILE, SCRIPT_FILE, SUBMISSION_FILE
from cluster.core.settings import as_flags
from cluster.jobs.training import resume, train
from cluster.launchers import slurm
from cluster.launchers.choice import launched
from cluster.launchers.local import Launcher
from cluster.launchers.options import LaunchOptions
from cluster.report.summaries import dataset_facts
from cluster.runs.configuration import Configuration, with_absolute_paths
from cluster.runs.opening import Run, new_run, old_run
from cluster.runs.status import SUBMISSION_VERSION, status
from cluster.runs.tracking import TrackingOptions, tracked
from data_pipeline.core.errors import InputError
from data_pipeline.core.options import PrepareOptions
from data_pipeline.dataset.folder import Dataset
from data_pipeline.storage.atomic import replacing, write_record
from data_pipeline.storage.locations import absolute
from t2g.own_models import is_own_model


def start_training(
    out: Path, config: Configuration, options: LaunchOptions, tracking: TrackingOptions
) -> dict[str, Any] | None:
    def work(launcher: Launcher) -> dict[str, Any]:
        again = launcher.restarted and (out / RUN_FILE).exists()
        with tracked(out, tracking):
            return resume(out, {}, launcher) if again else train(out, config, launcher)

    if options.launcher != "slurm":
        return launched(options, out, config.training.workers, work)
    script = _script(out, config, options, tracking)
    if options.dry_run:
        return {"script": script}
    if not config.names_a_dataset():
        from data_pipeline.preparation.pipeline import check_sources

        check_sources(config.sources, out, config.preparing)
    slurm.check(script)
    training = config.training
    on_gpus = training.device != "cpu" and slurm.gpu_request(options, training.workers, training.device)
    gpus = (options.nodes or 1) * training.workers if on_gpus else 0
    with new_run(out, config, gpus) as run:
        _queue(run, script, options)
    return submit(out, script)


def start_resumption(
    folder: Path, changes: Mapping[str, Any], workers: int, options: LaunchOptions, tracking: TrackingOptions
) -> dict[str, Any] | None:
    """Resume a run with the options that `changes` gives. workers: those that a private Ray cluster has to hold."""

    def work(launcher: Launcher) -> dict[str, Any]:
        with tracked(folder, tracking):
            return resume(folder, changes, launcher)

    if options.launcher != "slurm":
        return launched(options, folder, workers, work)
    script = _script(folder, Configuration.load(folder).changed(changes), options, tracking)
    if options.dry_run:
        return {"script": script}
    slurm.check(script)
    with old_run(folder, changes) as run:
        if run.record.state == "finished":
            return run.finished_already()
        _queue(run, script, options)
    return submit(folder, script)


def start_preparation(
    sources: Sequence[str], out: Path, preparing: PrepareOptions, options: LaunchOptions
) -> dict[str, Any] | None:
    from data_pipeline.preparation.journal import refuse_unless_unfinished
    from data_pipeline.preparation.pipeline import check_sources, prepare

    def work(launcher: Launcher) -> dict[str, Any]:
        prepare(sources, out, preparing, launcher.spread)
        return dataset_facts(Dataset(out))

    if options.launcher != "slurm":
        return launched(options, out, 1, work)
    if (options.nodes or 1) > 1:
        raise InputError("under SLURM, prepare takes one node. To spread it over several, use --launcher ray.")
    values = asdict(with_absolute_paths(preparing))
    given = {spec.name: values[spec.name] for spec in fields(preparing) if values[spec.name] != spec.default}
    arguments = ["prepare", *map(absolute, sources), f"--out={absolute(out)}", *as_flags(PrepareOptions, given)]
    script = slurm.sbatch_script(arguments, options, nodes=1, workers=1, gpus=None)
    if options.dry_run:
        return {"script": script}
    check_sources(sources, out, preparing)
    refuse_unless_unfinished(out)
    slurm.check(script)
    return {"dataset": str(out), **slurm.submit(script)}


def _script(run: Path, config: Configuration, options: LaunchOptions, tracking: TrackingOptions) -> str:
    training = config.training
    gpus = slurm.gpu_request(options, training.workers, training.device)
    arguments = ["resume", absolute(run), *options.timeout_flags()]
    if is_own_model(config.model.model):
        arguments.append(f"--model={config.model.model}")
    arguments += as_flags(TrackingOptions, {name: value for name, value in asdict(tracking).items() if value})
    return slurm.sbatch_script(arguments, options, options.nodes or 1, training.workers, gpus)


def _queue(run: Run, script: str, options: LaunchOptions) -> None:
    run.record.state = "running"
    run.record.error = None
    run.record.job = None
    run.record.nodes = options.nodes or 1
    run.record.workers = run.config.training.workers
    run.save()
    write_script(run.folder, script)


def write_script(folder: Path, script: str) -> None:
    with replacing(folder / SCRIPT_FILE) as partial:
        partial.write_text(script, errors="surrogateescape")


def submit(run: Path, script: str) -> dict[str, Any]:
    """Submit the script. Call this once the folder's lock is released, since the job may start at once."""
    submission = slurm.submit(script) | {"run": absolute(run)}
    write_record(run / SUBMISSION_FILE, "submission", SUBMISSION_VERSION, submission)
    return status(run)
