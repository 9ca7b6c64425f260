"""Keeps a prediction within what training has seen, as a tree's is."""

import numpy as np
import torch
from torch import Tensor, nn

from data_pipeline.dataset.schema import LIMIT, Feature, Schema

UNBOUNDED = 1e30


class Bounds(nn.Module):
    """A number past its training range counts as the end of that range, and so does a regression's output."""

    of_numbers: Tensor
    of_outputs: Tensor

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        ranges = np.array([_standardised_range(schema.features[i]) for i in schema.numeric], np.float32)
        self.register_buffer("of_numbers", torch.from_numpy(ranges.reshape(-1, 2).T.copy()), persistent=False)
        self.register_buffer("of_outputs", torch.tensor([-UNBOUNDED, UNBOUNDED], dtype=torch.float64))

    def numbers(self, numbers: Tensor) -> Tensor:
        return numbers.clamp(self.of_numbers[0], self.of_numbers[1]) if self.of_numbers.numel() else numbers

    def outputs(self, outputs: Tensor) -> Tensor:
        return outputs.clamp(self.of_outputs[0], self.of_outputs[1])


def _standardised_range(feature: Feature) -> tuple[float, float]:
    """It holds 0, which stands for a missing number. A dataset of schema version 1 has no ranges."""
    if feature.scale is None or feature.low is None or feature.high is None:
        return -LIMIT, LIMIT
    low, high = feature.scale.apply(np.array([feature.low, feature.high]))
    return min(low, 0.0), max(high, 0.0)
