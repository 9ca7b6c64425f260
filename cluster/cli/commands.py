"""The table of commands: what each takes, and how its result is put into words."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from cluster.cli import actions
from cluster.core.options import (
    DemoOptions,
    EvaluateOptions,
    ExplainOptions,
    GenerateOptions,
    PredictOptions,
    ResumeOptions,
    TrainOptions,
)
from cluster.doctor.options import DoctorLaunchOptions, DoctorOptions
from cluster.doctor.report import describe_checks
from cluster.families.registry import OPTION_GROUPS, ModelChoice
from cluster.launchers.options import LaunchOptions
from cluster.report import summaries
from cluster.runs.description import describe_demo, describe_explanation, describe_run
from cluster.runs.tracking import TrackingOptions
from cluster.sweep.options import SweepOptions
from cluster.sweep.table import describe_sweep
from data_pipeline.core.options import Options, PrepareOptions, ReadOptions
from data_pipeline.synthetic import KINDS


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
    run: Callable[[actions.Values], dict[str, Any] | None]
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
        actions.run_demo,
        describe_demo,
        {"demo": DemoOptions},
        out=Argument("DIR", "a new folder (default: t2g-demo, numbered if that is taken)"),
    ),
    "generate": Command(
        "write a table with known interactions",
        actions.run_generate,
        summaries.describe_generated,
        {"table": GenerateOptions},
        {"kind": Argument("KIND", ", ".join(KINDS))},
        Argument("FILE", "a new .csv, .tsv, .parquet or .arrow file; clicks in a .txt file get Criteo's layout"),
    ),
    "prepare": Command(
        "turn a table, or a log of users and items, into a dataset folder",
        actions.run_prepare,
        summaries.describe_dataset,
        {"reading": ReadOptions, "preparing": PrepareOptions, "launching": LaunchOptions},
        {"source": Argument("SOURCE", _TABLES, many=True)},
        Argument("DATASET", "a new or empty folder, or one whose preparation was interrupted"),
    ),
    "train": Command(
        "train a model, score it on the test rows, and keep it in a run folder",
        actions.run_train,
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
        actions.run_resume,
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
        actions.run_status,
        lambda result: describe_sweep(result) if "trials" in result else describe_run(result),
        {},
        {"run": Argument("RUN", "a run folder, or a sweep folder")},
    ),
    "evaluate": Command(
        "score a run on its test rows, or on other labelled rows",
        actions.run_evaluate,
        summaries.describe_scores,
        {"scoring": EvaluateOptions, "reading": ReadOptions},
        {
            "run": _RUN,
            "tables": Argument("SOURCE", f"{_TABLES}; or the run's moved dataset", many=True),
        },
    ),
    "predict": Command(
        "write a prediction for each row of a table, or the best items for each user",
        actions.run_predict,
        summaries.describe_predictions,
        {"predicting": PredictOptions, "reading": ReadOptions},
        {"run": _RUN, "tables": Argument("SOURCE", f"{_TABLES}; --top needs none", many=True)},
        Argument("FILE", "a new .csv or .parquet file"),
    ),
    "explain": Command(
        "rank and test the pairs of columns that interact, and write RUN/report.html",
        actions.run_explain,
        describe_explanation,
        {"explaining": ExplainOptions, "reading the file of names": ReadOptions},
        {"run": _RUN},
    ),
    "sweep": Command(
        "try many settings under Ray Tune, and keep the best run; the same command again resumes it",
        actions.run_sweep,
        describe_sweep,
        {"searching": SweepOptions} | _TRAINING,
        {"source": Argument("DATASET_OR_SOURCE", f"a dataset folder, or {_TABLES}", many=True)},
        Argument("SWEEP", "a new or empty folder, or that of the sweep to resume"),
    ),
    "export": Command(
        "write the model as ONNX, with its encoder and a script that scores raw rows",
        actions.run_export,
        lambda written: f"{', '.join(written['files'])} in {written['out']}",
        {},
        {"run": _RUN},
        Argument("DIR", "a new or empty folder"),
    ),
    "doctor": Command(
        "tell within a minute whether a job with these flags would run, and what to mend if not",
        actions.run_doctor,
        describe_checks,
        {"the job": DoctorOptions, "launching": DoctorLaunchOptions},
        out=Argument("DIR", "where the runs will go, which all nodes must share (default: the working directory)"),
    ),
}
