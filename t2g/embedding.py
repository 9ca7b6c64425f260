"""From a row's codes and numbers to the nodes of its graph."""

import numpy as np
import torch
from torch import Tensor, nn

from data_pipeline.schema import RARE, Schema
from t2g.tiles import for_each_tile, tiled


class ColumnEmbedding(nn.Module):
    """node = table[code] + number * slope + offset, with a slope and an offset for each column.

    The table takes no dense gradient: training looks rows up, and updates only those.
    """

    starts: Tensor
    numeric: Tensor

    def __init__(self, schema: Schema, width: int, generator: torch.Generator) -> None:
        super().__init__()
        starts = np.cumsum([0, *(feature.codes for feature in schema.features)])
        self.register_buffer("starts", torch.tensor(starts[:-1], dtype=torch.int32), persistent=False)
        self.register_buffer("numeric", torch.tensor(schema.numeric, dtype=torch.int64), persistent=False)
        # A code starts as no different from its column, so one that training never met means nothing.
        self.table = nn.Parameter(torch.zeros(int(starts[-1]), width), requires_grad=False)
        shape = (len(schema.features), 1, width)
        self.slope = nn.Parameter(0.3 * torch.randn(shape, generator=generator).double())
        self.offset = nn.Parameter(0.3 * torch.randn(shape, generator=generator).double())

    def tiles(self, codes: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """Rows of the table, and numbers with 0 for categories, both (tiles, m, 32)."""
        spread = numbers.new_zeros(codes.shape).index_copy_(1, self.numeric, numbers)
        return tiled(codes) + self.starts[:, None], tiled(spread)

    def look_up(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        return nn.functional.embedding(rows, self.table).to(dtype)

    def forward(self, vectors: Tensor, numbers: Tensor) -> Tensor:
        """vectors: (tiles, m, 32, d), from `look_up`. numbers: (tiles, m, 32). Returns nodes shaped as vectors."""
        slope, offset = (for_each_tile(each, len(vectors), vectors.dtype) for each in (self.slope, self.offset))
        return torch.addcmul(vectors + offset, numbers.to(vectors.dtype).unsqueeze(-1), slope)


def drop_values(codes: Tensor, counts: Tensor, draws: Tensor, strength: float) -> Tensor:
    """Replace a code by RARE with chance K / (K + n), which trains RARE and keeps seldom values from being memorised.

    codes, counts (n), draws (uniform in [0, 1)): all (rows, m).
    """
    return codes.masked_fill(draws < strength / (strength + counts), RARE)
