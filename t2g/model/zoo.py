"""The networks that the paper compares Table2Graph with, and the network that `--model` names."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from data_pipeline.dataset.schema import Schema
from data_pipeline.errors import InputError
from t2g.crosses import Cross
from t2g.graph import log_adjacency
from t2g.model.layers import Linear, for_each_tile, head, joined, pair_products, perceptron
from t2g.model.network import Network
from t2g.model.table2graph import Table2GraphNetwork
from t2g.options import MODELS, ModelOptions
from t2g.own_models import import_class

HIDDEN = 128
"""The units in a hidden layer."""
MAPS = 16
RANK = 32


class LinearModel(Network):
    """Logistic or linear regression on each column's codes and number. No two columns interact in it."""

    def build(self) -> None:
        self.linear = head(self.nodes * self.width, self.outputs)

    def read(self, nodes: Tensor, graphs: Tensor | None) -> Tensor:
        return self.linear(joined(nodes))


class Perceptron(Network):
    """A perceptron with two hidden layers, on the concatenated embeddings."""

    def build(self) -> None:
        self.deep = perceptron(self.nodes * self.width, self.outputs, HIDDEN, HIDDEN)

    def read(self, nodes: Tensor, graphs: Tensor | None) -> Tensor:
        return self.deep(joined(nodes))


class FactorizationMachine(LinearModel):
    """A factorization machine (Rendle 2010), with a weight for each dimension of the products and each output."""

    def build(self) -> None:
        super().build()
        self.pairs = Linear(self.width, self.outputs, bias=False)

    def read(self, nodes: Tensor, graphs: Tensor | None) -> Tensor:
        return super().read(nodes, graphs) + self.pairs(pair_products(nodes))


class NeuralFM(LinearModel):
    """A neural factorization machine (He and Chua 2017): a perceptron on the summed products of all pairs."""

    def build(self) -> None:
        super().build()
        self.deep = perceptron(self.width, self.outputs, HIDDEN)

    def read(self, nodes: Tensor, graphs: Tensor | None) -> Tensor:
        return super().read(nodes, graphs) + self.deep(pair_products(nodes))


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


class DeepFM(FactorizationMachine):
    """DeepFM (Guo et al. 2017): a factorization machine and a perceptron on the same embeddings."""

    def build(self) -> None:
        super().build()
        self.deep = perceptron(self.nodes * self.width, self.outputs, HIDDEN, HIDDEN)

    def read(self, nodes: Tensor, graphs: Tensor | None) -> Tensor:
        return super().read(nodes, graphs) + self.deep(joined(nodes))


class DeepCrossing(Network):
    """Deep Crossing (Shan et al. 2016): residual units on the concatenated embeddings."""

    def build(self) -> None:
        size = self.nodes * self.width
        self.units = nn.ModuleList(perceptron(size, size, HIDDEN) for _ in range(self.options.layers))
        self.head = head(size, self.outputs)

    def read(self, nodes: Tensor, graphs: Tensor | None) -> Tensor:
        row = joined(nodes)
        for unit in self.units:
            row = (row + unit(row)).relu()
        return self.head(row)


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
        """Each row's attention graph, (tiles, rows, m, m), with no edge from a node to itself."""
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


class FixedGnn(Table2GraphNetwork):
    """The paper's Fixed-GNN: Table2Graph's network on a graph that joins each column to all others alike."""

    def build_graph(self) -> None:
        return None

    def read(self, nodes: Tensor, graphs: Tensor | None) -> Tensor:
        uniform = log_adjacency(nodes.new_zeros(self.nodes, self.nodes), self.options.self_loops).exp()
        return super().read(nodes, self.with_loops(uniform).expand(nodes.shape[0], -1, -1))


NETWORKS: dict[str, type[Network]] = {
    "afm": AttentionalFM,
    "cin": CompressedInteractions,
    "dcn-v2": DcnV2,
    "deep-crossing": DeepCrossing,
    "deepfm": DeepFM,
    "fi-gnn": FiGnn,
    "fixed-gnn": FixedGnn,
    "fm": FactorizationMachine,
    "lr": LinearModel,
    "mlp": Perceptron,
    "nfm": NeuralFM,
    "table2graph": Table2GraphNetwork,
}


def network_class(model: str) -> type[Network]:
    if model in MODELS:
        return NETWORKS[model]
    found = import_class(model)
    if not (isinstance(found, type) and issubclass(found, Network)):
        raise InputError(f"--model {model} is not a subclass of t2g.Network.")
    lacking = [name for name in ("build", "read") if getattr(found, name) is getattr(Network, name)]
    if lacking:
        raise InputError(f"--model {model} has to define {' and '.join(lacking)}. See docs/python.md.")
    return found


def build_network(schema: Schema, options: ModelOptions, crosses: Sequence[Cross] = ()) -> Network:
    """Build a network with its whole embedding table in memory."""
    network = network_class(options.model)(schema, options, crosses)
    network.embedding.hold_table()
    return network


def with_task(schema: Schema, options: ModelOptions) -> Schema:
    """A dataset's schema, whose target is the task of a network with these options."""
    return network_class(options.model).with_tasks(schema, options)
