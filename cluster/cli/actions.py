"""What each command does with its values. Heavy libraries load only inside the one that runs."""

from pathlib import Path
from typing import Any

from cluster.core.options import (
    DemoOptions,
    EvaluateOptions,
    ExplainOptions,
    GenerateOptions,
    PredictOptions,
    ResumeOptions,
)
from cluster.core.run_folder import RUN_FILE
from cluster.core.settings import build, parse_value
from cluster.doctor.options import DoctorLaunchOptions, DoctorOptions
from cluster.families.registry import warn_of_ignored
from cluster.jobs import submission
from cluster.jobs import training as job
from cluster.launchers.choice import launched
from cluster.launchers.local import Launcher
from cluster.launchers.options import LaunchOptions
from cluster.report import summaries
from cluster.runs.configuration import Configuration
from cluster.runs.status import status
from cluster.runs.tracking import TrackingOptions, track
from data_pipeline.core.errors import InputError, suggestion
from data_pipeline.core.options import PrepareOptions, ReadOptions
from data_pipeline.core.warning import warn
from data_pipeline.dataset.folder import Dataset
from data_pipeline.storage.locations import location
from data_pipeline.synthetic import KINDS, generate
from t2g.devices.wheels import require_gpu_build

Values = dict[str, Any]


def _out(values: Values) -> Path:
    if not values.get("out") or not isinstance(values["out"], str):
        raise InputError("name one place to write to, with --out.")
    return location(values["out"])


def _sources(values: Values) -> list[str]:
    sources = values.get("source")
    if not sources:
        raise InputError("name a source: a file, a folder or a glob.")
    return [sources] if isinstance(sources, str) else sources


def run_demo(values: Values) -> dict[str, Any]:
    from cluster.cli.demo import demo

    return demo(_out(values) if "out" in values else None, build(DemoOptions, values))


def run_generate(values: Values) -> dict[str, Any]:
    name = values["kind"]
    options = build(GenerateOptions, values)
    out = _out(values)
    if name not in KINDS:
        raise InputError(f"there is no kind of table {name!r}. {suggestion(name, KINDS)}")
    generate(name, options.rows, out, options.seed)
    return {"out": str(out), "rows": options.rows, "target": KINDS[name].target, "pairs": KINDS[name].pairs}


def _launching(values: Values, kind: type[LaunchOptions] = LaunchOptions) -> LaunchOptions:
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


def run_prepare(values: Values) -> dict[str, Any] | None:
    from data_pipeline.preparation.pipeline import prepare

    sources = _sources(values)
    out = _out(values)
    preparing = build(PrepareOptions, values)
    launching = _launching(values)
    if launching.gpu_count:
        warn("--gpus has no effect on prepare.")
    if launching.launcher == "slurm":
        return submission.submit_preparation(sources, out, preparing, launching)

    def work(launcher: Launcher) -> dict[str, Any]:
        prepare(sources, out, preparing, launcher.spread)
        return summaries.dataset_facts(Dataset(out))

    return launched(launching, out, 1, work)


def run_train(values: Values) -> dict[str, Any] | None:
    launching = _launching(values)
    config = Configuration.of(_sources(values), values)
    out = _out(values)
    tracking = build(TrackingOptions, values)
    warn_of_ignored([config.model.model], values)
    _check_gpus(config, values, launching)
    if launching.launcher == "slurm":
        return submission.submit_training(out, config, launching, tracking)

    def work(launcher: Launcher) -> dict[str, Any]:
        again = launcher.restarted and (out / RUN_FILE).exists()
        result = job.resume(out, {}, launcher) if again else job.train(out, config, launcher)
        track(out, tracking)
        return result

    return launched(launching, out, config.training.workers, work)


def run_resume(values: Values) -> dict[str, Any] | None:
    launching = _launching(values)
    run = location(values["run"])
    workers = build(ResumeOptions, values).workers
    tracking = build(TrackingOptions, values)
    if launching.launcher != "local":
        config = Configuration.load(run).changed(values)
        workers = config.training.workers
        _check_gpus(config, values, launching)
    if launching.launcher == "slurm":
        return submission.submit_resumption(run, values, launching, tracking)

    def work(launcher: Launcher) -> dict[str, Any]:
        result = job.resume(run, values, launcher)
        track(run, tracking)
        return result

    return launched(launching, run, workers, work)


def run_sweep(values: Values) -> dict[str, Any] | None:
    from cluster.sweep import allocation, driver
    from cluster.sweep.definition import Definition

    launching = build(LaunchOptions, values)
    launching.warn_of_unused(besides=("cpus_per_worker", "max_restarts"))
    launching.apply_gpus(values, sets_workers=False)
    asked = _out(values), Definition(_sources(values), values), launching, build(TrackingOptions, values)
    if launching.launcher == "slurm":
        return allocation.submit_sweep(*asked)
    return allocation.take_part(*asked) if allocation.in_allocation() else driver.sweep(*asked)


def run_doctor(values: Values) -> dict[str, Any] | None:
    from cluster.doctor.examination import doctor

    launching = _launching(values, DoctorLaunchOptions)
    folder = _out(values) if "out" in values else Path()
    as_json = parse_value("json", bool, values.get("json", False))
    return doctor(folder, build(DoctorOptions, values), launching, as_json)


def run_evaluate(values: Values) -> dict[str, Any]:
    from cluster.inference.evaluation import evaluate

    reading = build(ReadOptions, values)
    options = build(EvaluateOptions, values)
    return evaluate(location(values["run"]), values.get("tables", []), reading, options)


def run_predict(values: Values) -> dict[str, Any]:
    from cluster.inference.prediction import predict

    out = _out(values)
    reading = build(ReadOptions, values)
    options = build(PredictOptions, values)
    rows = predict(location(values["run"]), values.get("tables", []), out, reading, options)
    return {"out": str(out), "rows": rows}


def run_explain(values: Values) -> dict[str, Any]:
    options = build(ExplainOptions, values)
    from cluster.inference.explanation import explain

    return explain(location(values["run"]), options, build(ReadOptions, values))


def run_export(values: Values) -> dict[str, Any]:
    out = _out(values)
    from cluster.inference.export import export

    return export(location(values["run"]), out)


def run_status(values: Values) -> dict[str, Any]:
    return status(location(values["run"]))
