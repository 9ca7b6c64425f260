"""DCN V2 (Wang et al. 2021) in its parallel, low-rank form: x_0 * (U V x + b) + x, beside a perceptron."""

from torch import Tensor, nn

from t2g.models.mlp import Perceptron
from t2g.nn.layers import Linear, head, joined

RANK = 32


class DcnV2(Perceptron):
    """DCN V2 (Wang et al. 2021) in its parallel, low-rank form: x_0 * (U V x + b) + x, beside a perceptron."""

    def build(self) -> None:
        super().build()
        size = self.nodes * self.width
        self.crosses = nn.ModuleList(
            nn.Sequential(Linear(size, RANK, bias=False), Linear(RANK, size)) for _ in range(self.options.layers)
        )
        self.head = head(size, self.outputs)

    def read(self, nodes: Tensor, graphs: Tensor | None) -> Tensor:
        first = joined(nodes)
        row = first
        for cross in self.crosses:
            row = first * cross(row) + row
        return self.head(row) + self.deep(first)
