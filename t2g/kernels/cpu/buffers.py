"""What all of the kernels share: how they are compiled, and the forms in which they take a network."""

from typing import Any, NamedTuple

import numpy as np
from numba import njit

from data_pipeline.kernel_cache import cached_kernel
from t2g.kernels.cpu.vectors import LANES

ZERO = np.float32(0)
NODE_BLOCK = 4

kernel: Any = cached_kernel(nogil=True, error_model="numpy")
subroutine: Any = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)  # type: ignore[call-overload]
"""The decorator for functions that only kernels call."""


class Sizes(NamedTuple):
    columns: int
    nodes: int
    """The columns, padded to a multiple of NODE_BLOCK."""
    vectors: tuple[int, ...]
    """Where each vector of a node starts. A tuple's length is part of its type, so kernels are compiled for a width."""
    layers: int
    outputs: int
    rows: int
    """The rows of a strip: those of a tile that go through the network together."""
    stride: int
    """Floats from one row to the next. It is no power of two, or all rows would fall on the same cache lines."""
    node_of: Any
    """The node of each entry of a row: first the columns themselves, and then the column of each value of a list."""
    units: int
    """The units in each hidden layer, padded. 0 if there are none."""
    curved: Any
    """The columns that have a piecewise-linear embedding."""
    intervals: int
    knots: Any
    """(curved, intervals + 1), flat. Infinities pad each curve's to whole vectors."""
    edge_starts: Any
    """Where each column's `neighbours` start in a settled graph, and then their end. Empty for a dense graph."""
    neighbours: Any


@subroutine
def width(s: Sizes) -> int:
    return LANES * len(s.vectors)


class Planes(NamedTuple):
    """Where the activations lie in the flat array `work`, as planes of (rows of a strip, nodes, width) floats.

    The first three have a plane for each layer, and `nodes` has one more.
    """

    nodes: int
    """X."""
    messages: int
    """X W."""
    mixed: int
    """A X W, which the backward pass replaces by its gradient."""
    message_gradient: int
    node_gradient: int
    """The gradient of the last X, and in the end that of the first."""
    end: int
    size: int


@subroutine
def planes(s: Sizes) -> Planes:
    size = s.rows * s.stride
    messages = (s.layers + 1) * size
    mixed = messages + s.layers * size
    message_gradient = mixed + s.layers * size
    return Planes(0, messages, mixed, message_gradient, message_gradient + size, message_gradient + 2 * size, size)


class Weights(NamedTuple):
    """Flat arrays: float32 for the weights, and float64 for their gradients."""

    slope: Any
    offset: Any
    layers: Any
    head: Any
    """(outputs, columns, width)."""
    graphs: Any
    """(graphs, nodes, nodes): the dense one, and then those that were sampled."""
    bias: Any
    """The bias is always float64."""
    curves: Any
    """(curved, intervals + 1, width): the embedding at each knot."""
    first_units: Any
    """(nodes * width, units)."""
    second_units: Any
    unit_biases: Any
    """(2, units)."""
    unit_head: Any
    """(outputs, units)."""


class Constants(NamedTuple):
    """What only training reads, and takes no gradient of. Flat float32 arrays."""

    transposed_layers: Any
    transposed_graphs: Any
    transposed_first: Any
    transposed_second: Any
    masks: Any
    """(2, 32, units)."""
