"""Keeps a prediction within what training has seen, as a tree's is."""

import torch
from torch import Tensor, nn

from data_pipeline.dataset.schema import Schema
from t2g.nn.rules import number_ranges
from t2g.tasks import UNBOUNDED


class Bounds(nn.Module):
    """A number past its training range counts as the end of that range, and so does a regression's output."""

    of_numbers: Tensor
    of_outputs: Tensor

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.register_buffer("of_numbers", torch.from_numpy(number_ranges(schema)), persistent=False)
        self.register_buffer("of_outputs", torch.tensor([-UNBOUNDED, UNBOUNDED], dtype=torch.float64))

    def numbers(self, numbers: Tensor) -> Tensor:
        return numbers.clamp(self.of_numbers[0], self.of_numbers[1]) if self.of_numbers.numel() else numbers

    def outputs(self, outputs: Tensor) -> Tensor:
        return outputs.clamp(self.of_outputs[0], self.of_outputs[1])
