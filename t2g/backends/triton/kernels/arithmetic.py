"""What every kernel computes with: matrix products, sums in fixed point, and random bits."""

import triton
import triton.language as tl

from data_pipeline.dataset import order
from t2g.numerics import fixed_point

TILE = tl.constexpr(order.TILE)
ONE = tl.constexpr(fixed_point.ONE)
LARGEST_TERM = tl.constexpr(fixed_point.LARGEST_TERM)


@triton.jit
def operand(values: tl.tensor, PRODUCTS: tl.constexpr) -> tl.tensor:
    """Values in the type in which they are multiplied."""
    return values.to(tl.bfloat16 if PRODUCTS == "bf16" else tl.float32)


@triton.jit
def product(left: tl.tensor, right: tl.tensor, total: tl.tensor, PRODUCTS: tl.constexpr) -> tl.tensor:
    """total + left @ right, summed in float32. total may be None."""
    return tl.dot(left, right, total, input_precision="ieee" if PRODUCTS == "bf16" else PRODUCTS)


@triton.jit
def to_fixed(values: tl.tensor) -> tl.tensor:
    return (values.to(tl.float32) * ONE).to(tl.int64)


@triton.jit
def from_fixed(sums: tl.tensor) -> tl.tensor:
    return sums.to(tl.float32) * (1.0 / ONE)


@triton.jit
def add_fixed(sums: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Integers add up to the same in any order, so these atomics give the same bits in every run."""
    tl.atomic_add(sums, to_fixed(values), mask=mask, sem="relaxed")


@triton.jit
def count_overflows(values: tl.tensor) -> tl.tensor:
    """How many of the values fixed point cannot hold, NaN among them."""
    return tl.sum(tl.where(tl.abs(values) < LARGEST_TERM, 0, 1))


@triton.jit
def random_bits(index: tl.tensor, key: tl.tensor) -> tl.tensor:
    """The 53 bits, as int64, from which `data_pipeline.core.randomness.uniform` makes its number."""
    bits = index.to(tl.uint64) * 0x9E3779B97F4A7C15 + key.to(tl.uint64, bitcast=True)
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return ((bits ^ (bits >> 31)) >> 11).to(tl.int64)
