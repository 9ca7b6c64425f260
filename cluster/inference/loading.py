"""Load a run's best model, whatever its family. Only a model that needs torch imports it."""

from pathlib import Path
from typing import Any, NamedTuple

from cluster.core.run_folder import MODEL_FILE, RunRecord
from cluster.families.family import ModelFamily
from cluster.families.registry import family_of_run
from cluster.launchers.local import Launcher
from cluster.machine.devices import threads
from cluster.scoring.array_predictor import ArrayPredictor
from cluster.scoring.trained import TrainedModel
from data_pipeline.core.errors import InputError
from data_pipeline.core.progress import log
from data_pipeline.core.warning import warn
from t2g.devices.choice import DeviceKind, local_kind


class Workers(NamedTuple):
    """Those over which a source is spread."""

    launcher: Launcher
    on_each_node: int
    place: Path
    """A folder that all nodes share. The scored parts wait there until they are joined."""


def load_best(run: Path, device: str) -> TrainedModel:
    """device: as `--device`."""
    return _load(_family_with_model(run), run, local_kind(device))


def load_predictor(run: Path, device: str) -> TrainedModel | ArrayPredictor:
    """The best model in the form that starts soonest, for predictions alone."""
    family = _family_with_model(run)
    kind = local_kind(device)
    model = family.load_array_model(run, threads()) if kind == "cpu" else None
    return ArrayPredictor(run, model) if model else _load(family, run, kind)


def _load(family: ModelFamily, run: Path, kind: DeviceKind) -> TrainedModel:
    from t2g.devices.opening import open_device

    return family.load(run, open_device(kind))


def load_for(run: Path, device: str, workers: Workers | None) -> tuple[TrainedModel, Workers | None]:
    """The best model, and the workers if they can score with it. Then this process leaves the GPUs to them."""
    if workers:
        from cluster.scoring.table_model import TableModel

        model = load_best(run, "cpu")
        if isinstance(model, TableModel):
            return model, workers
        warn("this run's model is scored in one process, so the workers are not used.")
    return load_best(run, device), None


def load_estimator(run: Path) -> Any:
    return _family_with_model(run).load_estimator(run)


def _family_with_model(run: Path) -> ModelFamily:
    record = RunRecord.load(run)
    if not (run / MODEL_FILE).exists():
        raise InputError(f"{run} has no {MODEL_FILE}. The run's state is {record.state!r}, at step {record.step:,}.")
    if record.state != "finished":
        log.warning(f"{run} has not finished (state {record.state!r}), so this is its best model so far.")
    return family_of_run(run)
