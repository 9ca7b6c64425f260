"""Layers from which a model can be made that gives the same result on any number of workers."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from data_pipeline.storage.archives import Misfit
from t2g.nn.rules import layer_scale

HIDDEN = 128
"""The units in a baseline's hidden layer."""


def joined(nodes: Tensor) -> Tensor:
    """Nodes (tiles, m, rows, d) as one vector for each row, (tiles, rows, m d)."""
    return nodes.transpose(1, 2).flatten(2)


def pair_products(nodes: Tensor) -> Tensor:
    """sum_(i<j) x_i * x_j / m, in time linear in m. nodes: (tiles, m, rows, d). Returns (tiles, rows, d)."""
    return (nodes.sum(dim=1).square() - nodes.square().sum(dim=1)) / (2 * nodes.shape[1])


class Linear(nn.Module):
    """Maps the last axis of (..., inputs). gain: the outputs' initial deviation, for inputs of deviation 1."""

    def __init__(self, inputs: int, outputs: int, gain: float = 1.0, bias: bool = True) -> None:
        super().__init__()
        self.scale = layer_scale(inputs)
        self.weight = nn.Parameter(torch.randn(inputs, outputs).double() * gain / inputs**0.5 / self.scale)
        self.bias = nn.Parameter(torch.zeros(outputs, dtype=torch.float64)) if bias else None

    def forward(self, values: Tensor) -> Tensor:
        # A CPU trains in float64, so that the gradients do not depend on how the rows are shared out. Most GPUs would
        # take 32 to 64 times as long for that.
        exact = self.training and values.dtype == torch.float32 and values.is_cpu
        dtype = torch.float64 if exact else values.dtype
        outputs = values.to(dtype) @ self.weight.to(dtype)
        if self.scale != 1:
            outputs = outputs * self.scale
        if self.bias is not None:
            outputs = outputs + self.bias.to(dtype)
        return outputs.to(values.dtype)


def head(inputs: int, outputs: int) -> Linear:
    """A last layer. It starts small, so that the first predictions are near the prior."""
    return Linear(inputs, outputs, gain=0.3, bias=False)


def perceptron(inputs: int, outputs: int, *hidden: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for size, next_size in pairwise([inputs, *hidden]):
        layers += [Linear(size, next_size), nn.ReLU()]
    return nn.Sequential(*layers, head(hidden[-1], outputs))


def assign_weights(network: nn.Module, stored: dict[str, Tensor]) -> None:
    try:
        network.load_state_dict(stored, assign=True)
    except RuntimeError as error:
        raise Misfit(" ".join(str(error).split())) from None
