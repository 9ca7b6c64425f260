"""`data_pipeline.core.randomness.uniform` on any device, to the bit."""

import torch
from torch import Tensor


def signed(number: int) -> int:
    """The int64 with the same bits."""
    return number - (number >> 63 << 64)


def _shifted(values: Tensor, by: int) -> Tensor:
    """torch has no unsigned shift."""
    return (values >> by) & ((1 << 64 - by) - 1)


def uniform_on(device: torch.device, start: int, stop: int, key: int | Tensor) -> Tensor:
    """key: the stream's, as `signed` gives it."""
    values = torch.arange(start, stop, device=device) * signed(0x9E3779B97F4A7C15) + key
    values = (values ^ _shifted(values, 30)) * signed(0xBF58476D1CE4E5B9)
    values = (values ^ _shifted(values, 27)) * signed(0x94D049BB133111EB)
    return _shifted(values ^ _shifted(values, 31), 11).double() * 2.0**-53
