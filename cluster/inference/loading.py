"""Load a run's best model, whatever its family."""

from pathlib import Path
from typing import Any, NamedTuple

from cluster.core.run_folder import RunRecord
from cluster.families.family import ModelFamily
from cluster.families.registry import family_of_run
from cluster.launchers.local import Launcher
from cluster.scoring.trained import TrainedModel
from data_pipeline.core.errors import InputError
from data_pipeline.core.progress import log
from data_pipeline.core.warning import warn
from data_pipeline.dataset.folder import REFIT_FOLDER, shipped
from data_pipeline.storage.archives import MODEL_FILE
from t2g.devices.opening import local_device


class Workers(NamedTuple):
    """Those over which a source is spread."""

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


def load_for(run: Path, device: str, workers: Workers | None) -> tuple[TrainedModel, Workers | None]:
    """The shipped model, and the workers if they can score with it. Then this process leaves the GPUs to them."""
    if workers:
        from cluster.scoring.table_model import TableModel

        model = load_shipped(run, "cpu")
        if isinstance(model, TableModel):
            return model, workers
        warn("this run's model is scored in one process, so the workers are not used.")
    return load_shipped(run, device), None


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
