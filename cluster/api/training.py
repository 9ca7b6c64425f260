"""`train`, `resume` and `sweep`. Each takes its command's flags as keywords. See docs/python.md."""

from pathlib import Path
from typing import Any

from cluster.api.calls import Place, RunFolder, Source, Values, calling, out_of, sources_of
from cluster.api.results import Run, Sweep
from cluster.core.options import ResumeOptions
from cluster.core.run_folder import RUN_FILE
from cluster.core.settings import build
from cluster.families.registry import warn_of_ignored
from cluster.jobs import submission
from cluster.jobs import training as job
from cluster.launchers.choice import launched
from cluster.launchers.local import Launcher
from cluster.launchers.options import LaunchOptions
from cluster.runs.configuration import Configuration
from cluster.runs.inheritance import with_inherited
from cluster.runs.tracking import TrackingOptions, tracked
from data_pipeline.core.warning import warn
from data_pipeline.storage.locations import location
from t2g.devices.wheels import require_gpu_build


def train(source: Source = None, *, out: Place | None = None, **options: Any) -> Run:
    """Train on a dataset folder, on files or on a data frame, and keep the best model in the new folder `out`.

    >>> cluster.train(frame, target="clicked", workers=2, out="run").test.auc
    """
    with calling("train", options, source=source, out=out) as call:
        sources_of(call.values)  # a missing source is the first thing to say
        call.values = with_inherited(call.values)
        with call.frames_kept_in(out_of(call.values)):
            return call.result(Run, _train(call.values))


def resume(run: RunFolder, **options: Any) -> Run:
    """Resume a run from its newest checkpoint, or train a finished run further."""
    with calling("resume", options, run=run) as call:
        return call.result(Run, _resume(location(call.values.pop("run")), call.values))


def sweep(source: Source = None, *, out: Place | None = None, **options: Any) -> Sweep:
    """Try many settings under Ray Tune, and keep the best run. The same call again resumes the sweep.

    >>> cluster.sweep(frame, target="clicked", grid={"lambda1": [0, 0.01]}, out="sweep").best
    """
    with calling("sweep", options, source=source, out=out) as call:
        sources_of(call.values)
        call.values = with_inherited(call.values)
        with call.frames_kept_in(out_of(call.values)):
            return call.result(Sweep, _sweep(call.values))


def launch_options(values: Values, kind: type[LaunchOptions] = LaunchOptions) -> LaunchOptions:
    options = build(kind, values)
    options.warn_of_unused()
    options.apply_gpus(values)
    return options


def _check_gpus(config: Configuration, values: Values, launching: LaunchOptions) -> None:
    """What can be told before a job starts. A batch job runs this very Python, perhaps after hours in the queue."""
    if not config.family.uses_gpus and values.get("device") == "gpu":
        warn(f"--model {config.model.model} trains on CPUs, so the GPUs stay idle.")
    if config.training.device == "gpu" and launching.launcher == "slurm" and not launching.dry_run:
        require_gpu_build()


def _train(values: Values) -> dict[str, Any] | None:
    launching = launch_options(values)
    config = Configuration.of(sources_of(values), values)
    out = out_of(values)
    tracking = build(TrackingOptions, values)
    warn_of_ignored([config.model.model], values)
    _check_gpus(config, values, launching)
    config.family.require_model(config.model.model)
    if launching.launcher == "slurm":
        return submission.submit_training(out, config, launching, tracking)

    def work(launcher: Launcher) -> dict[str, Any]:
        again = launcher.restarted and (out / RUN_FILE).exists()
        with tracked(out, tracking):
            return job.resume(out, {}, launcher) if again else job.train(out, config, launcher)

    return launched(launching, out, config.training.workers, work)


def _resume(run: Path, values: Values) -> dict[str, Any] | None:
    values.pop("model", None)  # it allows an import, and changes nothing of the run
    launching = launch_options(values)
    workers = build(ResumeOptions, values).workers
    tracking = build(TrackingOptions, values)
    if launching.launcher != "local":
        config = Configuration.load(run).changed(values)
        workers = config.training.workers
        _check_gpus(config, values, launching)
        config.family.require_model(config.model.model)
    if launching.launcher == "slurm":
        return submission.submit_resumption(run, values, launching, tracking)

    def work(launcher: Launcher) -> dict[str, Any]:
        with tracked(run, tracking):
            return job.resume(run, values, launcher)

    return launched(launching, run, workers, work)


def _sweep(values: Values) -> dict[str, Any] | None:
    from cluster.sweeps import allocation, driver
    from cluster.sweeps.definition import Definition

    out = out_of(values)
    definition = Definition(sources_of(values), values)
    if definition.launching.launcher == "slurm":
        return allocation.submit_sweep(out, definition)
    return allocation.take_part(out, definition) if allocation.in_allocation() else driver.sweep(out, definition)
