"""Prepare and train on a table in memory, within this process. It takes the same path as the command does."""

import logging
import warnings
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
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
from t2g.devices.opening import local_device
from t2g.nn.network import Network
from t2g.options import ModelOptions
from t2g.training.module import Table2GraphModule
from t2g.training.schedule import Patience, Schedule

FEWEST_TO_SPLIT = 100
MOST_TO_REPEAT = 200


class _KeepBest(Patience, Callback):
    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        trainer.should_stop = module.step == self.steps  # which makes Lightning validate the last step too

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if self.improves(float(trainer.callback_metrics["valid_loss"]), module.step):
            self.network: Network = deepcopy(module.average)
        trainer.should_stop = self.ended


def _canonical(table: pa.Table, weight: str) -> pa.Table:
    """A tiny table is too small for chance to even out. So its order must not matter, and a weight of 2 is two rows."""
    weights = table[weight].to_numpy()
    if weights.sum() > MOST_TO_REPEAT or (weights != weights.round()).any():
        return table
    table = table.take(np.repeat(np.arange(len(table)), weights.astype(int)))
    table = table.set_column(table.column_names.index(weight), weight, pa.array(np.ones(len(table))))
    keys = [repr(row) for row in zip(*table.to_pydict().values(), strict=True)]
    return table.take(sorted(range(len(keys)), key=keys.__getitem__))


def fit_table(
    table: pa.Table, preparing: PrepareOptions, model: ModelOptions, schedule: Schedule, device: str
) -> tuple[Encoder, Network]:
    """A tenth of the rows decide when to stop. A tiny table has none to spare, and is checked on all of its rows."""
    assert preparing.weight is not None
    table = _canonical(table, preparing.weight)
    lightning = logging.getLogger("lightning.pytorch")
    level = lightning.level
    with TemporaryDirectory(prefix="t2g-") as name, no_bars(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"lightning\.")
        source, folder = Path(name) / "X", Path(name) / "dataset"
        pq.write_table(table, source)
        if len(table) < FEWEST_TO_SPLIT:
            pq.write_table(table, valid := Path(name) / "valid")
            preparing = replace(preparing, valid=(str(valid),))
        try:
            prepare(source, folder, replace(preparing, fractions=(9, 1, 0)))
        except InputError as error:
            raise InputError(str(error).replace(str(source), "X")) from None
        dataset = Dataset(folder)
        accelerator = local_device(device).type
        schedule = schedule.for_table(dataset.rows, gpus=int(accelerator == "cuda"))
        data = TableDataModule(dataset, schedule.batch_size, model.seed)
        best = _KeepBest(schedule.steps(data.dataset.rows["train"]), schedule.patience)
        try:
            lightning.setLevel(logging.ERROR)
            Trainer(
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
            ).fit(Table2GraphModule(data, model), datamodule=data)
        finally:
            lightning.setLevel(level)
        return Encoder.load(folder), best.network.cpu().eval()
