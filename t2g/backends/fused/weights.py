"""A network's dense weights, and their gradients, in the padded flat arrays that the kernels take."""

from math import prod
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from t2g.backends.fused.curves import values_at_knots
from t2g.backends.fused.layout import Sizes, Weights
from t2g.backends.fused.vectors import LANES


class View(NamedTuple):
    """Where one weight, or its gradient, lies in such arrays."""

    weights: Tensor
    values: np.ndarray
    """In the weight's own shape."""
    scale: float = 1.0
    """That of a linear layer, which the kernels' form includes."""


class WeightLayout:
    """The shapes of the fields of `Weights`, with one graph."""

    def __init__(self, network: Any, sizes: Sizes) -> None:
        self.network = network
        d = network.width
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

    def views(self, flat: Weights) -> list[View]:
        """Of all weights but those of the graph and the curves, which the kernels take in another form."""
        network = self.network
        arrays = self.shaped(flat)
        views = [
            View(network.embedding.slope, arrays.slope),
            View(network.embedding.offset, arrays.offset),
            View(network.layers, arrays.layers),
            View(network.head.weight, arrays.head.T, network.head.scale),
            View(network.bias, arrays.bias),
        ]
        if network.correction is None:
            return views
        matrices = (arrays.first_units, arrays.second_units)
        for layer, matrix, bias in zip(network.correction.hidden, matrices, arrays.unit_biases, strict=True):
            inputs, outputs = layer.weight.shape
            views += [View(layer.weight, matrix[:inputs, :outputs], layer.scale), View(layer.bias, bias[:outputs])]
        head = network.correction.head
        return [*views, View(head.weight, arrays.unit_head.T[: len(head.weight)], head.scale)]


class KernelWeights:
    """A float32 copy of the weights. They have to stay where they are in memory for as long as it is used."""

    def __init__(self, layout: WeightLayout, vector: np.ndarray) -> None:
        """vector: zeros for all of them."""
        self.curves = layout.network.embedding.curves
        self.flat = layout.split(vector)._replace(bias=np.zeros(layout.shapes.bias))
        self.shaped = layout.shaped(self.flat)
        self.copies = [(view.weights.detach().numpy(), view.scale, view.values) for view in layout.views(self.flat)]

    def refresh(self) -> None:
        """All but the graph."""
        for weights, scale, copy in self.copies:
            np.multiply(weights, scale, out=copy, casting="same_kind")
        if self.curves:
            self.shaped.curves[:] = values_at_knots(self.curves)
