"""Open a device in this process, and make sure that it computes. As a program, it prints a `GpuProbe` as JSON."""

import json
import socket
import warnings
from dataclasses import asdict

import torch

from data_pipeline.errors import InputError
from t2g.devices import GpuProbe, advice_for, choose_device, installed_gpus, machine_gpus, require_gpu_build, unusable


def local_device(asked: str) -> torch.device:
    """Choose and open the device for work within this process. `asked` is auto, cpu, or gpu (or cuda)."""
    return open_device(choose_device("gpu" if asked == "cuda" else asked, lambda: machine_gpus(probe_gpus)))


def probe_gpus() -> GpuProbe:
    """Count the GPUs, and try the first."""
    count = torch.cuda.device_count()
    try:
        open_device("gpu")
    except InputError as error:
        return GpuProbe(count, fault=str(error))
    return GpuProbe(count)


def open_device(kind: str, local_rank: int = 0) -> torch.device:
    """Open a device of a kind that `choose_device` has returned. A worker's GPU becomes the current device.

    torch also counts GPUs for which it has no kernels, or whose driver is too old. Only an operation shows that.
    """
    if kind != "gpu":
        return torch.device("cpu")
    require_gpu_build()
    node = socket.gethostname()
    count = torch.cuda.device_count()
    if not count:
        raise unusable(
            f"torch sees no GPU on {node}. Check nvidia-smi and CUDA_VISIBLE_DEVICES there, "
            "and that the job or the container was given GPUs."
        )
    # A scheduler that binds a GPU to each task shows it as the only one.
    device = torch.device("cuda", local_rank % count)
    try:
        _compute_on(device)
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        cause = str(error).strip().splitlines()[0].rstrip(".")
        fault = f"torch {torch.__version__} cannot compute on GPU {device.index} of {node}: {cause}."
        remedy = advice_for(installed_gpus())
        if any(sign in cause for sign in ("out of memory", "busy", "ALLOC_FAILED")):
            remedy = "Another process holds it: see nvidia-smi, and choose a free GPU with CUDA_VISIBLE_DEVICES."
        raise unusable(f"{fault} {remedy}") from None
    return device


def _compute_on(device: torch.device) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's own account of a mismatch is a page long
        torch.cuda.set_device(device)
        ones = torch.ones(8, 8, device=device)
        (ones @ ones).sum().item()


if __name__ == "__main__":
    print(json.dumps(asdict(probe_gpus())))
