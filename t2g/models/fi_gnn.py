"""Fi-GNN (Li et al. 2019): a graph for each row by attention, gated updates, and attention over the nodes' scores."""

import torch
from torch import Tensor, nn

from t2g.nn.layers import Linear, head, joined
from t2g.nn.network import Network
from t2g.nn.tiles import for_each_tile


class FiGnn(Network):
    """Fi-GNN (Li et al. 2019).

    It has a graph for each row by attention, gated updates, and attention over the nodes' scores.
    """

    most_columns = 500

    def build(self) -> None:
        nodes = self.nodes
        width = self.width
        self.attention = Linear(width, 2, bias=False)
        self.sending = nn.Parameter(torch.randn(nodes, width, width).double() / width**0.5)
        self.receiving = nn.Parameter(torch.randn(nodes, width, width).double() / width**0.5)
        self.from_message = Linear(width, 3 * width)
        self.from_state = Linear(width, 3 * width)
        self.score = head(width, self.outputs)
        self.weigh = head(nodes * width, nodes)
        self.values_in_tile *= max(3, nodes // width)

    def read(self, nodes: Tensor, graphs: Tensor | None) -> Tensor:
        adjacency = self._row_graphs(nodes)
        sending = for_each_tile(self.sending, nodes.shape[0], nodes.dtype)
        receiving = for_each_tile(self.receiving, nodes.shape[0], nodes.dtype)
        state = nodes
        for _ in range(self.options.layers):
            sent = (state @ sending).transpose(1, 2)
            message = (adjacency @ sent).transpose(1, 2) @ receiving
            state = self._gated_update(nodes, state, message)
        weights = self.weigh(joined(state)).sigmoid().transpose(1, 2).unsqueeze(-1)
        return (weights * self.score(state)).sum(dim=1)

    def _row_graphs(self, nodes: Tensor) -> Tensor:
        """(tiles, rows, m, m), with no edge from a node to itself."""
        own, other = self.attention(nodes).transpose(1, 2).unbind(-1)
        scores = nn.functional.leaky_relu(own.unsqueeze(-1) + other.unsqueeze(-2))
        diagonal = torch.eye(self.nodes, dtype=nodes.dtype, device=nodes.device)
        return (scores - 1e4 * diagonal).softmax(dim=-1)

    def _gated_update(self, first: Tensor, state: Tensor, message: Tensor) -> Tensor:
        """A GRU's step, with the first nodes added back."""
        new_reset, new_update, new_value = self.from_message(message).chunk(3, dim=-1)
        old_reset, old_update, old_value = self.from_state(state).chunk(3, dim=-1)
        reset = (new_reset + old_reset).sigmoid()
        update = (new_update + old_update).sigmoid()
        return first + update * state + (1 - update) * (new_value + reset * old_value).tanh()
