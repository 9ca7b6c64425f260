"""A network's dense weights and piecewise-linear curves, and their gradients, in the form that the kernels take.

The ramps' weights are summed up to each knot once in a step. A number then costs two vectors, however many ramps.
"""

from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

import numpy as np

from t2g.kernels.cpu.buffers import ZERO, Sizes, Weights, planes, subroutine, width
from t2g.kernels.cpu.vectors import LANES, add_to, fma, load, read, splat, store, total, where_positive
from t2g.model.layers import RAMP_HEIGHT, SHORTEST_RAMP, layer_scale

Arrays = Mapping[str, np.ndarray]
"""A network's weights and buffers, under the names that its file gives them."""
CURVES = "embedding.curves.weights"
KNOTS = "embedding.curves.knots"


def padded_knots(knots: np.ndarray) -> np.ndarray:
    """The knots as the kernels search them: each curve's fill whole vectors."""
    return np.pad(knots.astype(np.float32), ((0, 0), (0, -knots.shape[1] % LANES)), constant_values=np.inf).ravel()


def ramp_heights(knots: np.ndarray) -> np.ndarray:
    """Each ramp's height, (columns, intervals, 1). knots: (columns, intervals + 1)."""
    return RAMP_HEIGHT * (np.diff(knots) >= SHORTEST_RAMP)[..., None]


