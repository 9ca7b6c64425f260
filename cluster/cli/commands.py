"""The commands that only the command line has. The others are the functions of `cluster.api`."""

from itertools import chain, count
from pathlib import Path
from typing import Any

from cluster.api.calls import Values, out_of, sources_of
from cluster.api.jobs import launch_options
from cluster.config import build, parse_value
from cluster.doctor import examination
from cluster.launch.launcher import Launcher
from cluster.launch.machine import count_gpus
from cluster.launch.plan import LaunchOptions
from cluster.options import DemoOptions, ExplainOptions, GenerateOptions, PredictOptions, TrainOptions
from cluster.runs import job
from cluster.runs import status as run_status
from cluster.runs.configuration import Configuration
from cluster.runs.init import with_inherited
from data_pipeline import synthetic
from data_pipeline.errors import InputError, suggestion
from data_pipeline.options import DatasetOptions, PrepareOptions, ReadOptions
from data_pipeline.progress import log, warn
from data_pipeline.storage.atomic import new_folder
from data_pipeline.storage.locations import location
from t2g.devices import idle_gpus_fault
from t2g.options import ModelOptions

DEMO_WORKERS = 2
DEMO_EPOCHS = 4
DEMO_NEW_ROWS = 1000


def generate(values: Values) -> dict[str, Any]:
    name = values["kind"]
    options = build(GenerateOptions, values)
    out = out_of(values)
    if name not in synthetic.KINDS:
        raise InputError(f"there is no kind of table {name!r}. {suggestion(name, synthetic.KINDS)}")
    kind = synthetic.KINDS[name]
    synthetic.generate(name, options.rows, out, options.seed)
    return {"out": str(out), "rows": options.rows, "target": kind.target, "pairs": kind.pairs}


def prepare(values: Values) -> dict[str, Any] | None:
    sources = sources_of(values)
    out = out_of(values)
    preparing = build(DatasetOptions, with_inherited(values))
    launching = launch_options(values)
    if launching.gpu_count:
        warn("--gpus has no effect on prepare.")
    return job.start_preparation(sources, out, preparing, launching)


def status(values: Values) -> dict[str, Any]:
    return run_status.status(location(values["run"]))


def doctor(values: Values) -> dict[str, Any] | None:
    launching = launch_options(values, examination.DoctorLaunchOptions)
    folder = out_of(values) if "out" in values else Path()
    as_json = parse_value("json", bool, values.get("json", False))
    return examination.doctor(folder, build(examination.DoctorOptions, values), launching, as_json)


def demo(values: Values) -> dict[str, Any]:
    """Do the whole job, from training to the report, on generated click logs."""
    from cluster.inference.explaining import explain
    from cluster.inference.scoring_runs import predict

    out = out_of(values) if "out" in values else _unused_folder()
    options = build(DemoOptions, values)
    if fault := idle_gpus_fault():
        log.warning(fault)
    kind = synthetic.KINDS["clicks"]
    seed = options.seed
    clicks = out / "clicks.csv"
    new = out / "new.csv"
    run = out / "run"
    predictions = out / "predictions.csv"
    with new_folder(out):
        synthetic.generate("clicks", options.rows, clicks, seed)
        synthetic.generate("clicks", DEMO_NEW_ROWS, new, seed + 1)
        has_gpus = count_gpus() >= DEMO_WORKERS
        training = TrainOptions(workers=DEMO_WORKERS, epochs=DEMO_EPOCHS, device="gpu" if has_gpus else "cpu")
        preparing = PrepareOptions(target=(kind.target,), seed=seed)
        config = Configuration([str(clicks)], preparing, ModelOptions(seed=seed), training)
        result = job.train(run, config, Launcher(LaunchOptions()))
        predict(run, [str(new)], predictions, ReadOptions(), PredictOptions(keep=(kind.target,)))
        explanation = explain(run, ExplainOptions(seed=seed))
    return result | explanation | {"split": result["split"], "predictions": str(predictions), "planted": kind.pairs}


def _unused_folder() -> Path:
    names = chain(["t2g-demo"], (f"t2g-demo-{number}" for number in count(2)))
    return next(path for path in map(Path, names) if not path.exists())
