"""Prepare and train on a table in memory, within this process. It takes the same path as the command does."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment

from data_pipeline.core.errors import InputError
from data_pipeline.core.options import PrepareOptions
from data_pipeline.core.progress import no_bars
from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.lineage import lineages
from data_pipeline.dataset.split import Split
from data_pipeline.encoding.encoder import Encoder
from data_pipeline.loading.datamodule import TableDataModule
from data_pipeline.preparation.pipeline import prepare
from t2g.backends.inference import with_kernels
from t2g.devices.opening import local_device
from t2g.judging.scores import Scores, plain_scores, validation_scores
from t2g.metrics import LOSS, require_metric
from t2g.nn.network import Network
from t2g.options import ModelOptions
from t2g.scoring import score_rows
from t2g.training.base_rate import needed_shrinkage
from t2g.training.module import TABLE_SQUARES, Table2GraphModule
from t2g.training.schedule import Patience, Schedule
from t2g.training.warm_start import WarmStart, refit_options

FEWEST_TO_SPLIT = 100


class Fitted(NamedTuple):
    """A table's encoder and its network on the CPU, with the scores from before any last pass."""

    encoder: Encoder
    network: Network
    scores: dict[str, Any]
    split: Split


class _KeepBest(Patience, Callback):
    """Validates when the schedule says, stops early, and keeps a copy of the network with the best validation."""

    def on_train_batch_start(self, trainer: Trainer, module: Any, *_: Any) -> None:
        trainer.val_check_batch = min(self.steps, self.schedule.next_validation(module.step))

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if self.improves(trainer.callback_metrics, module.step):
            self.network: Network = deepcopy(module.average)
            self.scores = validation_scores(trainer.callback_metrics, module.thresholds)
        trainer.should_stop = self.ended


def fit_table(
    table: pa.Table,
    valid: pa.Table | None,
    preparing: PrepareOptions,
    model: ModelOptions,
    schedule: Schedule,
    device: str,
    refit: bool,
) -> Fitted:
    """The scores are on `valid`, or on a part of the table. refit: whether a last pass takes that part."""
    with TemporaryDirectory(prefix="t2g-") as scratch, no_bars(), _quiet_lightning():
        dataset = _prepare_table(table, valid, preparing, Path(scratch))
        require_metric("best_by", schedule.best_by, dataset.schema.target)
        accelerator = local_device(device).type
        schedule = schedule.for_table(dataset.rows, gpus=int(accelerator == "cuda"))
        data = TableDataModule(dataset, schedule.batch_size, model.seed)
        module = Table2GraphModule(data, model)
        best = _KeepBest(schedule.steps(dataset.rows["train"]), schedule)
        _fit(module, data, best.steps, accelerator, best)
        network = _on_cpu(best.network)
        scores = _hold_to_base_rate(network, data, best.scores)
        if refit and not dataset.split["given"]:
            network = _refit(module, network, dataset, schedule, accelerator)
            return Fitted(Encoder.load(dataset.held_out().folder), network, scores, dataset.split)
        return Fitted(Encoder.load(dataset.folder), network, scores, dataset.split)


def _on_cpu(network: Network) -> Network:
    network = network.cpu().eval()
    return with_kernels(network) if network.kernel_outputs else network  # those that it trained with may be a GPU's


def _hold_to_base_rate(network: Network, data: TableDataModule, scores: dict[str, Any]) -> dict[str, Any]:
    """Returns the validation scores, which are others if the network had to be shrunk."""
    target = network.schema.target
    network.shrinkage = needed_shrinkage(network, target, network.row_losses, data.dataset, scores[LOSS])
    if not network.shrinkage:
        return scores
    totals = Scores(target, loss=network.row_losses, sync_on_compute=False)
    for batch in data.val_dataloader():
        totals.update(score_rows(network, batch.codes, batch.numbers), batch.target, batch.weight.prod(dim=1))
    return plain_scores(totals.compute())


def _refit(
    trained: Table2GraphModule, best: Network, dataset: Dataset, schedule: Schedule, accelerator: str
) -> Network:
    held_out = dataset.held_out()
    squares = trained.training_state()[TABLE_SQUARES].cpu()
    start = WarmStart(best, lineages(held_out, dataset.schema), trained.cell_counts, squares.__getitem__)
    schedule = schedule.for_refit(held_out.rows["train"])
    data = TableDataModule(held_out, schedule.batch_size, best.options.seed)
    module = Table2GraphModule(data, refit_options(best.options, dataset.split), start=start)
    _fit(module, data, schedule.steps(held_out.rows["train"]), accelerator)
    network = _on_cpu(module.average)
    network.shrinkage = best.shrinkage
    return network


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    logger = logging.getLogger("lightning.pytorch")
    level = logger.level
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"lightning\.")
        logger.setLevel(logging.ERROR)
        try:
            yield
        finally:
            logger.setLevel(level)


def _prepare_table(table: pa.Table, valid: pa.Table | None, options: PrepareOptions, scratch: Path) -> Dataset:
    """Without `valid`, a tenth of the rows decide when to stop. A tiny table validates on all of its rows."""
    source = scratch / "X"
    pq.write_table(table, source)
    options = replace(options, fractions=(9, 1, 0))
    if valid is not None or len(table) < FEWEST_TO_SPLIT:
        pq.write_table(table if valid is None else valid, scratch / "eval_set")
        options = replace(options, valid=(str(scratch / "eval_set"),))
    try:
        prepare(source, scratch / "dataset", options)
    except InputError as error:
        raise InputError(str(error).replace(f"{scratch}/", "")) from None
    return Dataset(scratch / "dataset")


def _fit(
    module: Table2GraphModule, data: TableDataModule, steps: int, accelerator: str, best: _KeepBest | None = None
) -> None:
    trainer = Trainer(
        accelerator=accelerator,
        devices=1,
        plugins=[LightningEnvironment()],
        max_epochs=-1,
        max_steps=steps,
        val_check_interval=1,
        check_val_every_n_epoch=None,
        limit_val_batches=None if best else 0,
        num_sanity_val_steps=0,
        callbacks=[best] if best else [],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, datamodule=data)
