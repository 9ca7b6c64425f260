"""One worker's part in training a network."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cluster.core.checkpoints import Damaged, checkpoint_steps, opened
from cluster.core.run_folder import MODEL_FILE
from cluster.families.networks.discovery import findings_of
from cluster.worker.feeding import StepDataModule
from cluster.worker.task import TrainingTask
from cluster.worker.training import train_module
from data_pipeline.core.errors import InputError
from data_pipeline.core.warning import warn
from data_pipeline.dataset.lineage import lineages, require_continuation
from data_pipeline.dataset.schema import Schema
from data_pipeline.storage.locations import location
from t2g.own_models import naming
from t2g.training.module import TABLE_SQUARES, Table2GraphModule
from t2g.training.warm_start import WarmStart
from t2g.weights import load_network


def train(task: TrainingTask) -> None:
    start = _warm_start(task)

    def build_module(data: StepDataModule) -> Table2GraphModule:
        return Table2GraphModule(data, task.model_options, task.options.kernel, start, findings_of(task, start))

    train_module(task, build_module)


def _warm_start(task: TrainingTask) -> WarmStart | None:
    """The run that `--init` names is only read, and only until this one has a checkpoint of its own."""
    if not task.options.init or checkpoint_steps(task.run):
        return None
    run = location(task.options.init)
    if not (run / MODEL_FILE).exists():
        raise InputError(f"this run starts from {run}, which no longer holds a model.")
    schema = Schema.load(run)
    require_continuation(task.dataset, schema, str(run))
    with naming([task.model_options.model]):
        network = load_network(run / MODEL_FILE, schema)
    squares = _table_squares(run)
    if squares is None and task.worker.rank == 0:
        warn(f"{run} has no intact checkpoint, so its weights are kept, but not its optimiser's state.")
    return WarmStart(network, lineages(task.dataset, schema), squares)


def _table_squares(run: Path) -> Tensor | None:
    for step in checkpoint_steps(run):
        try:
            with opened(run, step, check=True) as checkpoint, np.load(checkpoint.file) as arrays:
                return torch.from_numpy(arrays[TABLE_SQUARES])
        except Damaged:
            continue
    return None
