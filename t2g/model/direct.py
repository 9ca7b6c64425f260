"""The terms that pass the graph by: monotone curves, and offsets.

The graph, the crosses, the aggregates and the blend never see these columns. So a monotone column moves an output only
through its curve, which cannot fall, times a positive gate that the other columns set.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from data_pipeline.dataset.schema import Schema
from t2g.heads import Heads
from t2g.model.layers import SHORTEST_RAMP, number_ranges
from t2g.options import ModelOptions

INTERVALS = 32
FIRST_RISE = 0.5
"""What a curve rises by over its whole range, before training."""
PACE = 3.0
"""A ramp's logarithmic height moves this much faster than other weights, so that a sharp step is soon learned."""


class MonotoneCurves(nn.Module):
    """For each head and monotone column, a sum of ramps of positive heights between the column's quantiles."""

    places: Tensor
    signs: Tensor
    knots: Tensor
    head_of: Tensor

    def __init__(self, schema: Schema, options: ModelOptions, heads: Heads) -> None:
        super().__init__()
        signs = options.monotone_features(schema)
        places = [schema.numeric.index(feature) for feature in signs]
        intervals = options.knots or INTERVALS
        low, high = number_ranges(schema)[:, places]
        head_of = [i for i, head in enumerate(heads) for _ in range(head.task.outputs)]
        self.register_buffer("places", torch.tensor(places), persistent=False)
        self.register_buffer("signs", torch.tensor(list(signs.values())), persistent=False)
        self.register_buffer("head_of", torch.tensor(head_of), persistent=False)
        self.register_buffer("knots", torch.tensor(np.linspace(low, high, intervals + 1, axis=1), dtype=torch.float32))
        self.log_heights = nn.Parameter(torch.zeros(len(heads), len(signs), intervals, dtype=torch.float64))
        self.gates = len(heads) * len(signs)

    def forward(self, gates: Tensor, numbers: Tensor) -> Tensor:
        """What the curves add to the outputs. gates: (..., heads * columns). numbers: (..., numeric features)."""
        starts = self.knots[:, :-1]
        lengths = self.knots[:, 1:] - starts
        values = numbers.index_select(-1, self.places).unsqueeze(-1)
        climbed = ((values - starts) / lengths.clamp(min=SHORTEST_RAMP)).clamp(0, 1)
        at_mean = (-starts / lengths.clamp(min=SHORTEST_RAMP)).clamp(0, 1)
        ramps = ((climbed - at_mean) * (lengths >= SHORTEST_RAMP)).unsqueeze(-3)
        curves = (ramps * (PACE * self.log_heights).exp()).sum(dim=-1) * (FIRST_RISE / starts.shape[1])
        terms = (self.signs * curves * softplus(1 + gates).view_as(curves)).sum(dim=-1)
        return terms.index_select(-1, self.head_of)


class Offsets(nn.Module):
    """Adds the exposure's logarithm and the offset to every output, in that output's own unit."""

    factors: Tensor

    def __init__(self, schema: Schema, heads: Heads) -> None:
        super().__init__()
        units = np.concatenate([np.full(head.task.outputs, head.task.output_unit) for head in heads])
        self.register_buffer("factors", torch.from_numpy(schema.offset_factors[:, None] / units), persistent=False)

    def forward(self, outputs: Tensor, numbers: Tensor) -> Tensor:
        return outputs + numbers.to(outputs.dtype) @ self.factors.to(outputs.dtype)
