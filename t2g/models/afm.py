"""An attentional factorization machine (Xiao et al. 2017): each row weighs its pairs' products by attention."""

import torch
from torch import Tensor

from t2g.models import lr
from t2g.nn.layers import Linear, perceptron


class Model(lr.Model):
    """A linear part, and the pairs' products pooled by attention."""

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
