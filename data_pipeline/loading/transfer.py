"""Copies to a device that do not make the host wait for it."""

import numpy as np
import torch
from torch import Tensor


def staging(shape: tuple[int, ...], dtype: np.dtype, device: torch.device) -> Tensor:
    """An empty tensor on the host. For a GPU it is pinned, since a copy from other memory waits for the device."""
    kind = torch.from_numpy(np.empty(0, dtype)).dtype
    return torch.empty(shape, dtype=kind, pin_memory=device.type == "cuda")


def send(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """The values on the device. On a CPU they are not copied."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if tensor.is_cpu and device.type == "cuda" else tensor


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    """A copy on the device."""
    staged = staging(values.shape, values.dtype, device)
    np.copyto(staged.numpy(), values)
    return staged.to(device, non_blocking=True)
