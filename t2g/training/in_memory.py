"""Prepare and train on a table in memory, within this process. It takes the same path as the command does."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment

from data_pipeline.core.errors import InputError
from data_pipeline.core.options import PrepareOptions
from data_pipeline.core.progress import no_bars
from data_pipeline.dataset.folder import Dataset
from data_pipeline.encoding.encoder import Encoder
from data_pipeline.loading.datamodule import TableDataModule
from data_pipeline.preparation.pipeline import prepare
from t2g.backends.inference import with_kernels
from t2g.devices.opening import local_device
from t2g.judging.scores import validation_scores
from t2g.metrics import require_metric
from t2g.nn.network import Network
from t2g.options import ModelOptions
from t2g.training.module import Table2GraphModule
from t2g.training.schedule import Patience, Schedule

FEWEST_TO_SPLIT = 100


class _KeepBest(Patience, Callback):
    """Stops early, and keeps a copy of the network with the best validation."""

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        trainer.should_stop = module.step == self.steps  # which makes Lightning validate the last step too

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
) -> tuple[Encoder, Network, dict[str, Any]]:
    """Returns the encoder, the best network on the CPU, and its scores on `valid` or on a part of the table."""
    with TemporaryDirectory(prefix="t2g-") as scratch, no_bars(), _quiet_lightning():
        dataset = _prepare_table(table, valid, preparing, Path(scratch))
        best = _train(dataset, model, schedule, local_device(device).type)
        network = best.network.cpu().eval()
        if network.kernel_outputs:
            with_kernels(network)  # those that it trained with may be a GPU's
        return Encoder.load(dataset.folder), network, best.scores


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


def _train(dataset: Dataset, model: ModelOptions, schedule: Schedule, accelerator: str) -> _KeepBest:
    require_metric("best_by", schedule.best_by, dataset.schema.target)
    schedule = schedule.for_table(dataset.rows, gpus=int(accelerator == "cuda"))
    data = TableDataModule(dataset, schedule.batch_size, model.seed)
    best = _KeepBest(schedule.steps(dataset.rows["train"]), schedule.patience, schedule.best_by)
    trainer = Trainer(
        accelerator=accelerator,
        devices=1,
        plugins=[LightningEnvironment()],
        max_epochs=-1,
        max_steps=best.steps,
        val_check_interval=schedule.validate_every,
        check_val_every_n_epoch=None,
        num_sanity_val_steps=0,
        callbacks=[best],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Table2GraphModule(data, model), datamodule=data)
    return best
