"""An attentional factorization machine (Xiao et al. 2017): each row weighs its pairs' products by attention."""

import torch
from torch import Tensor

from t2g.models.lr import LinearModel
from t2g.nn.layers import Linear, perceptron


class AttentionalFM(LinearModel):
    """An attentional factorization machine (Xiao et al. 2017): each row weighs its pairs' products by attention."""

    most_columns = 200

    def build(self) -> None:
        super().build()
        self.attention = perceptron(self.width, 1, self.width)
        self.pairs = Linear(self.width, self.outputs, bias=False)
        self.values_in_tile *= self.nodes

    def read(self, nodes: Tensor, graphs: Tensor | None) -> Tensor:
        if self.nodes == 1:
            return super().read(nodes, graphs)
        products = torch.cat([nodes[:, i : i + 1] * nodes[:, i + 1 :] for i in range(self.nodes - 1)], dim=1)
        pooled = (self.attention(products).softmax(dim=1) * products).sum(dim=1)
        return super().read(nodes, graphs) + self.pairs(pooled)
