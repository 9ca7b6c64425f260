"""The choice of a device, and the advice for a GPU that cannot be used. None of this needs one."""

import os
from unittest import mock

import pytest
import torch

from data_pipeline.errors import InputError
from t2g import Table2GraphRegressor
from t2g import devices as choice
from t2g import torch_devices as opening
from t2g.devices import Gpu, advice_for
from tests.gpus import needs_cpu_build, pretend_v100


@pytest.fixture
def v100(monkeypatch, tmp_path):
    pretend_v100(monkeypatch, tmp_path / "bin")


@pytest.mark.parametrize(
    ("asked", "supply", "chosen"),
    [
        ("cpu", None, "cpu"),
        ("auto", choice.GpuSupply(expected=False, fault="no GPU"), "cpu"),
        ("auto", choice.GpuSupply(expected=True), "gpu"),
        ("gpu", choice.GpuSupply(expected=False), "gpu"),
    ],
)
def test_auto_takes_gpus_where_they_are_expected(asked, supply, chosen):
    assert choice.choose_device(asked, lambda: supply) == chosen


@pytest.mark.parametrize(("asked", "expected"), [("auto", True), ("gpu", False)])
def test_gpus_that_were_asked_for_or_expected_are_never_replaced_by_cpus(asked, expected):
    with pytest.raises(InputError, match="too old"):
        choice.choose_device(asked, lambda: choice.GpuSupply(expected=expected, fault="the driver is too old"))


@needs_cpu_build
@pytest.mark.parametrize("device", ["gpu", "cuda"])
def test_an_estimator_that_asks_a_cpu_build_for_a_gpu_names_the_wheel(v100, device):
    with pytest.raises(InputError, match=r"is a CPU build.*cu126"):
        Table2GraphRegressor(device=device).fit([[i, i % 3] for i in range(30)], [i / 2 for i in range(30)])


@pytest.mark.parametrize(
    ("capability", "driver", "advice"),
    [
        (9.0, "580.65.06", ", install torch's cu130 wheel"),
        (9.0, "535.104.05", ", install torch's cu126 wheel"),
        (7.0, "580.65.06", ", install torch's cu126 wheel"),
        (7.5, "515.48", "update the driver to 525 or later, and install torch's cu126 wheel"),
        (10.0, "570.86", "update the driver to 580 or later, and install torch's cu130 wheel"),
        (3.7, "515.48", "No wheel of torch supports"),
    ],
)
def test_the_wheel_follows_the_gpu_and_its_driver(capability, driver, advice):
    assert advice in advice_for([Gpu("a GPU", capability, driver)])


@pytest.mark.parametrize(
    ("variable", "value", "allocated"),
    [("SLURM_GPUS_ON_NODE", "2", True), ("SLURM_GPUS_ON_NODE", "0", False), ("SLURM_STEP_GPUS", "0", True)],
)
def test_slurm_tells_of_gpus_by_a_count_or_by_their_indices(variable, value, allocated):
    with mock.patch.dict(os.environ, {variable: value}, clear=True):
        assert choice.allocated_gpus() == allocated


@pytest.mark.parametrize(
    ("failure", "remedy"),
    [("no kernel image is available for execution on the device", "cu126 wheel"), ("out of memory", "a free GPU")],
)
def test_a_gpu_that_is_counted_and_cannot_compute_is_an_error(v100, monkeypatch, failure, remedy):
    def fail(device):
        raise RuntimeError(f"CUDA error: {failure}\nCompile with TORCH_USE_CUDA_DSA.")

    monkeypatch.setattr(opening, "require_gpu_build", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", fail)
    with pytest.raises(InputError, match=f"cannot compute on GPU 0 .*{failure}.*{remedy}"):
        opening.open_device("gpu")


@pytest.mark.parametrize(("visible", "index"), [(1, 0), (4, 3)])
def test_a_rank_takes_its_own_gpu_whether_it_sees_one_or_all(monkeypatch, visible, index):
    monkeypatch.setattr(opening, "require_gpu_build", lambda: None)
    monkeypatch.setattr(opening, "_compute_on", lambda device: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    assert opening.open_device("gpu", 3) == torch.device("cuda", index)
