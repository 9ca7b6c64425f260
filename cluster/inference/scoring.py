"""A run's best model put to work: its outputs for rows, and those outputs as columns. Needs no Polars."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from torch import Tensor

from cluster.core.options import DeviceOptions
from cluster.core.run_folder import MODEL_FILE, RunRecord
from cluster.families.registry import FHIM
from data_pipeline.core.errors import InputError
from data_pipeline.core.progress import log, progress_bar
from data_pipeline.dataset.catalogue import Catalogue
from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.schema import Schema, Target
from data_pipeline.loading.loader import Batch, BatchLoader
from data_pipeline.loading.transfer import send
from data_pipeline.storage.archives import stored_model_name
from fhim.dataset.model import Model
from fhim.dataset.scoring import Scorer
from t2g.backends.inference import with_kernels
from t2g.devices.opening import local_device
from t2g.items.network import ItemNetwork
from t2g.nn.network import Network
from t2g.tasks import predictions
from t2g.weights import load_network

BATCH_VALUES = 1 << 21
Trained = Network | Scorer


def load_model(run: Path, schema: Schema) -> Trained | ItemNetwork:
    path = run / MODEL_FILE
    if schema.is_log:
        return ItemNetwork.load(path, Catalogue(run))
    return (
        Scorer(Model.load(path, schema))
        if stored_model_name(path) == FHIM
        else with_kernels(load_network(path, schema))
    )


def load_best(run: Path, options: DeviceOptions) -> Trained | ItemNetwork:
    record = RunRecord.load(run)
    if not (run / MODEL_FILE).exists():
        raise InputError(f"{run} has no {MODEL_FILE}. The run's state is {record.state!r}, at step {record.step:,}.")
    if record.state != "finished":
        log.warning(f"{run} has not finished (state {record.state!r}), so this is its best model so far.")
    device = local_device(options.device)
    return load_model(run, Schema.load(run)).to(device)


def batch_rows(schema: Schema) -> int:
    """Rows to score at once, fewer for a table with many columns or classes."""
    return max(1, BATCH_VALUES // max(len(schema.features), schema.target.outputs, 32))


def outputs_for(network: Trained, codes: np.ndarray | Tensor, numbers: np.ndarray | Tensor) -> Tensor:
    device = network.bias.device
    return network(send(codes, device), send(numbers, device))


def test_outputs(network: Trained, dataset: Dataset) -> Iterator[tuple[Batch, Tensor]]:
    with progress_bar("test", dataset.rows["test"], unit=" rows", unit_scale=True) as bar:
        for batch in BatchLoader(dataset, "test", batch_rows(dataset.schema)):
            yield batch, outputs_for(network, batch.codes, batch.numbers)
            bar.update(batch.size)


def label_column(values: np.ndarray, target: Target) -> pa.Array:
    """Values of the target, or positions of classes as the user's labels. Labels that are plain integers stay so."""
    if not target.classes:
        return pa.array(values)
    return pa.array(target.labels).take(values.astype(np.int64))


def prediction_names(target: Target) -> list[str]:
    return ["prediction", *(f"probability_{label}" for label in target.classes if target.task == "multiclass")]


def prediction_columns(outputs: Tensor, target: Target) -> dict[str, pa.Array | np.ndarray]:
    values = predictions(outputs, target).cpu().numpy()
    columns = [label_column(values.argmax(axis=1), target), *values.T] if target.task == "multiclass" else [values]
    return dict(zip(prediction_names(target), columns, strict=True))
