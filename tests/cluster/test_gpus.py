"""Asking for GPUs gives GPUs, or an error that names what to install. None of this needs one."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from cluster.launchers.plan import Plan, WorkerInfo
from cluster.machine import devices
from cluster.worker import rendezvous
from data_pipeline.core.errors import InputError
from t2g.devices import choice, opening
from t2g.devices.nvidia import Gpu
from t2g.devices.wheels import TorchBuild, advice_for
from tests.gpus import needs_cpu_build, put_on_path

ROOT = Path(__file__).parents[2]


@pytest.fixture
def v100(monkeypatch, tmp_path):
    put_on_path(monkeypatch, tmp_path / "bin", "nvidia-smi", "echo 'Tesla V100-SXM2-16GB, 7.0, 580.65.06'")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def gpu_plan(size):
    places = {"run": "", "dataset": "", "job": "job"}
    return Plan(workers=size, world_size=size, device="gpu", model={}, training={}, wait_seconds=20, **places)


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


@needs_cpu_build
@pytest.mark.parametrize("flags", ["--device gpu", "--gpus 1"])
def test_asking_a_cpu_build_for_gpus_names_the_wheel(t2g, v100, mixed_dataset, tmp_path, flags):
    outcome = t2g("train", mixed_dataset.folder, "--out", tmp_path / "run", *flags.split())
    assert outcome.status == 2 and "is a CPU build" in outcome.err and "--torch-backend cu126" in outcome.err
    assert not (tmp_path / "run").exists()


@needs_cpu_build
def test_auto_warns_of_gpus_that_stay_idle_unless_they_are_hidden(v100, notes, monkeypatch):
    assert devices.device_for_workers("auto", 1) == "cpu" and "V100" in notes()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "1")
    assert devices.device_for_workers("auto", 1) == "cpu" and not notes()


@pytest.mark.parametrize(
    ("variable", "value", "allocated"),
    [("SLURM_GPUS_ON_NODE", "2", True), ("SLURM_GPUS_ON_NODE", "0", False), ("SLURM_STEP_GPUS", "0", True)],
)
def test_slurm_tells_of_gpus_by_a_count_or_by_their_indices(variable, value, allocated):
    with mock.patch.dict(os.environ, {variable: value}, clear=True):
        assert choice.allocated_gpus() == allocated


def test_each_worker_needs_a_gpu_of_its_own(monkeypatch):
    monkeypatch.setattr(devices, "probe_in_subprocess", lambda seconds: choice.Probe(count=2))
    monkeypatch.setattr(choice, "torch_build", lambda: TorchBuild("2.13.0", has_gpu_support=True))
    assert devices.device_for_workers("auto", 2) == "gpu"
    with pytest.raises(InputError, match=r"more workers \(3\) than GPUs \(2\)"):
        devices.device_for_workers("auto", 3)


@needs_cpu_build
def test_the_probes_own_process_reports_its_fault():
    found = devices.probe_in_subprocess()
    assert found.count == 0 and "is a CPU build" in found.fault


@needs_cpu_build
def test_a_worker_with_a_cpu_build_says_so(tmp_path):
    with pytest.raises(InputError, match="is a CPU build"):
        rendezvous.join_process_group(gpu_plan(1), WorkerInfo(), tmp_path)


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
        opening.open_gpu(0)


@pytest.mark.parametrize(("visible", "index"), [(1, 0), (4, 3)])
def test_a_rank_takes_its_own_gpu_whether_it_sees_one_or_all(monkeypatch, visible, index):
    monkeypatch.setattr(opening, "require_gpu_build", lambda: None)
    monkeypatch.setattr(opening, "_compute_on", lambda device: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    assert opening.open_gpu(3) == torch.device("cuda", index)


def form_groups(monkeypatch, uuids):
    """Two ranks, with stand-ins for their GPUs and for NCCL. Returns what each asked of `init_process_group`."""
    asked = {}
    store = dist.HashStore()
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid=uuids[device.index]))
    monkeypatch.setattr(dist, "init_process_group", lambda backend, rank, **rest: asked.update({rank: rest}))

    def form(rank):
        rendezvous.form_process_group(gpu_plan(2), WorkerInfo(rank=rank), torch.device("cuda", rank), store)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(form, range(2)))
    return asked


def test_the_process_group_is_told_each_ranks_gpu(monkeypatch):
    asked = form_groups(monkeypatch, ["a", "b"])
    assert [asked[rank]["device_id"] for rank in (0, 1)] == [torch.device("cuda", 0), torch.device("cuda", 1)]


def test_ranks_that_would_share_a_gpu_are_named(monkeypatch):
    with pytest.raises(InputError, match="ranks 0, 1 would share GPU a"):
        form_groups(monkeypatch, ["a", "a"])


@pytest.mark.parametrize(
    ("gres", "flags", "backend"),
    [("gpu:a100:4", [], "default"), ("'(null)'", [], "cpu"), ("'(null)'", ["TORCH_BACKEND=cu126"], "cu126")],
)
def test_make_takes_the_cpu_build_only_where_no_gpu_is_in_reach(monkeypatch, tmp_path, gres, flags, backend):
    put_on_path(monkeypatch, tmp_path / "bin", "nvidia-smi", "exit 9")
    put_on_path(monkeypatch, tmp_path / "bin", "sinfo", f"echo {gres}")
    put_on_path(monkeypatch, tmp_path / "bin", "uname", "echo Linux")
    for inherited in ("MAKEFLAGS", "TORCH_BACKEND"):
        monkeypatch.delenv(inherited, raising=False)
    command = ["make", "--dry-run", f"VENV={tmp_path}/venv", *flags, f"{tmp_path}/venv/.torch"]
    assert f"backend={backend};" in subprocess.check_output(command, cwd=ROOT, text=True)
