"""Asking for GPUs gives GPUs, or an error that names what to install. None of this needs one."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from cluster.launch import machine as devices
from cluster.launch.plan import Plan, WorkerInfo
from cluster.worker import rendezvous
from data_pipeline.errors import InputError
from t2g import devices as choice
from t2g.devices import TorchBuild
from tests.gpus import needs_cpu_build, pretend_v100, put_on_path
from tests.runs import untrained_run

ROOT = Path(__file__).parents[3]


@pytest.fixture
def v100(monkeypatch, tmp_path):
    pretend_v100(monkeypatch, tmp_path / "bin")


def gpu_plan(size):
    places = {"run": "", "dataset": "", "job": "job"}
    return Plan(workers=size, world_size=size, device="gpu", model={}, training={}, wait_seconds=20, **places)


@needs_cpu_build
@pytest.mark.parametrize("flags", ["--device gpu", "--gpus 1"])
def test_asking_a_cpu_build_for_gpus_names_the_wheel(t2g, v100, mixed_dataset, tmp_path, flags):
    outcome = t2g("train", mixed_dataset.folder, "--out", tmp_path / "run", *flags.split())
    assert outcome.status == 2 and "is a CPU build" in outcome.err and "--torch-backend cu126" in outcome.err
    assert not (tmp_path / "run").exists()


@needs_cpu_build
def test_scoring_refuses_a_gpu_in_the_same_words(t2g, v100, mixed_dataset, tmp_path):
    outcome = t2g("evaluate", untrained_run(mixed_dataset, tmp_path / "run"), "--device", "gpu")
    assert outcome.status == 2 and "is a CPU build" in outcome.err and "--torch-backend cu126" in outcome.err


@needs_cpu_build
def test_auto_warns_of_gpus_that_stay_idle_unless_they_are_hidden(v100, notes, monkeypatch):
    assert devices.device_for_workers("auto", 1) == "cpu" and "V100" in notes()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "1")
    assert devices.device_for_workers("auto", 1) == "cpu" and not notes()


def test_each_worker_needs_a_gpu_of_its_own(monkeypatch):
    monkeypatch.setattr(devices, "probe_in_subprocess", lambda seconds: choice.GpuProbe(count=2))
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
