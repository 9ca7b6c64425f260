"""One worker's part in training a network."""

from contextlib import suppress
from pathlib import Path

import torch

from cluster.core.checkpoints import Damaged, checkpoint_steps, opened
from cluster.core.run_folder import MODEL_FILE
from cluster.families.networks.discovery import findings_of
from cluster.worker.feeding import StepDataModule
from cluster.worker.task import TrainingTask
from cluster.worker.training import train_module
from data_pipeline.core.errors import InputError
from data_pipeline.core.progress import log
from data_pipeline.core.warning import warn
from data_pipeline.dataset.lineage import lineages, require_continuation
from data_pipeline.dataset.schema import Schema
from data_pipeline.storage.locations import location
from t2g.crosses import code_starts
from t2g.discovery.findings import Findings
from t2g.distributed.choice import choose_embeddings
from t2g.distributed.store import ReadRows
from t2g.own_models import naming
from t2g.training.module import TABLE_SQUARES, Table2GraphModule
from t2g.training.warm_start import WarmStart
from t2g.weights import load_network


def train(task: TrainingTask) -> None:
    starts = [_warm_start(task)]  # it is read before any worker can have saved, and let go of once it is used

    def build_module(data: StepDataModule, device: torch.device) -> Table2GraphModule:
        start = starts.pop()
        findings = findings_of(task, start)
        shard_on = device if _shards(task, findings) else None
        return Table2GraphModule(data, task.model_options, task.options.kernel, start, findings, shard_on)

    train_module(task, build_module)


def _shards(task: TrainingTask, findings: Findings) -> bool:
    plan = task.plan
    asked = task.options.embeddings
    rows = code_starts(task.dataset.schema, [cross for cross in findings.crosses if cross.has_node])[-1]
    chosen, reason = choose_embeddings(asked, int(rows), task.model_options.width, plan.world_size, plan.nodes)
    if task.worker.rank == 0 and (plan.world_size > 1 or asked == "sharded"):
        log.info(f"the embedding table is {chosen}: {reason}.")
    return chosen == "sharded"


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


def _table_squares(run: Path) -> ReadRows | None:
    for step in checkpoint_steps(run):
        with suppress(Damaged), opened(run, step, check=True) as checkpoint:
            return checkpoint.tensors(TABLE_SQUARES)[TABLE_SQUARES].__getitem__
    return None
