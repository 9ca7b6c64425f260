"""Prediction from a table that stays on disk."""

from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from data_pipeline.dataset.order import TILE
from t2g.distributed.stored import StoredTable
from t2g.nn.embedding import ColumnEmbedding

RESIDENT_ROWS = 1 << 19
SLOTS = 1 << 21


class MappedTable:
    """A `RowSource` that reads a stored table. Each column's first codes are its commonest, so they stay in memory."""

    def __init__(self, embedding: ColumnEmbedding, stored: StoredTable) -> None:
        self.embedding = embedding
        self.stored = stored
        starts = embedding.table_starts
        counts = np.minimum(np.diff(starts), RESIDENT_ROWS // (len(starts) - 1))
        resident = np.concatenate([start + np.arange(count) for start, count in zip(starts, counts, strict=False)])
        capacity = TILE * max(1, SLOTS // (TILE * len(embedding.node_of)))
        self.window = embedding.look_through_window(self, resident, capacity)
        embedding.table[self.window.resident_places] = stored[self.window.resident]
        self.planned = deque[tuple[Tensor, Tensor]]()

    def row_ranges(self, rows: int) -> list[int]:
        return self.window.split(rows)

    def plan(self, codes: Tensor, lengths: Sequence[int]) -> Tensor:
        located = self.window.locate(codes, lengths)
        self.planned = deque(zip(located.wanted.split(lengths), located.places.split(lengths), strict=True))
        return self.window.own_codes(codes, located.places)

    @torch.no_grad()
    def fetch(self) -> None:
        wanted, slots = self.planned.popleft()
        is_wanted = wanted >= 0
        self.embedding.table[slots[is_wanted]] = self.stored[wanted[is_wanted].cpu()].to(slots.device)
