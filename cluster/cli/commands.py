"""The commands: what each takes, does and prints. Heavy libraries load only inside the one that runs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cluster.core.options import (
    DemoOptions,
    EvaluateOptions,
    ExplainOptions,
    GenerateOptions,
    PredictOptions,
    ResumeOptions,
    TrainOptions,
)
from cluster.core.run_folder import RUN_FILE
from cluster.core.settings import build, parse_value
from cluster.doctor.options import DoctorLaunchOptions, DoctorOptions
from cluster.doctor.report import describe_checks
from cluster.families.registry import OPTION_GROUPS, ModelChoice, warn_of_ignored
from cluster.jobs import submission
from cluster.jobs import training as job
from cluster.launchers.choice import launched
from cluster.launchers.local import Launcher
from cluster.launchers.options import LaunchOptions
from cluster.report import summaries
from cluster.runs.configuration import Configuration
from cluster.runs.description import describe_demo, describe_explanation, describe_run
from cluster.runs.status import status
from cluster.runs.tracking import TrackingOptions, track
from cluster.sweep.options import SweepOptions
from cluster.sweep.table import describe_sweep
from data_pipeline.core.errors import InputError, suggestion
from data_pipeline.core.options import Options, PrepareOptions, ReadOptions
from data_pipeline.core.warning import warn
from data_pipeline.dataset.folder import Dataset
from data_pipeline.storage.locations import location
from data_pipeline.synthetic import KINDS, generate
from t2g.devices.wheels import require_gpu_build

Values = dict[str, Any]


@dataclass(frozen=True)
class Argument:
    """A positional argument, or the value of --out."""

    name: str
    help: str
    many: bool = False


@dataclass(frozen=True)
class Command:
    """What a command takes, the function that does it, and the one that puts its result into words."""

    help: str
    run: Callable[[Values], dict[str, Any] | None]
    describe: Callable[[dict[str, Any]], str]
    groups: dict[str, type[Options]]
    positionals: dict[str, Argument] = field(default_factory=dict)
    out: Argument | None = None
    examples: tuple[str, ...] = ()
    main_options: tuple[str, ...] = ()
    """The fields that `--help` lists first."""

    def usage(self, name: str) -> str:
        positionals = [argument.name + "..." * argument.many for argument in self.positionals.values()]
        out = [f"--out {self.out.name}"] if self.out else []
        return " ".join(["t2g", name, *positionals, *out, "[options]"])


def _out(values: Values) -> Path:
    if not values.get("out") or not isinstance(values["out"], str):
        raise InputError("name one place to write to, with --out.")
    return location(values["out"])


def _sources(values: Values) -> list[str]:
    if not (sources := values.get("source")):
        raise InputError("name a source: a file, a folder or a glob.")
    return [sources] if isinstance(sources, str) else sources


def _demo(values: Values) -> dict[str, Any]:
    from cluster.cli.demo import demo

    return demo(_out(values) if "out" in values else None, build(DemoOptions, values))


def _generate(values: Values) -> dict[str, Any]:
    name, options, out = values["kind"], build(GenerateOptions, values), _out(values)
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


def _prepare(values: Values) -> dict[str, Any] | None:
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


def _train(values: Values) -> dict[str, Any] | None:
    launching = _launching(values)
    config, out, tracking = Configuration.of(_sources(values), values), _out(values), build(TrackingOptions, values)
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


def _resume(values: Values) -> dict[str, Any] | None:
    launching, run, workers = _launching(values), location(values["run"]), build(ResumeOptions, values).workers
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


def _sweep(values: Values) -> dict[str, Any] | None:
    from cluster.sweep import allocation, driver
    from cluster.sweep.definition import Definition

    launching = build(LaunchOptions, values)
    launching.warn_of_unused(besides=("cpus_per_worker", "max_restarts"))
    launching.apply_gpus(values, sets_workers=False)
    asked = _out(values), Definition(_sources(values), values), launching, build(TrackingOptions, values)
    if launching.launcher == "slurm":
        return allocation.submit_sweep(*asked)
    return allocation.take_part(*asked) if allocation.in_allocation() else driver.sweep(*asked)


def _doctor(values: Values) -> dict[str, Any] | None:
    from cluster.doctor.examination import doctor

    launching = _launching(values, DoctorLaunchOptions)
    folder = _out(values) if "out" in values else Path()
    as_json = parse_value("json", bool, values.get("json", False))
    return doctor(folder, build(DoctorOptions, values), launching, as_json)


def _evaluate(values: Values) -> dict[str, Any]:
    from cluster.inference.evaluation import evaluate

    options = build(ReadOptions, values), build(EvaluateOptions, values)
    return evaluate(location(values["run"]), values.get("tables", []), *options)


def _predict(values: Values) -> dict[str, Any]:
    from cluster.inference.prediction import predict

    out, options = _out(values), (build(ReadOptions, values), build(PredictOptions, values))
    return {"out": str(out), "rows": predict(location(values["run"]), values.get("tables", []), out, *options)}


def _explain(values: Values) -> dict[str, Any]:
    options = build(ExplainOptions, values)
    from cluster.inference.explanation import explain

    return explain(location(values["run"]), options, build(ReadOptions, values))


def _export(values: Values) -> dict[str, Any]:
    out = _out(values)
    from cluster.inference.export import export

    return export(location(values["run"]), out)


_RUN = Argument("RUN", "a run folder")
_TABLES = "CSV, TSV, Parquet or Arrow files, folders or globs"
_TRAINING: dict[str, type[Options]] = {
    "model": ModelChoice,
    "training": TrainOptions,
    "launching": LaunchOptions,
    **OPTION_GROUPS,
    "logging": TrackingOptions,
    "reading": ReadOptions,
    "preparing": PrepareOptions,
}
COMMANDS = {
    "demo": Command(
        "generate click logs, train on them with 2 workers, predict new rows, and write the report",
        _demo,
        describe_demo,
        {"demo": DemoOptions},
        out=Argument("DIR", "a new folder (default: t2g-demo, numbered if that is taken)"),
    ),
    "generate": Command(
        "write a table with known interactions",
        _generate,
        summaries.describe_generated,
        {"table": GenerateOptions},
        {"kind": Argument("KIND", ", ".join(KINDS))},
        Argument("FILE", "a new .csv, .tsv, .parquet or .arrow file; clicks in a .txt file get Criteo's layout"),
    ),
    "prepare": Command(
        "turn a table, or a log of users and items, into a dataset folder",
        _prepare,
        summaries.describe_dataset,
        {"reading": ReadOptions, "preparing": PrepareOptions, "launching": LaunchOptions},
        {"source": Argument("SOURCE", _TABLES, many=True)},
        Argument("DATASET", "a new or empty folder, or one whose preparation was interrupted"),
    ),
    "train": Command(
        "train a model, score it on the test rows, and keep it in a run folder",
        _train,
        describe_run,
        _TRAINING,
        {"source": Argument("DATASET_OR_SOURCE", f"a dataset folder, or {_TABLES}", many=True)},
        Argument("RUN", "a new or empty folder"),
        examples=(
            "t2g train clicks.csv --target clicked --out run",
            "t2g train train.txt --format criteo --gpus 8 --out run",
            "t2g train dataset/ --launcher slurm --nodes 4 --gpus 8 --out run",
            "t2g train genes.csv --target sick --model group-fhim --groups sets.gmt --out run",
            "t2g train ratings.csv --user user --item film --model fism --out run",
        ),
        main_options=(
            *("target", "ignore", "categorical", "time_column", "model"),
            *("workers", "gpus", "launcher", "nodes", "epochs", "batch_size", "seed"),
        ),
    ),
    "resume": Command(
        "resume a run from its newest checkpoint, or train a finished run further",
        _resume,
        describe_run,
        {
            "changes (by default, as in the run's last job)": ResumeOptions,
            "launching": LaunchOptions,
            "logging": TrackingOptions,
        },
        {"run": _RUN},
    ),
    "status": Command(
        "tell whether a run's or a sweep's job is alive, and how far it has come",
        lambda values: status(location(values["run"])),
        lambda result: describe_sweep(result) if "trials" in result else describe_run(result),
        {},
        {"run": Argument("RUN", "a run folder, or a sweep folder")},
    ),
    "evaluate": Command(
        "score a run on its test rows, or on other labelled rows",
        _evaluate,
        summaries.describe_scores,
        {"scoring": EvaluateOptions, "reading": ReadOptions},
        {
            "run": _RUN,
            "tables": Argument("SOURCE", f"{_TABLES}; or the run's moved dataset", many=True),
        },
    ),
    "predict": Command(
        "write a prediction for each row of a table, or the best items for each user",
        _predict,
        summaries.describe_predictions,
        {"predicting": PredictOptions, "reading": ReadOptions},
        {"run": _RUN, "tables": Argument("SOURCE", f"{_TABLES}; --top needs none", many=True)},
        Argument("FILE", "a new .csv or .parquet file"),
    ),
    "explain": Command(
        "rank and test the pairs of columns that interact, and write RUN/report.html",
        _explain,
        describe_explanation,
        {"explaining": ExplainOptions, "reading the file of names": ReadOptions},
        {"run": _RUN},
    ),
    "sweep": Command(
        "try many settings under Ray Tune, and keep the best run; the same command again resumes it",
        _sweep,
        describe_sweep,
        {"searching": SweepOptions} | _TRAINING,
        {"source": Argument("DATASET_OR_SOURCE", f"a dataset folder, or {_TABLES}", many=True)},
        Argument("SWEEP", "a new or empty folder, or that of the sweep to resume"),
    ),
    "export": Command(
        "write the model as ONNX, with its encoder and a script that scores raw rows",
        _export,
        lambda written: f"{', '.join(written['files'])} in {written['out']}",
        {},
        {"run": _RUN},
        Argument("DIR", "a new or empty folder"),
    ),
    "doctor": Command(
        "tell within a minute whether a job with these flags would run, and what to mend if not",
        _doctor,
        describe_checks,
        {"the job": DoctorOptions, "launching": DoctorLaunchOptions},
        out=Argument("DIR", "where the runs will go, which all nodes must share (default: the working directory)"),
    ),
}
