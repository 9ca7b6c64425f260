"""Load a run's model, whatever its family, and evaluate it, predict with it or export it."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from cluster.families.family import ModelFamily
from cluster.families.registry import family_of_run
from cluster.launch.launcher import Launcher
from cluster.options import EvaluateOptions, PredictOptions
from cluster.run_folder import RunRecord
from cluster.runs.opening import find_dataset, find_dataset_for_reasons
from cluster.scoring.table_model import TableModel
from cluster.scoring.trained import TrainedModel
from data_pipeline.dataset.folder import REFIT_FOLDER, is_dataset, shipped
from data_pipeline.errors import InputError
from data_pipeline.options import ReadOptions
from data_pipeline.progress import log, warn
from data_pipeline.readers.writing import write_tables
from data_pipeline.storage.archives import MODEL_FILE
from data_pipeline.storage.atomic import copy_all_or_none, new_folder
from data_pipeline.storage.locations import location
from t2g.metrics.definitions import METRICS, WEIGHTS, extras_of
from t2g.torch_devices import local_device


class Workers(NamedTuple):
    """The workers over which a source is spread."""

    launcher: Launcher
    on_each_node: int
    place: Path
    """A folder that all nodes share. The scored parts wait there until they are joined."""


def load_scored(run: Path, device: str) -> TrainedModel:
    """The best model, which has not seen the held-out rows. device: as `--device`."""
    return _family_with_model(run).load(run, local_device(device))


def load_shipped(run: Path, device: str) -> TrainedModel:
    """The model for new rows."""
    return _family_with_model(run).load_shipped(run, local_device(device))


def _load_for(run: Path, device: str, workers: Workers | None) -> TrainedModel:
    """The shipped model. If the workers can score with it, this process leaves the GPUs to them."""
    if workers:
        model = load_shipped(run, "cpu")
        if isinstance(model, TableModel):
            return model
        warn("this run's model is scored in one process, so the workers are not used.")
    return load_shipped(run, device)


def load_estimator(run: Path) -> Any:
    return _family_with_model(run).load_estimator(run)


def _family_with_model(run: Path) -> ModelFamily:
    record = RunRecord.load(run)
    if not (run / MODEL_FILE).exists():
        raise InputError(f"{run} has no {MODEL_FILE}. The run's state is {record.state!r}, at step {record.step:,}.")
    if record.refit_rows and shipped(run) == run:
        raise InputError(f"{run / REFIT_FOLDER} is gone, which held the model to ship. Copy the whole run folder.")
    if record.state != "finished":
        log.warning(f"{run} has not finished (state {record.state!r}), so this is its best model so far.")
    return family_of_run(run)


def evaluate(
    run: Path, sources: Sequence[str], reading: ReadOptions, options: EvaluateOptions, workers: Workers | None = None
) -> dict[str, Any]:
    """Score a run. sources: labelled files, or the new location of the run's dataset, or nothing."""
    names_a_dataset = len(sources) == 1 and is_dataset(location(sources[0]))
    if names_a_dataset or not sources:
        if workers:
            warn("only files are spread over workers, so one process scores the dataset's test rows.")
        model = load_scored(run, options.device)
        dataset = find_dataset(run, RunRecord.load(run), sources[0] if sources else None, options, "or a labelled file")
        if not dataset.rows["test"]:
            raise InputError(f"{dataset.folder} has no test rows. Name a labelled file.")
        return model.evaluate(dataset, reading, options) | {"split": dataset.split}
    model = _load_for(run, options.device, workers)
    if workers and isinstance(model, TableModel):
        from cluster.inference.distributed_predict import as_outputs, spread_tables

        scores = model.evaluate_outputs(as_outputs(spread_tables(model, sources, reading, options, workers)))
    else:
        scores = model.evaluate(sources, reading, options)
    target = model.schema.target
    is_weighted = any(METRICS[name].needs == WEIGHTS for name in scores.keys() & METRICS.keys())
    if WEIGHTS in extras_of(target) and not is_weighted:
        weights = f"the weight column {target.weight!r}" if target.weight else "the weight column"
        warn(f"{weights} counted in training, but was not found in these rows: each row counts once.", target.weight)
    if target.group and target.task == "binary" and "group_auc" not in scores:
        warn(f"these rows lack the column {target.group!r}, so they have no group_auc.", target.group)
    return scores | {"split": RunRecord.load(run).split, "source": list(sources)}


def predict(
    run: Path,
    sources: Sequence[str],
    out: Path,
    reading: ReadOptions,
    options: PredictOptions,
    workers: Workers | None = None,
) -> int:
    """Write a run's predictions to `out`, and return the number of rows written."""
    model = _load_for(run, options.device, workers)
    if options.reasons:
        model.load_reference(partial(find_dataset_for_reasons, run, options.dataset))
    if workers and isinstance(model, TableModel):
        from cluster.inference.distributed_predict import spread_tables

        return write_tables(out, spread_tables(model, sources, reading, options, workers))
    return model.predict(sources, out, reading, options)


def export(run: Path, out: Path) -> dict[str, Any]:
    model = load_shipped(run, "cpu")
    with new_folder(out), TemporaryDirectory(prefix="t2g-") as temporary:
        staging = Path(temporary)
        model.export(staging)
        # The description comes last, so a folder that has it is complete.
        files = sorted(staging.iterdir(), key=lambda file: file.suffix == ".json")
        copy_all_or_none(files, out)
    return {"out": str(out), "files": sorted(file.name for file in files)}
