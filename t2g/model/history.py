"""A history of items, latest first, over which the row's own item attends."""

import torch
from torch import Tensor, nn

from data_pipeline.dataset.schema import FIRST_VALUE, MISSING, RARE, Schema
from t2g.model.layers import for_each_tile

UNUSED_SCORE = -1e4


class History(nn.Module):
    """summary = sum_k softmax(item W . value_k + recency_k) value_k. The node gets it, and its product with the item.

    No short vector tells one item from all others, so the node's own code says how lately the very same item has come.
    """

    def __init__(self, schema: Schema, node: int, width: int) -> None:
        super().__init__()
        feature = schema.features[node]
        self.node = node
        self.item = schema.item_of(feature)
        self.entries = schema.lists[node]
        self.first_position = feature.codes - feature.length
        self.recency = nn.Parameter(-torch.arange(1, feature.length + 1).double().log().view(-1, 1) / 2)
        self.query = nn.Parameter(torch.eye(width).double())
        self.reading = nn.Parameter(torch.eye(width).repeat(2, 1).double())

    def own_codes(self, codes: Tensor) -> Tensor:
        """(rows,): the position of the item's latest coming, or RARE if it has not come, or MISSING for no history."""
        items = codes[:, self.item]
        is_same = (codes[:, self.entries] == items[:, None]) & (items[:, None] >= FIRST_VALUE)
        earlier = (is_same.long().cumsum(dim=1) == 0).long().sum(dim=1)
        found = torch.where(earlier < is_same.shape[1], self.first_position + earlier, RARE)
        return torch.where(codes[:, self.node] == MISSING, MISSING, found).to(codes.dtype)

    def forward(self, vectors: Tensor, weights: Tensor) -> Tensor:
        """What the node gets, (tiles, 32, d). vectors: (tiles, e, 32, d). weights: (tiles, e, 32, 1), 0 if unused."""
        recency, query, reading = (
            for_each_tile(each, vectors.shape[0], vectors.dtype) for each in (self.recency, self.query, self.reading)
        )
        item = vectors[:, self.item]
        values = vectors[:, self.entries]
        is_used = weights[:, self.entries] > 0
        scores = (values * (item @ query)[:, None]).sum(dim=-1, keepdim=True) + recency[..., None]
        attention = scores.masked_fill(~is_used, UNUSED_SCORE).softmax(dim=1) * is_used
        summary = (attention * values).sum(dim=1)
        return torch.cat([summary, summary * item], dim=-1) @ reading
