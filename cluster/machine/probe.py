"""Open a GPU and compute on it. As a program, this tries the first GPU and prints what it found as JSON."""

import json
import socket
import warnings

import torch

from cluster.machine.nvidia import installed_gpus
from cluster.machine.wheels import advice_for, require_gpu_build, unusable
from data_pipeline.core.errors import InputError


def open_gpu(local_rank: int) -> torch.device:
    """Make this worker's GPU the current device.

    torch also counts GPUs for which it has no kernels, or whose driver is too old. Only an operation shows that.
    """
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
        raise unusable(f"{fault} {_remedy(cause)}") from None
    return device


def _compute_on(device: torch.device) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's own account of a mismatch is a page long
        torch.cuda.set_device(device)
        ones = torch.ones(8, 8, device=device)
        (ones @ ones).sum().item()


def _remedy(cause: str) -> str:
    if any(sign in cause for sign in ("out of memory", "busy", "ALLOC_FAILED")):
        return "Another process holds it: see nvidia-smi, and choose a free GPU with CUDA_VISIBLE_DEVICES."
    return advice_for(installed_gpus())


def _findings() -> dict[str, int | str | None]:
    fault = None
    try:
        open_gpu(0)
    except InputError as error:
        fault = str(error)
    return {"count": torch.cuda.device_count(), "fault": fault}


if __name__ == "__main__":
    print(json.dumps(_findings()))
