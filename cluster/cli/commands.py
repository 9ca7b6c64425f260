"""The table of commands: what each takes, and how its result is put into words."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from cluster.api import inference, training
from cluster.api.signatures import SIGNATURES, Groups
from cluster.cli import actions
from cluster.doctor.examination import describe_checks
from cluster.report import summaries
from cluster.report.comparison import describe_comparison
from cluster.runs.description import describe_demo, describe_explanation
from cluster.runs.status import describe_run
from cluster.sweeps.table import describe_sweep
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
    run: actions.Action
    describe: Callable[[dict[str, Any]], str]
    groups: Groups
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
COMMANDS = {
    "demo": Command(
        "generate click logs, train on them with 2 workers, predict new rows, and write the report",
        actions.run_demo,
        describe_demo,
        SIGNATURES["demo"],
        out=Argument("DIR", "a new folder (default: t2g-demo, numbered if that is taken)"),
    ),
    "generate": Command(
        "write a table with known interactions",
        actions.run_generate,
        summaries.describe_generated,
        SIGNATURES["generate"],
        {"kind": Argument("KIND", ", ".join(KINDS))},
        Argument("FILE", "a new .csv, .tsv, .parquet or .arrow file; clicks in a .txt file get Criteo's layout"),
    ),
    "prepare": Command(
        "turn a table, or a log of users and items, into a dataset folder",
        actions.run_prepare,
        summaries.describe_dataset,
        SIGNATURES["prepare"],
        {"source": Argument("SOURCE", _TABLES, many=True)},
        Argument("DATASET", "a new or empty folder, or one whose preparation was interrupted"),
    ),
    "train": Command(
        "train a model, score it on the test rows, and keep it in a run folder",
        actions.shell(training.train, "source", writes=True),
        describe_run,
        SIGNATURES["train"],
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
        actions.shell(training.resume, "run"),
        describe_run,
        SIGNATURES["resume"],
        {"run": _RUN},
    ),
    "status": Command(
        "tell whether a run's or a sweep's job is alive, and how far it has come",
        actions.run_status,
        lambda result: describe_sweep(result) if "trials" in result else describe_run(result),
        SIGNATURES["status"],
        {"run": Argument("RUN", "a run folder, or a sweep folder")},
    ),
    "evaluate": Command(
        "score a run on its test rows, or on other labelled rows",
        actions.shell(inference.evaluate, "run", "tables"),
        summaries.describe_evaluation,
        SIGNATURES["evaluate"],
        {
            "run": _RUN,
            "tables": Argument("SOURCE", f"{_TABLES}; or the run's moved dataset", many=True),
        },
    ),
    "compare": Command(
        "score runs on the same rows, and show how each differs from the first",
        actions.run_compare,
        describe_comparison,
        SIGNATURES["compare"],
        {"runs": Argument("RUN", "two run folders or more", many=True)},
        examples=("t2g compare run wider-run", "t2g compare monday tuesday --on wednesday.csv --group-by user"),
    ),
    "predict": Command(
        "write a prediction for each row of a table, or the best items for each user",
        actions.shell(inference.predict, "run", "tables", writes=True),
        summaries.describe_predictions,
        SIGNATURES["predict"],
        {"run": _RUN, "tables": Argument("SOURCE", f"{_TABLES}; --top needs none", many=True)},
        Argument("FILE", "a new .csv or .parquet file"),
    ),
    "explain": Command(
        "rank and test the pairs of columns that interact, and write RUN/report.html",
        actions.run_explain,
        describe_explanation,
        SIGNATURES["explain"],
        {"run": _RUN, "runs": Argument("OTHER_RUN", "runs of other seeds or folds, to tell what is stable", many=True)},
        examples=("t2g explain run --group-by user", "t2g explain run run-seed-1 run-seed-2"),
    ),
    "sweep": Command(
        "try many settings under Ray Tune, and keep the best run; the same command again resumes it",
        actions.shell(training.sweep, "source", writes=True),
        describe_sweep,
        SIGNATURES["sweep"],
        {"source": Argument("DATASET_OR_SOURCE", f"a dataset folder, or {_TABLES}", many=True)},
        Argument("SWEEP", "a new or empty folder, or that of the sweep to resume"),
    ),
    "export": Command(
        "write the model as ONNX, with its encoder and a script that scores raw rows",
        actions.shell(inference.export, "run", writes=True),
        lambda written: f"{', '.join(written['files'])} in {written['out']}",
        SIGNATURES["export"],
        {"run": _RUN},
        Argument("DIR", "a new or empty folder"),
    ),
    "doctor": Command(
        "tell within a minute whether a job with these flags would run, and what to mend if not",
        actions.run_doctor,
        describe_checks,
        SIGNATURES["doctor"],
        out=Argument("DIR", "where the runs will go, which all nodes must share (default: the working directory)"),
    ),
}
