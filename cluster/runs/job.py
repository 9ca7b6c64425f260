"""A training job from outside: prepare if need be, then start the workers or submit them to SLURM."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from secrets import token_hex
from time import perf_counter
from typing import Any

from cluster.config import as_flags
from cluster.launch import slurm
from cluster.launch.launcher import Launcher, launched
from cluster.launch.plan import LaunchOptions, Layout, Plan
from cluster.outcomes import JobFailed, JobStopped, Outcome, outcome_of
from cluster.report.summaries import dataset_facts, describe_dataset
from cluster.run_folder import DATASET_FOLDER, RUN_FILE, SCRIPT_FILE, SUBMISSION_FILE, RunRecord
from cluster.runs.configuration import Configuration, names_a_dataset, with_absolute_paths
from cluster.runs.opening import HeldRun, new_run, old_run
from cluster.runs.status import SUBMISSION_VERSION, status
from cluster.runs.tracking import TrackingOptions, tracked
from data_pipeline.dataset.folder import Dataset, is_dataset
from data_pipeline.dataset.order import GPU_BATCH
from data_pipeline.errors import InputError
from data_pipeline.options import PrepareOptions
from data_pipeline.preparation.journal import Share, Spread, refuse_unless_unfinished
from data_pipeline.progress import log, warn
from data_pipeline.storage.atomic import replacing, write_record
from data_pipeline.storage.locations import absolute
from t2g.devices import require_gpu_build
from t2g.own_models import is_own_model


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


def _run_job(run: HeldRun, layout: Layout, launcher: Launcher) -> dict[str, Any]:
    started = perf_counter()
    job = token_hex(8)
    run.record.stages = {}
    run.record.device = layout.device
    run.begin(job, layout.nodes, layout.workers)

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
        dataset = run.dataset
        if not dataset:
            folder = run.folder / DATASET_FOLDER
            launcher.get_ready(plan(folder))
            with run.record.timing("prepare"):
                prepare_once(run.config.sources, folder, run.config.preparing, launcher.spread, launcher.share)
            dataset = Dataset(folder, run.config.training)
            run.use(dataset, layout.gpus)
            run.save()
            log.info(describe_dataset(dataset_facts(dataset)))
        _warn_of_idle_gpus(run.config, layout.gpus)
        launcher.run(plan(dataset.folder)).raise_for_status()
    except (Exception, JobStopped) as error:
        record = _record_end(run, outcome_of(error))
        if isinstance(error, JobFailed | JobStopped):
            error.result = record.result(run.folder)
        raise
    record = RunRecord.load(run.folder)
    record.add_time("other", max(0, perf_counter() - started - sum(record.stages.values())))
    record.save(run.folder)
    return record.result(run.folder)


def _warn_of_idle_gpus(config: Configuration, gpus: int) -> None:
    """A GPU with far fewer rows than GPU_BATCH takes as long for its step."""
    batch_size = config.training.batch_size
    if batch_size and 2 * (enough := -(-batch_size // GPU_BATCH)) <= gpus:
        warn(
            f"a step has {batch_size:,} rows, so {enough} GPU(s) would finish about as soon as {gpus}. "
            "A larger --batch-size would cost accuracy on a table of this size. Give the others a sweep."
        )


def _record_end(run: HeldRun, outcome: Outcome) -> RunRecord:
    """Mark the run as failed or stopped. The record is read again, since the workers have written to it."""
    record = run.record
    with suppress(OSError):  # a full disk must not hide the first error
        record = RunRecord.load(run.folder)
        record.state = "failed" if outcome.failed else "stopped"
        record.error = outcome.message if outcome.failed else None
        record.save(run.folder)
    return record


def prepare_once(
    sources: Sequence[str], folder: Path, options: PrepareOptions, spread: Spread, share: Share | None = None
) -> None:
    """Prepare a dataset, unless an earlier job has done so."""
    from data_pipeline.preparation.pipeline import prepare

    if not is_dataset(folder):
        prepare(sources, folder, options, spread, share)


def check_job(config: Configuration, asked_device: str, options: LaunchOptions) -> None:
    """Check the GPUs and the model. A batch job runs this very Python, perhaps after hours in the queue."""
    if not config.family.uses_gpus and asked_device == "gpu":
        log.warning(f"--model {config.model.model} trains on CPUs, so the GPUs stay idle.")
    if config.training.device == "gpu" and options.launcher == "slurm" and not options.dry_run:
        require_gpu_build()
    config.family.require_model(config.model.model)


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
    if not names_a_dataset(config.sources):
        from data_pipeline.preparation.pipeline import check_sources

        check_sources(config.sources, out, config.preparing)
    slurm.check(script)
    training = config.training
    on_gpus = training.device != "cpu" and slurm.gpu_request(options, training.workers, training.device)
    gpus = (options.nodes or 1) * training.workers if on_gpus else 0
    with new_run(out, config, gpus) as run:
        run.begin(None, options.nodes or 1, training.workers)
    waits_for = _submit_preparation(out, config, options) if gpus and not names_a_dataset(config.sources) else []
    return submit(out, script, *waits_for)


def _submit_preparation(run: Path, config: Configuration, options: LaunchOptions) -> list[str]:
    """Prepare in a job without GPUs. Returns the flags of sbatch by which the training job waits for that.

    Where SLURM refuses such a job, or it fails, the training job prepares the dataset itself, and reports any error.
    """
    cores = slurm.CORES_FOR_A_GPU * config.training.workers
    options = replace(options, nodes=1, cpus_per_worker=options.cpus_per_worker or cores)
    with suppress(InputError):
        if job := start_preparation(config.sources, run / DATASET_FOLDER, config.preparing, options):
            log.info(f"SLURM job {job['slurm_job']} prepares the dataset first, without GPUs.")
            return [f"--dependency=afterany:{job['slurm_job']}"]
    return []


def start_resumption(
    folder: Path, changes: Mapping[str, Any], options: LaunchOptions, tracking: TrackingOptions
) -> dict[str, Any] | None:
    def work(launcher: Launcher) -> dict[str, Any]:
        with tracked(folder, tracking):
            return resume(folder, changes, launcher)

    if options.launcher == "local":  # under torchrun or srun, only the first process may see the folder
        return launched(options, folder, 1, work)
    config = Configuration.load(folder).changed(changes)
    check_job(config, changes.get("device", "auto"), options)
    if options.launcher == "ray":
        return launched(options, folder, config.training.workers, work)
    script = _script(folder, config, options, tracking)
    if options.dry_run:
        return {"script": script}
    slurm.check(script)
    with old_run(folder, changes) as run:
        if run.record.state == "finished":
            return run.finished_already()
        run.begin(None, options.nodes or 1, config.training.workers)
    return submit(folder, script)


def start_preparation(
    sources: Sequence[str], out: Path, preparing: PrepareOptions, options: LaunchOptions
) -> dict[str, Any] | None:
    from data_pipeline.preparation.pipeline import check_sources, prepare

    def work(launcher: Launcher) -> dict[str, Any]:
        prepare(sources, out, preparing, launcher.spread, launcher.share)
        return dataset_facts(Dataset(out))

    if options.launcher != "slurm":
        return launched(options, out, 1, work)
    if (options.nodes or 1) > 1:
        raise InputError("under SLURM, prepare takes one node. To spread it over several, use --launcher ray.")
    flags = [f"--out={absolute(out)}", *as_flags(with_absolute_paths(preparing))]
    script = slurm.sbatch_script(["prepare", *map(absolute, sources), *flags], options, workers=1, gpus=None)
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
    arguments += as_flags(tracking)
    return slurm.sbatch_script(arguments, options, training.workers, gpus)


def submit(run: Path, script: str, *flags: str) -> dict[str, Any]:
    """Submit the script. Call this once the folder's lock is released, since the job may start at once."""
    with replacing(run / SCRIPT_FILE) as partial:
        partial.write_text(script, errors="surrogateescape")
    submission = slurm.submit(script, *flags) | {"run": absolute(run)}
    write_record(run / SUBMISSION_FILE, "submission", SUBMISSION_VERSION, submission)
    return status(run)
