"""What all of the kernels share: how they are compiled, and the forms in which they take a network."""

from typing import Any, NamedTuple

import numpy as np
from numba import njit

from data_pipeline.core.kernel_cache import cached_kernel
from t2g.backends.fused.vectors import HAS_AVX512

ZERO = np.float32(0)
# The blocks of the products are as large as the registers allow.
NODE_BLOCK = 4
VECTOR_BLOCK = 4 if HAS_AVX512 else 1

kernel: Any = cached_kernel(nogil=True, error_model="numpy")
subroutine: Any = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)  # type: ignore[call-overload]
"""For what only kernels call."""


class Sizes(NamedTuple):
    """The shape of a network."""

    columns: int
    nodes: int
    """The columns, padded to a multiple of NODE_BLOCK."""
    width: int
    layers: int
    outputs: int
    stride: int
    """Floats from one node to the next. It is no power of two, or all nodes would fall on the same cache lines."""
    node_of: Any
    """For each entry of a row: first the columns themselves, and then the column of each value of a list."""
    units: int
    """In each hidden layer, padded. 0 if there are none."""
    curved: Any
    """The columns that have a piecewise-linear embedding."""
    intervals: int
    knots: Any
    """(curved, intervals + 1), flat."""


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
    """Always float64."""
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
    transposed_first: Any
    transposed_second: Any
    masks: Any
    """(2, 32, units)."""
