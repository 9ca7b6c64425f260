"""Stand-ins for the programs that tell of GPUs."""

import os

import pytest

from t2g.devices import torch_build

needs_cpu_build = pytest.mark.skipif(torch_build().has_gpu_support, reason="this is about the CPU build of torch")


def put_on_path(monkeypatch, folder, name, script):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")


def pretend_v100(monkeypatch, folder):
    put_on_path(monkeypatch, folder, "nvidia-smi", "echo 'Tesla V100-SXM2-16GB, 7.0, 580.65.06'")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
