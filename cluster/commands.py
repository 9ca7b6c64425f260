"""The commands: what each takes, does and prints. Heavy libraries load only inside the one that runs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cluster import summaries
from cluster.job import train
from cluster.options import DemoOptions, DeviceOptions, GenerateOptions, PredictOptions, TrainOptions
from cluster.settings import build
from data_pipeline.dataset import Dataset
from data_pipeline.errors import InputError, suggestion
from data_pipeline.options import Options, PrepareOptions, ReadOptions
from data_pipeline.synthetic import KINDS, generate
from t2g.options import ModelOptions

Values = dict[str, Any]


@dataclass(frozen=True)
class Command:
    help: str
    run: Callable[[Values], dict[str, Any]]
    describe: Callable[[dict[str, Any]], str]
    groups: dict[str, type[Options]]
    positionals: dict[str, tuple[str, Any, str]] = field(default_factory=dict)
    """Each one's name in the usage, its `nargs` and its help."""
    out: tuple[str, str] | None = None


def _out(values: Values) -> Path:
    if not values.get("out") or not isinstance(values["out"], str):
        raise InputError("name one place to write to, with --out.")
    return Path(values["out"]).expanduser()


def _sources(values: Values) -> list[str]:
    if not (sources := values.get("source")):
        raise InputError("name a source: a file, a folder or a glob.")
    return [sources] if isinstance(sources, str) else sources


def _demo(values: Values) -> dict[str, Any]:
    from cluster.demo import demo

    return demo(_out(values) if "out" in values else None, build(DemoOptions, values))


def _generate(values: Values) -> dict[str, Any]:
    name, options, out = values["kind"], build(GenerateOptions, values), _out(values)
    if name not in KINDS:
        raise InputError(f"there is no kind of table {name!r}. {suggestion(name, KINDS)}")
    generate(name, options.rows, out, options.seed)
    return {"out": str(out), "rows": options.rows, "target": KINDS[name].target, "pairs": KINDS[name].pairs}


def _prepare(values: Values) -> dict[str, Any]:
    from data_pipeline.preparation import prepare

    sources, out = _sources(values), _out(values)
    prepare(sources, out, build(PrepareOptions, values))
    return summaries.dataset_facts(Dataset(out))


def _train(values: Values) -> dict[str, Any]:
    options = build(PrepareOptions, values), build(ModelOptions, values), build(TrainOptions, values)
    return train(_sources(values), _out(values), *options)


def _evaluate(values: Values) -> dict[str, Any]:
    from cluster.evaluation import evaluate

    options = build(ReadOptions, values), build(DeviceOptions, values)
    return evaluate(Path(values["run"]), values.get("tables", []), *options)


def _predict(values: Values) -> dict[str, Any]:
    from cluster.prediction import predict

    out, options = _out(values), (build(ReadOptions, values), build(PredictOptions, values))
    return {"out": str(out), "rows": predict(Path(values["run"]), values["tables"], out, *options)}


_RUN = ("RUN", None, "a run folder")
_TABLES = "CSV, TSV, Parquet or Arrow files, folders or globs"
COMMANDS = {
    "demo": Command(
        "generate click logs, train on them with 2 workers, and predict new rows",
        _demo,
        summaries.describe_demo,
        {"demo": DemoOptions},
        out=("DIR", "a new folder (default: t2g-demo, numbered if that is taken)"),
    ),
    "generate": Command(
        "write a table with known interactions",
        _generate,
        summaries.describe_generated,
        {"table": GenerateOptions},
        {"kind": ("KIND", None, " or ".join(KINDS))},
        ("FILE", "a new .csv, .tsv, .parquet or .arrow file; clicks in a .txt file get Criteo's layout"),
    ),
    "prepare": Command(
        "turn a table into a dataset folder",
        _prepare,
        summaries.describe_dataset,
        {"reading": ReadOptions, "preparing": PrepareOptions},
        {"source": ("SOURCE", "*", _TABLES)},
        ("DATASET", "a new or empty folder"),
    ),
    "train": Command(
        "train a model, score it on the test rows, and keep it in a run folder",
        _train,
        summaries.describe_run,
        {"training": TrainOptions, "model": ModelOptions, "reading": ReadOptions, "preparing": PrepareOptions},
        {"source": ("DATASET_OR_SOURCE", "*", f"a dataset folder, or {_TABLES}")},
        ("RUN", "a new or empty folder"),
    ),
    "evaluate": Command(
        "score a run on its test rows, or on other labelled rows",
        _evaluate,
        summaries.describe_scores,
        {"scoring": DeviceOptions, "reading": ReadOptions},
        {"run": _RUN, "tables": ("SOURCE", "*", f"{_TABLES}; or the run's dataset folder, if that has moved")},
    ),
    "predict": Command(
        "write a prediction for each row of a table",
        _predict,
        summaries.describe_predictions,
        {"predicting": PredictOptions, "reading": ReadOptions},
        {"run": _RUN, "tables": ("SOURCE", "+", _TABLES)},
        ("FILE", "a new .csv or .parquet file"),
    ),
}
