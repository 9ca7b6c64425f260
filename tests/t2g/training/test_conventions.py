"""What users of Lightning expect of any LightningModule."""

import os
import shutil
from unittest import mock

import pytest
import torch
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.strategies import SingleDeviceStrategy

from data_pipeline import InputError, TableDataModule
from t2g import ModelOptions, Table2GraphModule
from tests.runs import training_state

pytestmark = pytest.mark.filterwarnings("ignore::lightning.pytorch.utilities.warnings.PossibleUserWarning")
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
PLAIN = {"scan": False, "crosses": 0, "blend": False, "hidden": 0, "graphs": 0, "value_dropout": 0}


def trainer_of(**settings):
    return Trainer(accelerator="cpu", **QUIET | {"enable_checkpointing": "callbacks" in settings} | settings)


def fit(dataset, options=PLAIN, kind=Table2GraphModule, batch_size=200, ckpt_path=None, **settings):
    data = TableDataModule(dataset, batch_size)
    module = kind(data, **options)
    trainer_of(**{"max_steps": 6, "limit_val_batches": 0} | settings).fit(module, data, ckpt_path=ckpt_path)
    return module


def assert_alike(module, other, tolerance):
    torch.testing.assert_close(module.state_dict(), other.state_dict(), atol=tolerance, rtol=0)


def test_a_checkpoint_loads_without_its_dataset_and_predicts_the_test_rows(mixed_dataset, tmp_path):
    folder = shutil.copytree(mixed_dataset.folder, tmp_path / "dataset")
    saving = ModelCheckpoint(tmp_path, monitor="valid_auc", mode="max")
    module = Table2GraphModule(data := TableDataModule(folder), ModelOptions(layers=3, cross=("age:city",)))
    trainer = trainer_of(max_epochs=4, callbacks=[saving, EarlyStopping("valid_loss")])
    trainer.fit(module, data)
    expected = torch.cat(trainer.predict(datamodule=data, ckpt_path="best"))
    assert len(expected) == mixed_dataset.rows["test"] and 0 < expected.min() < 0.2 < 0.8 < expected.max() < 1

    shutil.rmtree(folder)
    loaded = Table2GraphModule.load_from_checkpoint(saving.best_model_path)
    assert loaded.hparams == module.hparams and (loaded.hparams.layers, loaded.hparams.hidden) == (3, 128)
    found = torch.cat(trainer_of().predict(loaded, TableDataModule(mixed_dataset)))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    (scores,) = trainer_of().validate(loaded, TableDataModule(mixed_dataset), verbose=False)
    assert scores["valid_auc"] == pytest.approx(float(saving.best_model_score), abs=1e-3)


def test_a_loaded_module_trains_on_with_other_settings_but_not_on_another_table(mixed_dataset, clicks, tmp_path):
    module = fit(mixed_dataset)
    module.trainer.save_checkpoint(tmp_path / "weights.ckpt", weights_only=True)
    loaded = Table2GraphModule.load_from_checkpoint(tmp_path / "weights.ckpt", learning_rate=0.0)
    with pytest.raises(InputError, match="dataset that this module was trained on"):
        trainer_of(max_steps=2).fit(loaded, TableDataModule(clicks))
    trainer_of(max_steps=2).fit(loaded, TableDataModule(mixed_dataset))
    assert torch.equal(loaded.network.layers, module.network.layers)
    assert not torch.equal(loaded.network.embedding.table, module.network.embedding.table)


@mock.patch.dict(os.environ)
def test_seed_everything_decides_the_model_unless_a_seed_is_given(mixed_dataset):
    def layers(seed, **options):
        seed_everything(seed, verbose=False)
        return fit(mixed_dataset, PLAIN | options, max_steps=2).network.layers

    assert torch.equal(layers(1), layers(1)) and not torch.equal(layers(1), layers(2))
    data = TableDataModule(mixed_dataset)
    seeds = [Table2GraphModule(data, ModelOptions(seed=5), **PLAIN), Table2GraphModule(data, seed=0, **PLAIN)]
    assert (data.seed, [module.hparams.seed for module in seeds]) == (2, [5, 0])


def test_a_limit_that_no_gradient_reaches_changes_nothing(mixed_dataset):
    options = PLAIN | {"graphs": 2, "value_dropout": 10, "kernel": "torch"}
    clipped = fit(mixed_dataset, options, gradient_clip_val=1e9)
    assert clipped.fallback_reason == "the Trainer clips gradients"
    assert_alike(clipped, fit(mixed_dataset, options), 1e-6)


def test_accumulating_two_batches_is_one_batch_of_twice_the_size(mixed_dataset):
    options = PLAIN | {"lambda2": 0.0, "lambda3": 0.0}
    accumulated = fit(mixed_dataset, options, batch_size=96, accumulate_grad_batches=2)
    assert accumulated.step == accumulated.trainer.global_step == 6
    assert_alike(accumulated, fit(mixed_dataset, options | {"kernel": "torch"}, batch_size=192), 1e-5)


class Descent(Table2GraphModule):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=1.0)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.0), "interval": "step"}]


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_an_own_optimiser_moves_all_weights_by_the_clipped_gradient_under_its_scheduler(mixed_dataset, algorithm):
    before = Descent(TableDataModule(mixed_dataset), **PLAIN).network
    after = fit(mixed_dataset, kind=Descent, gradient_clip_val=1e-3, gradient_clip_algorithm=algorithm).network
    changes = [new - old for new, old in zip(after.parameters(), before.parameters(), strict=True)]
    size = torch.cat([each.flatten().double() for each in changes]).norm(2 if algorithm == "norm" else torch.inf)
    assert all(each.any() for each in changes) and size.item() == pytest.approx(1e-3, rel=1e-3)


class DenseAdamW(Table2GraphModule):
    def configure_optimizers(self):
        return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], lr=0.01)


def test_an_own_optimiser_without_the_table_learns_and_resumes_to_the_same_bits(mixed_dataset, tmp_path):
    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=50, save_top_k=-1)
    unbroken = fit(mixed_dataset, kind=DenseAdamW, max_steps=80, callbacks=[saving])
    assert unbroken.trainer.test(unbroken, TableDataModule(mixed_dataset), verbose=False)[0]["test_auc"] > 0.85
    resumed = fit(mixed_dataset, kind=DenseAdamW, max_steps=80, ckpt_path=tmp_path / "step=50.ckpt")
    torch.testing.assert_close(training_state(resumed), training_state(unbroken), atol=0, rtol=0)


class Unknown(SingleDeviceStrategy):
    pass


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"precision": "bf16-mixed"}, "precision='bf16-mixed'"),
        ({"strategy": Unknown()}, "Unknown is not supported"),
        ({"max_steps": -1, "max_epochs": -1}, "set max_epochs or max_steps"),
    ],
)
def test_what_cannot_work_is_refused_by_name(mixed_dataset, settings, cause):
    with pytest.raises(InputError, match=cause):
        fit(mixed_dataset, **settings)
