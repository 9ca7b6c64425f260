"""The step that GPUs take, in which the host never waits. Here a CPU takes it too."""

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer

from data_pipeline import TableDataModule
from data_pipeline.randomness import stream, uniform
from t2g import ModelOptions, Table2GraphModule
from t2g.numerics import signed, uniform_on
from tests.kernels.problems import Waits, gpu
from tests.runs import training_state

pytestmark = pytest.mark.filterwarnings("ignore::lightning.pytorch.utilities.warnings.PossibleUserWarning")
DEVICES = ["cpu", pytest.param("cuda", marks=gpu)]
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "limit_val_batches": 0}


class Watched(Table2GraphModule):
    def training_step(self, batch, index):
        with Waits() as waits:
            results = super().training_step(batch, index)
        self.waits = [*getattr(self, "waits", []), waits.found]
        return results


def fit(dataset, device, asynchronous, steps=21, kind=Watched, kernel="torch", **options):
    module = kind(data := TableDataModule(dataset), ModelOptions(**{"precision": "32"} | options), kernel)
    module.learner.asynchronous = asynchronous
    Trainer(accelerator=device, devices=1, max_steps=steps, **QUIET).fit(module, data)
    return module


@pytest.mark.parametrize("device", DEVICES)
def test_the_host_waits_in_every_twentieth_step_alone_and_the_model_is_the_same(clicks, device):
    usual, ours = fit(clicks, "cpu", False), fit(clicks, device, True)
    assert all(usual.waits) and {step: found for step, found in enumerate(ours.waits, 1) if found}.keys() == {20}
    tolerance = 1e-6 if device == "cpu" else 1e-3
    torch.testing.assert_close(
        training_state(ours), training_state(usual), atol=tolerance, rtol=1e-5, check_device=False
    )


def test_a_loss_that_is_not_finite_is_found_before_a_checkpoint_takes_it(clicks, tmp_path):
    module = fit(clicks, "cpu", True, steps=5, learning_rate=1e30)
    with pytest.raises(FloatingPointError):
        module.trainer.save_checkpoint(tmp_path / "last.ckpt")


@pytest.mark.parametrize("device", DEVICES)
def test_draws_on_a_device_are_those_of_numpy(device):
    assert np.array_equal(
        uniform_on(device, 5, 9000, signed(stream(3, "key"))).cpu().numpy(), uniform(np.arange(5, 9000), 3, "key")
    )


@gpu
@pytest.mark.parametrize("precision", ["32", "bf16"])
def test_a_compiled_network_trains_as_the_plain_one_does(clicks, precision):
    plain, compiled = (
        fit(clicks, "cuda", True, 5, Table2GraphModule, x, precision=precision) for x in ("torch", "compiled")
    )
    assert torch.allclose(plain.adjacency(), compiled.adjacency(), atol=0.02)
