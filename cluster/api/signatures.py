"""The table of commands, with the arguments and options of each. A flag is also a keyword and a YAML key."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

from cluster.config import read_config
from cluster.doctor.examination import DoctorLaunchOptions, DoctorOptions, describe_checks
from cluster.families.registry import OPTION_GROUPS, ModelChoice, family_of
from cluster.launch.plan import LaunchOptions
from cluster.options import (
    CompareOptions,
    DemoOptions,
    EvaluateOptions,
    ExplainOptions,
    GenerateOptions,
    OwnModelOptions,
    PredictOptions,
    ResumeOptions,
    SpreadOptions,
    TrainOptions,
)
from cluster.report import summaries
from cluster.report.summaries import describe_comparison
from cluster.runs.status import describe_run
from cluster.runs.tracking import TrackingOptions
from cluster.sweeps.leaderboard import describe_sweep
from cluster.sweeps.space import SweepOptions
from data_pipeline.options import DatasetOptions, Options, PrepareOptions, ReadOptions
from data_pipeline.storage.locations import location
from data_pipeline.synthetic import KINDS

Groups = dict[str, type[Options]]


@dataclass(frozen=True)
class Argument:
    """A positional argument, or the value of --out."""

    name: str
    help: str
    many: bool = False


@dataclass(frozen=True)
class Command:
    """What a command takes, and how its result is put into words. The function of the same name runs it."""

    help: str
    describe: Callable[[dict[str, Any]], str]
    groups: Groups
    """The command's option dataclasses, by their headings in `--help`."""
    positionals: dict[str, Argument] = field(default_factory=dict)
    out: Argument | None = None
    examples: tuple[str, ...] = ()
    main_options: tuple[str, ...] = ()
    """The fields that `--help` lists first."""

    def usage(self, name: str) -> str:
        positionals = [argument.name + "..." * argument.many for argument in self.positionals.values()]
        out = [f"--out {self.out.name}"] if self.out else []
        return " ".join(["t2g", name, *positionals, *out, "[options]"])


def _describe_explanation(explanation: dict[str, Any]) -> str:
    return family_of(explanation["model"]).describe_explanation(explanation)


def _describe_demo(demo: dict[str, Any]) -> str:
    lines = [
        describe_run(demo),
        f"predictions for new rows in {demo['predictions']}",
        f"planted pairs: {summaries.describe_pairs(demo['planted'])}",
        _describe_explanation(demo),
    ]
    return "\n".join(lines)


_TRAINING: Groups = {
    "model": ModelChoice,
    "training": TrainOptions,
    "launching": LaunchOptions,
    **OPTION_GROUPS,
    "logging": TrackingOptions,
    "reading": ReadOptions,
    "preparing": PrepareOptions,
}
_OWN_MODEL: Groups = {"a model of your own": OwnModelOptions}
_SPREADING: Groups = {"workers": SpreadOptions, "launching": LaunchOptions}
_RUN = Argument("RUN", "a run folder")
_TABLES = "CSV, TSV, Parquet or Arrow files, folders or globs"
_DATASET_OR_SOURCE = Argument("DATASET_OR_SOURCE", f"a dataset folder, or {_TABLES}", many=True)

