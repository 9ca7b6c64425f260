"""From a row's codes and numbers to the nodes of its graph."""

import numpy as np
import torch
from torch import Tensor, nn

from data_pipeline.dataset.schema import FIRST_VALUE, RARE, Schema
from t2g.nn.tiles import for_each_tile, tiled

SLOWEST, QUICKEST = 0.5, 16.0
"""Of the waves, in radians for each deviation of the number."""
FEW_VALUES = 10
"""A number with no more values than this has a code for each, and needs no curve."""


class Curves(nn.Module):
    """For each of some columns, a smooth function from the number to a vector: a learned sum of fixed waves."""

    frequencies: Tensor
    phases: Tensor

    def __init__(self, columns: int, width: int, waves: int) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.from_numpy(np.geomspace(SLOWEST, QUICKEST, waves)).float())
        self.register_buffer("phases", 2 * torch.pi * torch.rand(columns, 1, waves))
        self.weights = nn.Parameter(torch.zeros(columns, waves, width, dtype=torch.float64))

    def forward(self, numbers: Tensor, dtype: torch.dtype) -> Tensor:
        """numbers: (tiles, columns, rows, 1). Returns (tiles, columns, rows, d)."""
        waves = 0.3 * (numbers * self.frequencies + self.phases).cos()
        return waves.to(dtype) @ for_each_tile(self.weights, numbers.shape[0], dtype)


class ColumnEmbedding(nn.Module):
    """node = table[code] + number * slope + offset + curve(number), where each column has its own of the last three.

    The table takes no dense gradient: training looks rows up, and updates only those.
    """

    starts: Tensor
    numeric: Tensor
    curved: Tensor
    kept_codes: Tensor

    def __init__(self, schema: Schema, width: int, waves: int) -> None:
        super().__init__()
        starts = np.cumsum([0, *(feature.codes for feature in schema.features)])
        self.register_buffer("starts", torch.tensor(starts[:-1], dtype=torch.int32), persistent=False)
        self.register_buffer("numeric", torch.tensor(schema.numeric, dtype=torch.int64), persistent=False)
        # A code starts as no different from its column, so one that training never met means nothing.
        self.table = nn.Parameter(torch.zeros(int(starts[-1]), width), requires_grad=False)
        shape = (len(schema.features), 1, width)
        self.slope = nn.Parameter(0.3 * torch.randn(shape).double())
        self.offset = nn.Parameter(0.3 * torch.randn(shape).double())
        numbers = [(i, schema.features[i]) for i in schema.numeric if waves]
        curved = [i for i, feature in numbers if feature.buckets or feature.values > FEW_VALUES]
        self.curves = Curves(len(curved), width, waves) if curved else None
        # A curve does what a number's bins do, with less noise.
        kept = [FIRST_VALUE + x.values if i in curved else x.codes for i, x in enumerate(schema.features)]
        self.register_buffer("curved", torch.tensor(curved, dtype=torch.int64), persistent=False)
        self.register_buffer("kept_codes", torch.tensor(kept, dtype=torch.int32), persistent=False)

    def table_rows(self, codes: Tensor) -> Tensor:
        """codes: (rows, m)."""
        return self.starts + (codes if self.curves is None else codes.masked_fill(codes >= self.kept_codes, RARE))

    def tiles(self, codes: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """Rows of the table, and numbers with 0 for categories, both (tiles, m, 32)."""
        spread = numbers.new_zeros(codes.shape).index_copy_(1, self.numeric, numbers)
        return tiled(self.table_rows(codes)), tiled(spread)

    def look_up(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        return nn.functional.embedding(rows, self.table).to(dtype)

    def forward(self, vectors: Tensor, numbers: Tensor) -> Tensor:
        """vectors: (tiles, m, 32, d), from `look_up`. numbers: (tiles, m, 32). Returns nodes shaped as vectors."""
        tiles, dtype, numbers = vectors.shape[0], vectors.dtype, numbers.unsqueeze(-1)
        slope, offset = (for_each_tile(each, tiles, dtype) for each in (self.slope, self.offset))
        nodes = torch.addcmul(vectors + offset, numbers.to(dtype), slope)
        if self.curves is None:
            return nodes
        return nodes.index_add(1, self.curved, self.curves(numbers.index_select(1, self.curved), dtype))


def drop_values(codes: Tensor, counts: Tensor, draws: Tensor, strength: float) -> Tensor:
    """Replace a code by RARE with chance K / (K + n), which trains RARE and keeps seldom values from being memorised.

    codes, counts (n), draws (uniform in [0, 1)): all (rows, m).
    """
    return codes.masked_fill(draws < strength / (strength + counts), RARE)
