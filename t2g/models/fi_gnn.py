"""Fi-GNN (Li et al. 2019): a graph for each row by attention, gated updates, and attention over the nodes' scores."""

import torch
from torch import Tensor, nn

from t2g.nn.layers import Linear, head, joined
from t2g.nn.network import Network
from t2g.nn.tiles import for_each_tile


class Model(Network):
    most_columns = 500

    def build(self) -> None:
        nodes, width = self.nodes, self.width
        self.attention = Linear(width, 2, bias=False)
        self.sending, self.receiving = (
            nn.Parameter(torch.randn(nodes, width, width).double() / width**0.5) for _ in "io"
        )
        self.from_message, self.from_state = Linear(width, 3 * width), Linear(width, 3 * width)
        self.score, self.weigh = head(width, self.outputs), head(nodes * width, nodes)
        self.values_in_tile *= max(3, nodes // width)

    def read(self, nodes: Tensor, graphs: Tensor | None) -> Tensor:
        own, other = self.attention(nodes).transpose(1, 2).unbind(-1)
        scores = nn.functional.leaky_relu(own.unsqueeze(-1) + other.unsqueeze(-2))
        links = (scores - 1e4 * torch.eye(self.nodes, dtype=nodes.dtype, device=nodes.device)).softmax(dim=-1)
        sending, receiving = (for_each_tile(x, nodes.shape[0], nodes.dtype) for x in (self.sending, self.receiving))
        state = nodes
        for _ in range(self.options.layers):
            message = (links @ (state @ sending).transpose(1, 2)).transpose(1, 2) @ receiving
            new, old = self.from_message(message).chunk(3, dim=-1), self.from_state(state).chunk(3, dim=-1)
            reset, update = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
            state = nodes + update * state + (1 - update) * (new[2] + reset * old[2]).tanh()
        weights = self.weigh(joined(state)).sigmoid().transpose(1, 2).unsqueeze(-1)
        return (weights * self.score(state)).sum(dim=1)
