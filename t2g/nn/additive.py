"""The additive model that a small table's predictions are blended with."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from data_pipeline.dataset.schema import Schema
from t2g.crosses import Cross, code_starts
from t2g.nn.crosses import CrossCodes

SHARES = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
"""Validation chooses among these. The network always has a say, so that its graph means something."""


class AdditiveBlend(nn.Module):
    """A fixed effect for each code of each feature and cross, and a slope for each number.

    It is fitted in closed form before training, and takes no gradient. The network trains without it, so the two make
    different errors, and their weighted mean is better than either.
    """

    starts: Tensor
    effects: Tensor
    slopes: Tensor
    intercept: Tensor
    share: Tensor

    def __init__(self, schema: Schema, crosses: Sequence[Cross]) -> None:
        super().__init__()
        outputs = schema.target.outputs
        starts = code_starts(schema, crosses)
        self.features = len(schema.features)
        self.cross_codes = CrossCodes(schema, crosses) if crosses else None
        self.register_buffer("starts", torch.from_numpy(starts[:-1]), persistent=False)
        self.register_buffer("effects", torch.zeros(starts[-1], outputs))
        self.register_buffer("slopes", torch.zeros(len(schema.numeric), outputs))
        self.register_buffer("intercept", torch.zeros(outputs))
        self.register_buffer("share", torch.zeros((), dtype=torch.float64))

    def forward(self, codes: Tensor, numbers: Tensor, bounded: Tensor) -> Tensor:
        """codes, numbers: a dataset's. bounded: the numbers that the slopes take. Returns (rows, outputs)."""
        dtype = self.share.dtype
        own_codes = codes[:, : self.features]
        if self.cross_codes:
            own_codes = torch.cat([own_codes, self.cross_codes(codes, numbers).to(codes.dtype)], dim=1)
        effects = nn.functional.embedding(self.starts + own_codes, self.effects)
        outputs = effects.to(dtype).sum(dim=1) + self.intercept
        return outputs + bounded.to(dtype) @ self.slopes.to(dtype) if len(self.slopes) else outputs