COMMANDS = {
    "demo": Command(
        "generate click logs, train on them with 2 workers, predict new rows, and write the report",
        _describe_demo,
        {"demo": DemoOptions},
        out=Argument("DIR", "a new folder (default: t2g-demo, numbered if that is taken)"),
    ),
    "generate": Command(
        "write a table with known interactions",
        summaries.describe_generated,
        {"table": GenerateOptions},
        {"kind": Argument("KIND", ", ".join(KINDS))},
        Argument("FILE", "a new .csv, .tsv, .parquet or .arrow file; clicks in a .txt file get Criteo's layout"),
    ),
    "prepare": Command(
        "turn a table, or a log of users and items, into a dataset folder",
        summaries.describe_dataset,
        {"reading": ReadOptions, "preparing": DatasetOptions, "launching": LaunchOptions},
        {"source": Argument("SOURCE", _TABLES, many=True)},
        Argument("DATASET", "a new or empty folder, or one whose preparation was interrupted"),
    ),
    "train": Command(
        "train a model, score it on the test rows, and keep it in a run folder",
        describe_run,
        _TRAINING,
        {"source": _DATASET_OR_SOURCE},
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
        describe_run,
        {
            "changes (by default, as in the run's last job)": ResumeOptions,
            "launching": LaunchOptions,
            "logging": TrackingOptions,
            **_OWN_MODEL,
        },
        {"run": _RUN},
    ),
    "status": Command(
        "tell whether a run's or a sweep's job is alive, and how far it has come",
        lambda result: describe_sweep(result) if "trials" in result else describe_run(result),
        {},
        {"run": Argument("RUN", "a run folder, or a sweep folder")},
    ),
    "evaluate": Command(
        "score a run on its test rows, or on other labelled rows",
        summaries.describe_evaluation,
        {"scoring": EvaluateOptions, "reading": ReadOptions, **_SPREADING, **_OWN_MODEL},
        {"run": _RUN, "tables": Argument("SOURCE", f"{_TABLES}; or the run's moved dataset", many=True)},
    ),
    "compare": Command(
        "score runs on the same rows, and show how each differs from the first",
        describe_comparison,
        {"comparing": CompareOptions, "reading": ReadOptions, **_OWN_MODEL},
        {"runs": Argument("RUN", "two run folders or more", many=True)},
        examples=("t2g compare run wider-run", "t2g compare monday tuesday --on wednesday.csv --group-by user"),
    ),
    "predict": Command(
        "write a prediction for each row of a table, or the best items for each user",
        summaries.describe_predictions,
        {"predicting": PredictOptions, "reading": ReadOptions, **_SPREADING, **_OWN_MODEL},
        {"run": _RUN, "tables": Argument("SOURCE", f"{_TABLES}; --top needs none", many=True)},
        Argument("FILE", "a new .csv or .parquet file"),
    ),
    "explain": Command(
        "rank and test the pairs of columns that interact, and write RUN/report.html",
        _describe_explanation,
        {"explaining": ExplainOptions, "reading the file of names": ReadOptions, **_OWN_MODEL},
        {"run": _RUN, "runs": Argument("OTHER_RUN", "runs of other seeds or folds, to tell what is stable", many=True)},
        examples=("t2g explain run --group-by user", "t2g explain run run-seed-1 run-seed-2"),
    ),
    "sweep": Command(
        "try many settings under Ray Tune, and keep the best run; the same command again resumes it",
        describe_sweep,
        {"searching": SweepOptions} | _TRAINING,
        {"source": _DATASET_OR_SOURCE},
        Argument("SWEEP", "a new or empty folder, or that of the sweep to resume"),
    ),
    "export": Command(
        "write the model as ONNX, with its encoder and a script that scores raw rows",
        lambda written: f"{', '.join(written['files'])} in {written['out']}",
        _OWN_MODEL,
        {"run": _RUN},
        Argument("DIR", "a new or empty folder"),
    ),
    "doctor": Command(
        "tell within a minute whether a job with these flags would run, and what to mend if not",
        describe_checks,
        {"the job": DoctorOptions, "launching": DoctorLaunchOptions},
        out=Argument("DIR", "where the runs will go, which all nodes must share (default: the working directory)"),
    ),
}
SIGNATURES = {name: command.groups for name, command in COMMANDS.items()} | {"load": _OWN_MODEL}
"""The options of every command, and of `load`, which is only a function."""


def option_names(command: str) -> set[str]:
    return {spec.name for group in SIGNATURES[command].values() for spec in fields(group)}


def configured(path: str) -> dict[str, Any]:
    """The values in a `--config` file. One file may serve several commands, so it may hold the options of any."""
    known = {name for command in SIGNATURES for name in option_names(command)}
    return read_config(location(path), known | {"source", "out", "json"})
