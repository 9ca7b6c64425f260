"""`t2g demo`: the whole job, on generated click logs."""

from itertools import chain, count
from pathlib import Path
from typing import Any

from cluster.core.options import DemoOptions, ExplainOptions, PredictOptions, TrainOptions
from cluster.inference.explanation import explain
from cluster.inference.prediction import predict
from cluster.jobs.training import train
from cluster.launchers.local import Launcher
from cluster.launchers.options import LaunchOptions
from cluster.machine.devices import count_gpus
from cluster.runs.configuration import Configuration
from data_pipeline.core.options import PrepareOptions, ReadOptions
from data_pipeline.core.progress import log
from data_pipeline.storage.atomic import new_folder
from data_pipeline.synthetic import KINDS, generate
from t2g.devices.choice import idle_gpus_fault
from t2g.options import ModelOptions

WORKERS = 2
EPOCHS = 4
NEW_ROWS = 1000


def _unused_folder() -> Path:
    names = chain(["t2g-demo"], (f"t2g-demo-{number}" for number in count(2)))
    return next(path for path in map(Path, names) if not path.exists())


def demo(out: Path | None, options: DemoOptions) -> dict[str, Any]:
    out = out or _unused_folder()
    if fault := idle_gpus_fault():
        log.warning(fault)
    kind = KINDS["clicks"]
    seed = options.seed
    clicks = out / "clicks.csv"
    new = out / "new.csv"
    run = out / "run"
    predictions = out / "predictions.csv"
    with new_folder(out):
        generate("clicks", options.rows, clicks, seed)
        generate("clicks", NEW_ROWS, new, seed + 1)
        training = TrainOptions(workers=WORKERS, epochs=EPOCHS, device="gpu" if count_gpus() >= WORKERS else "cpu")
        preparing = PrepareOptions(target=kind.target, seed=seed)
        config = Configuration([str(clicks)], preparing, ModelOptions(seed=seed), training)
        result = train(run, config, Launcher(LaunchOptions()))
        predict(run, [str(new)], predictions, ReadOptions(), PredictOptions(keep=(kind.target,)))
        explanation = explain(run, ExplainOptions(seed=seed))
    return result | explanation | {"predictions": str(predictions), "planted": kind.pairs}
