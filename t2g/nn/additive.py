"""The additive model that a small table's predictions are blended with."""

import torch
from torch import Tensor, nn

SHARES = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
"""Validation chooses among these. The network always has a say, so that its graph means something."""


class AdditiveBlend(nn.Module):
    """A fixed effect for each row of the embedding table, crosses included, and a slope for each number.

    It is fitted in closed form before training, and takes no gradient. The network trains without it, so the two make
    different errors, and their weighted mean is better than either.
    """

    effects: Tensor
    slopes: Tensor
    intercept: Tensor
    share: Tensor

    def __init__(self, table_rows: int, numbers: int, outputs: int) -> None:
        super().__init__()
        self.register_buffer("effects", torch.zeros(table_rows, outputs))
        self.register_buffer("slopes", torch.zeros(numbers, outputs))
        self.register_buffer("intercept", torch.zeros(outputs))
        self.register_buffer("share", torch.zeros((), dtype=torch.float64))

    def forward(self, rows: Tensor, numbers: Tensor) -> Tensor:
        """rows: (n, m), of the table. numbers: (n, numeric features). Returns (n, outputs), in the type of `share`."""
        dtype = self.share.dtype
        outputs = nn.functional.embedding(rows, self.effects).sum(dim=1, dtype=dtype) + self.intercept
        return outputs + numbers.to(dtype) @ self.slopes.to(dtype) if len(self.slopes) else outputs
