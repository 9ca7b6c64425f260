"""Arithmetic that gives the same bits in every run: sums in fixed point, random draws and indexing."""

import torch
from torch import Tensor
from torch.nn.functional import embedding

ONE = 2.0**32
"""The unit of fixed point, with which a sum resolves 2e-10, and reaches 2e9."""


def on_grid(values: Tensor) -> Tensor:
    """Floats as fixed point holds them. Float64 sums of these are exact up to 2^21, and so the same in any order."""
    return (values * ONE).trunc_().div_(ONE)


def signed(number: int) -> int:
    """The int64 with the same bits."""
    return number - (number >> 63 << 64)


def _shifted(values: Tensor, by: int) -> Tensor:
    """An unsigned right shift, which torch lacks."""
    return (values >> by) & ((1 << 64 - by) - 1)


def uniform_on(device: torch.device, start: int, stop: int, key: int | Tensor) -> Tensor:
    """The uniform draws from `start` to `stop` of a stream, on a device. key: the stream's, as `signed` gives it."""
    values = torch.arange(start, stop, device=device) * signed(0x9E3779B97F4A7C15) + key
    values = (values ^ _shifted(values, 30)) * signed(0xBF58476D1CE4E5B9)
    values = (values ^ _shifted(values, 27)) * signed(0x94D049BB133111EB)
    return _shifted(values ^ _shifted(values, 31), 11).double() * 2.0**-53


def take_rows(values: Tensor, index: Tensor) -> Tensor:
    """values[index], for an index of any shape, with repeats.

    On a GPU the backward passes of `index_select` and `gather` add floats by atomics, in any order. That of
    `embedding` sorts first. On a CPU all add in order, and `index_select` is the fastest.
    """
    rows = values.reshape(len(values), -1)
    taken = rows.index_select(0, index.flatten()) if values.is_cpu else embedding(index.flatten(), rows)
    return taken.view(*index.shape, *values.shape[1:])
