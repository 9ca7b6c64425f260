"""A fitted Table2Graph estimator or LightningModule as a run folder, which the commands then take."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from cluster.options import TrainOptions
from cluster.run_folder import METRICS_FILE, NO_DATASET, RunRecord
from cluster.runs.configuration import Configuration
from data_pipeline.errors import InputError
from data_pipeline.options import PrepareOptions
from data_pipeline.storage.archives import MODEL_FILE
from data_pipeline.storage.atomic import new_folder
from data_pipeline.storage.locations import absolute


def is_fitted_model(value: Any) -> bool:
    return hasattr(value, "get_params") or hasattr(value, "training_step")


def save_fitted(model: Any, out: Path, target: str | None = None) -> RunRecord:
    """Write a fitted model as a run. target: its column in labelled files, whose name an estimator was not told."""
    from t2g.explain.reference import write_reference
    from t2g.model_file import save_network

    if not hasattr(model, "network_") and not hasattr(model, "write_description"):
        raise InputError(f"this {type(model).__name__} is not a fitted estimator or module of Table2Graph.")
    with new_folder(out):
        if hasattr(model, "network_"):
            network = model.network_
            model.named_encoder(target).save(out)
            record = RunRecord(dataset=NO_DATASET, valid=getattr(model, "validation_scores_", None))
        else:
            network = model.average
            model.write_description(out)
            record = RunRecord(dataset=NO_DATASET, step=model.step)
        if dataset := getattr(model, "dataset", None):
            write_reference(out, dataset)
            (out / METRICS_FILE).write_text("step\n")  # its own Trainer has logged those
            found = {"fingerprint": dataset.fingerprint, "split": dataset.split}
            record = replace(record, dataset=absolute(dataset.folder), **found)
        save_network(out / MODEL_FILE, network)
        Configuration([], PrepareOptions(), network.options, TrainOptions()).save(out)
        record.state = "finished"
        record.save(out)
    return record
