"""The LightningModule logs its loss and resumes, under a user's own Trainer."""

import csv

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from data_pipeline import TableDataModule
from t2g import ModelOptions, Table2GraphModule
from t2g.kernels.support import is_interpreted
from tests.runs import training_state

pytestmark = pytest.mark.filterwarnings("ignore::lightning.pytorch.utilities.warnings.PossibleUserWarning")
BATCH_SIZE = 600
"""An epoch of the mixed dataset then has 4 steps."""
FORMS = {
    "fused": {"hidden": 0, "frequencies": 0},
    "torch": {"hidden": 8},
    "triton": {"hidden": 0, "frequencies": 0, "graphs": 1},
}


class Losses(Callback):
    def __init__(self):
        self.by_step = {}

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.by_step[module.step] = float(outputs["loss"])


def fit(dataset, kernel, *callbacks, ckpt_path=None, **settings):
    data = TableDataModule(dataset, 32 if kernel == "triton" else BATCH_SIZE)  # its interpreter is slow
    module = Table2GraphModule(data, ModelOptions(**FORMS[kernel]), "auto" if kernel == "fused" else kernel)
    losses = Losses()
    defaults = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    trainer = Trainer(
        accelerator="cpu", callbacks=[losses, *callbacks], enable_checkpointing=bool(callbacks), **defaults | settings
    )
    trainer.fit(module, datamodule=data, ckpt_path=ckpt_path)
    assert module.kernel_in_use == kernel
    return module, losses.by_step


@pytest.mark.parametrize(
    ("kernel", "saving", "settings"),
    [
        ("fused", {"every_n_train_steps": 1}, {"max_epochs": 3}),
        ("fused", {"every_n_train_steps": 1}, {"max_steps": 11, "limit_val_batches": 0}),
        ("fused", {"save_on_train_epoch_end": True}, {"max_epochs": 3}),
        ("fused", {"save_on_train_epoch_end": True}, {"max_epochs": 3, "limit_val_batches": 0}),
        ("fused", {"save_on_train_epoch_end": False}, {"max_epochs": 3, "val_check_interval": 2}),
        ("torch", {"every_n_train_steps": 3}, {"max_epochs": 3}),
        pytest.param(
            "triton",
            {"every_n_train_steps": 1},
            {"max_steps": 3, "limit_val_batches": 0},
            marks=pytest.mark.skipif(not is_interpreted(), reason="Triton runs on a CPU only under its interpreter"),
        ),
    ],
    ids=[
        "each step",
        "each step, no validation",
        "each epoch",
        "each epoch, no validation",
        "validations",
        "torch",
        "triton",
    ],
)
def test_a_run_resumed_from_ckpt_path_ends_with_the_bits_of_an_unbroken_one(
    mixed_dataset, tmp_path, kernel, saving, settings
):
    checkpoints = ModelCheckpoint(tmp_path, "{step}", auto_insert_metric_name=False, save_top_k=-1, **saving)
    unbroken, losses = fit(mixed_dataset, kernel, checkpoints, **settings)
    paths = [path for path in tmp_path.glob("*.ckpt") if int(path.stem) < unbroken.step]
    assert len(paths) >= 2

    for path in paths:
        resumed, later_losses = fit(mixed_dataset, kernel, ckpt_path=path, **settings)
        assert later_losses == {step: loss for step, loss in losses.items() if step > int(path.stem)}, path.name
        torch.testing.assert_close(training_state(resumed), training_state(unbroken), rtol=0, atol=0)


def test_the_loss_is_logged_as_often_as_the_trainer_asks(mixed_dataset, tmp_path):
    logger = CSVLogger(tmp_path, name="", version="")
    module, losses = fit(mixed_dataset, "fused", max_steps=10, logger=logger, log_every_n_steps=3, limit_val_batches=0)
    with (tmp_path / "metrics.csv").open() as file:
        logged = {int(row["step"]) + 1: float(row["train_loss"]) for row in csv.DictReader(file)}
    assert logged == pytest.approx({step: losses[step] for step in (3, 6, 9)})
    assert float(module.trainer.callback_metrics["train_loss"]) == pytest.approx(losses[9])
