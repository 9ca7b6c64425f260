"""Load a run's best model, whatever its family."""

from pathlib import Path
from typing import Any

from cluster.core.run_folder import MODEL_FILE, RunRecord
from cluster.families.family import ModelFamily
from cluster.families.registry import family_of_run
from cluster.scoring.trained import TrainedModel
from data_pipeline.core.errors import InputError
from data_pipeline.core.progress import log
from t2g.devices.opening import local_device


def load_best(run: Path, device: str) -> TrainedModel:
    """device: as `--device`."""
    return _family_with_model(run).load(run, local_device(device))


def load_estimator(run: Path) -> Any:
    return _family_with_model(run).load_estimator(run)


def _family_with_model(run: Path) -> ModelFamily:
    record = RunRecord.load(run)
    if not (run / MODEL_FILE).exists():
        raise InputError(f"{run} has no {MODEL_FILE}. The run's state is {record.state!r}, at step {record.step:,}.")
    if record.state != "finished":
        log.warning(f"{run} has not finished (state {record.state!r}), so this is its best model so far.")
    return family_of_run(run)
