"""A kernel that is wrong, broken or slow never trains a model."""

import time

import pytest
from lightning.pytorch import Trainer

from data_pipeline import TableDataModule
from t2g import ModelOptions, Table2GraphModule
from t2g.kernels.gpu.replayed_step import TritonBackend
from t2g.kernels.reference import TorchBackend
from t2g.kernels.self_check import check_backend, diagnose
from tests.kernels.problems import DEVICE, gpu, problem

pytestmark = pytest.mark.filterwarnings("ignore::lightning.pytorch.utilities.warnings.PossibleUserWarning")
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "limit_val_batches": 0}


class Wrong(TorchBackend):
    def table_optimizer(self, table, rate):
        return super().table_optimizer(table, 2 * rate)


class Broken(TorchBackend):
    def start(self, batch_size):
        raise RuntimeError("a long account\nptxas fatal")


class Slow(TorchBackend):
    def train(self, batches):
        time.sleep(0.5)
        return super().train(batches)


@pytest.mark.parametrize(
    ("backend", "cause"),
    [(Wrong, "differs from plain PyTorch by"), (Broken, "(RuntimeError: ptxas fatal)"), (Slow, "times as long")],
)
def test_the_verdict_names_the_cause(backend, cause):
    assert cause in check_backend(backend, problem(), "32").failure


def fit(dataset, kernel, device, **options):
    module = Table2GraphModule(data := TableDataModule(dataset), ModelOptions(**options), kernel)
    Trainer(accelerator=device, devices=1, max_steps=2, **QUIET).fit(module, data)
    return module


def test_where_triton_was_asked_for_and_cannot_run_the_run_says_why(clicks, monkeypatch, notes):
    assert fit(clicks, "triton", DEVICE.type, model="fm").kernel_in_use == "torch"
    assert "plain PyTorch takes the steps: the Triton kernel is for Table2Graph's trunk" in notes()
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert fit(clicks, "triton", "cpu").kernel_in_use == "torch"
    assert "the Triton kernel is for GPUs" in notes()


@gpu
def test_a_gpu_takes_triton_unless_its_check_fails(clicks, monkeypatch, notes):
    assert fit(clicks, "auto", "cuda").kernel_in_use == "triton"
    monkeypatch.setattr(TritonBackend, "table_optimizer", lambda *given: TorchBackend.table_optimizer(*given[:2], 1.0))
    assert fit(clicks, "auto", "cuda").kernel_in_use == "torch"
    assert "plain PyTorch takes the steps: the kernel differs" in notes()


@gpu
def test_the_doctor_finds_the_kernels_well():
    ok, message = diagnose(DEVICE)
    assert ok, message
