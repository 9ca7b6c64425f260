"""Sums in 64-bit fixed point. Integers add up to the same in any order, so a GPU may add them with atomics."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

ONE = 2.0**32
"""So a sum resolves 2e-10, and reaches 2e9."""


def on_grid(values: Tensor) -> Tensor:
    """Floats as fixed point holds them. Float64 sums of these are exact up to 2^21, and so the same in any order."""
    return (values * ONE).trunc_().div_(ONE)


def to_fixed(values: Tensor) -> Tensor:
    return (values * ONE).long()


def from_fixed(sums: Tensor) -> Tensor:
    return sums.float() / ONE
