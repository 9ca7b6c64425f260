"""The compressed interaction network of xDeepFM (Lian et al. 2018), beside a linear part."""

import torch
from torch import Tensor, nn

from t2g.models.lr import LinearModel
from t2g.nn.layers import Linear, head

MAPS = 16


class CompressedInteractions(LinearModel):
    """The compressed interaction network of xDeepFM (Lian et al. 2018), beside a linear part."""

    most_columns = 200

    def build(self) -> None:
        super().build()
        sizes = [self.nodes, *[MAPS] * (self.options.layers - 1)]
        self.layers = nn.ModuleList(Linear(size * self.nodes, MAPS, bias=False) for size in sizes)
        self.head = head(MAPS * len(sizes), self.outputs)
        self.values_in_tile *= max(sizes)

    def read(self, nodes: Tensor, graphs: Tensor | None) -> Tensor:
        first = nodes.permute(0, 2, 3, 1)
        maps = first
        pooled = []
        for layer in self.layers:
            maps = layer((maps.unsqueeze(-1) * first.unsqueeze(-2)).flatten(-2))
            pooled.append(maps.sum(dim=2))
        return super().read(nodes, graphs) + self.head(torch.cat(pooled, dim=-1))