def values_at_knots(weights: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """The curves' vectors at their knots, (columns, intervals + 1, d)."""
    climbed = np.cumsum(weights * heights, axis=1)
    at_first = -climbed[:, -1:] / 2
    return np.concatenate([at_first, at_first + climbed], axis=1)


def ramp_gradients(at_knots: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """The gradient of the ramps' weights, given that of `values_at_knots`."""
    up_to = np.cumsum(at_knots, axis=1)
    return (up_to[:, -1:] / 2 - up_to[:, :-1]) * heights


@subroutine
def _interval(s: Sizes, curve: int, number: float) -> tuple[int, Any]:
    """The knot at or before the number, among those of all curves, and how far the number is toward the next."""
    count = (s.intervals // LANES + 1) * LANES
    above = splat(ZERO)
    for at in range(curve * count, (curve + 1) * count, LANES):  # a binary search would mispredict its branches
        above = above + where_positive(load(s.knots, at) + splat(-number), splat(np.float32(1)))
    knot: Any = min(max(count - np.intp(total(above)) - 1, 0), s.intervals - 1)
    start = read(s.knots, curve * count + knot)
    length = max(read(s.knots, curve * count + knot + 1) - start, np.float32(SHORTEST_RAMP))
    return curve * (s.intervals + 1) + knot, min(max((number - start) / length, ZERO), np.float32(1))


@subroutine
def add_curves(s: Sizes, w: Weights, numbers: Any, first_row: int, work: Any) -> None:
    """Add the piecewise-linear embeddings to X_0. numbers: (rows, entries)."""
    d = width(s)
    for curve in range(len(s.curved)):
        node = s.curved[curve]
        for r in range(s.rows):
            knot, share = _interval(s, curve, read(numbers, (first_row + r) * len(s.node_of) + node))
            for e in range(0, d, LANES):
                at = r * s.stride + node * d + e
                vector = fma(splat(np.float32(1) - share), load(w.curves, knot * d + e), load(work, at))
                store(work, at, fma(splat(share), load(w.curves, (knot + 1) * d + e), vector))


@subroutine
def curves_backward(s: Sizes, numbers: Any, first_row: int, work: Any, sums: Weights) -> None:
    gradients = planes(s).node_gradient
    d = width(s)
    for curve in range(len(s.curved)):
        node = s.curved[curve]
        for r in range(s.rows):
            knot, share = _interval(s, curve, read(numbers, (first_row + r) * len(s.node_of) + node))
            for e in range(0, d, LANES):
                gradient = load(work, gradients + r * s.stride + node * d + e)
                add_to(sums.curves, knot * d + e, fma(splat(np.float32(1) - share), gradient, splat(ZERO)))
                add_to(sums.curves, (knot + 1) * d + e, fma(splat(share), gradient, splat(ZERO)))


class WeightView(NamedTuple):
    """A view of one weight, or of its gradient, in the kernels' flat arrays."""

    name: str
    values: np.ndarray
    """The values in the weight's own shape."""
    scale: float = 1.0
    """A linear layer's scale, which the kernels' form includes."""


class WeightLayout:
    """The shapes of the fields of `Weights`, with one graph."""

    def __init__(self, arrays: Arrays, sizes: Sizes) -> None:
        self.arrays = arrays
        self.ramp_heights = ramp_heights(arrays[KNOTS]) if len(sizes.curved) else None
        d = LANES * len(sizes.vectors)
        self.shapes = Weights(
            slope=(sizes.columns, 1, d),
            offset=(sizes.columns, 1, d),
            layers=(sizes.layers, d, d),
            head=(sizes.outputs, sizes.columns * d),
            graphs=(sizes.nodes, sizes.nodes),
            bias=(sizes.outputs,),
            curves=(len(sizes.curved), sizes.intervals + 1, d),
            first_units=(sizes.nodes * d, sizes.units),
            second_units=(sizes.units, sizes.units),
            unit_biases=(2, sizes.units),
            unit_head=(sizes.outputs, sizes.units),
        )
        self.starts = np.cumsum([0, *(-(-prod(shape) // LANES) * LANES for shape in self.shapes)]).tolist()
        self.size = self.starts[-1]

    def split(self, vector: np.ndarray) -> Weights:
        """Views of a vector's first `size` numbers."""
        places = zip(self.starts, self.shapes, strict=False)
        return Weights(*(vector[start : start + prod(shape)] for start, shape in places))

    def shaped(self, flat: Weights) -> Weights:
        """Views of the same arrays."""
        return Weights(*(values[: prod(shape)].reshape(shape) for values, shape in zip(flat, self.shapes, strict=True)))

    def views(self, flat: Weights) -> list[WeightView]:
        """Views of all weights but those of the graph and the curves, which the kernels take in another form."""
        shaped = self.shaped(flat)
        views = [
            WeightView("embedding.slope", shaped.slope),
            WeightView("embedding.offset", shaped.offset),
            WeightView("layers", shaped.layers),
        ]
        if shaped.head.size:
            views += [WeightView("bias", shaped.bias), self._of_linear_layer("head", shaped.head.T)]
        if not shaped.unit_head.size:
            return views
        for layer, matrix in enumerate((shaped.first_units, shaped.second_units)):
            name = f"correction.hidden.{layer}"
            bias = shaped.unit_biases[layer, : len(self.arrays[f"{name}.bias"])]
            views += [self._of_linear_layer(name, matrix), WeightView(f"{name}.bias", bias)]
        return [*views, self._of_linear_layer("correction.head", shaped.unit_head.T)]

    def _of_linear_layer(self, layer: str, padded: np.ndarray) -> WeightView:
        inputs, outputs = self.arrays[f"{layer}.weight"].shape
        return WeightView(f"{layer}.weight", padded[:inputs, :outputs], layer_scale(inputs))


class KernelWeights:
    """A float32 copy of the weights. They have to stay where they are in memory for as long as it is used."""

    def __init__(self, layout: WeightLayout, vector: np.ndarray) -> None:
        """vector: zeros, with room for all the weights."""
        self.layout = layout
        self.flat = layout.split(vector)._replace(bias=np.zeros(layout.shapes.bias))
        self.shaped = layout.shaped(self.flat)
        self.copies = [(layout.arrays[view.name], view.scale, view.values) for view in layout.views(self.flat)]

    def refresh(self) -> None:
        """Copy all weights but the graph from the network again."""
        for weights, scale, copy in self.copies:
            np.multiply(weights, scale, out=copy, casting="same_kind")
        if self.layout.ramp_heights is not None:
            self.shaped.curves[:] = values_at_knots(self.layout.arrays[CURVES], self.layout.ramp_heights)
