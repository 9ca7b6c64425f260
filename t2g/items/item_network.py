"""FISM and NAIS: scores of a block of target items for many users at once. It knows nothing of workers."""

from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, embedding_bag

from data_pipeline.dataset.catalogue import EDGES_PER_ITEM, UNKNOWN, Catalogue, Lists
from data_pipeline.storage.archives import read_archive, write_archive
from t2g.items.item_layers import EDGE_SCORES, Attention, Convolution, GatedUpdate
from t2g.items.item_options import ItemOptions
from t2g.migrations import item_options
from t2g.model.layers import assign_weights
from t2g.numerics import take_rows

VERSION = 1
DIRECT_GAIN = 10.0


class Nodes(NamedTuple):
    """A block of items, with all that the graph needs of them and their neighbours."""

    items: Tensor
    neighbours: Tensor
    """(t, K) codes, padded with UNKNOWN."""
    rows: Tensor
    """Rows of the embedding table, (n, d)."""
    own: Tensor
    """(t,): the items' places in `rows`."""
    others: Tensor
    """(t, K): the neighbours' places in `rows`."""


class Targets(NamedTuple):
    """A block of target items, after the graph."""

    items: Tensor
    vectors: Tensor
    bias: Tensor
    neighbours: Tensor
    weights: Tensor | None
    """A_ij, if there is a graph."""
    bonuses: Tensor | None
    """g A_ij, which an edge adds to a score directly."""


class ItemNetwork(nn.Module):
    """score(u, i) = b_i + sum_j (p_j . q_i + g A_ij) / n^power, over the n items j other than i in u's history.

    The table holds every p, and then every q before the graph. A q's last number is also part of b.
    """

    bias: Tensor
    neighbours: Tensor
    """Each item's candidate neighbours, (items, K), padded with UNKNOWN."""

    def __init__(self, catalogue: Catalogue, options: ItemOptions) -> None:
        super().__init__()
        self.schema = catalogue.schema
        self.options = options
        self.items = len(catalogue.items)
        has_graph = options.item_graph != "none"
        neighbours = np.full((self.items, EDGES_PER_ITEM if has_graph else 0), UNKNOWN, dtype=np.int32)
        if has_graph:
            edges = catalogue.edges()
            neighbours[np.arange(EDGES_PER_ITEM) < edges.sizes[:, None]] = edges.values
        self.register_buffer("neighbours", torch.from_numpy(neighbours), persistent=False)
        counts = catalogue.counts + 1
        prior = np.log(counts / counts.mean() / options.negative_weight)
        self.register_buffer("bias", torch.from_numpy(prior).float(), persistent=False)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(options.seed)
            self.table = nn.Parameter(torch.randn(2 * self.items, options.width).mul_(0.01))
            self.attention = Attention(options.width) if options.model == "nais" else None
            if has_graph:
                self.links = EDGE_SCORES[options.item_graph](options.width)
                """The edges' scores, under the name that saved models give them."""
                self.update = (GatedUpdate if options.item_graph == "fi-gnn" else Convolution)(options.width)
                self.direct = nn.Parameter(torch.zeros(()))

    @property
    def attends(self) -> bool:
        return self.attention is not None and bool(self.attention.head.any())

    def tensor(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, device=self.bias.device)

    def nodes(self, items: Tensor) -> Nodes:
        """Look up distinct items, (t,), and their neighbours."""
        neighbours = self.neighbours[items].long()
        # An absent neighbour reads the item's own row, and later gets no weight.
        read = neighbours.where(neighbours >= 0, items[:, None])
        wanted, places = _distinct(torch.cat([items, read.flatten()]), self.items)
        rows = embedding(wanted + self.items, self.table, sparse=True)
        return Nodes(items, neighbours, rows, places[: len(items)], places[len(items) :].view_as(neighbours))

    def log_adjacency(self, nodes: Nodes) -> Tensor | None:
        """log A, (t, K). An item without edges keeps its first slot, which `targets` leaves out."""
        if self.options.item_graph == "none":
            return None
        absent = (nodes.neighbours == UNKNOWN).index_fill_(1, nodes.items.new_zeros(1), False)
        scores = self.links(nodes.rows.detach(), nodes.own, nodes.others)
        return scores.masked_fill(absent, -torch.inf).log_softmax(dim=1)

    def targets(self, nodes: Nodes, weights: Tensor | None, edges: Tensor | None = None) -> Targets:
        """Pass the nodes through the graph. weights: A, (t, K); or (t, s), of the sampled `edges` (t, s)."""
        own = take_rows(nodes.rows, nodes.own)
        bias = own[:, -1] + self.bias[nodes.items]
        if weights is None:
            return Targets(nodes.items, own, bias, nodes.neighbours, None, None)
        neighbours = nodes.neighbours if edges is None else nodes.neighbours.gather(1, edges)
        others = nodes.others if edges is None else nodes.others.gather(1, edges)
        weights = weights * (neighbours != UNKNOWN)
        pooled = embedding_bag(others, nodes.rows, per_sample_weights=weights, mode="sum")
        bonuses = DIRECT_GAIN * self.direct * weights
        return Targets(nodes.items, self.update(own, pooled), bias, neighbours, weights, bonuses)

    def final_targets(self, items: Tensor) -> Targets:
        """The items after the dense graph, as prediction takes them."""
        nodes = self.nodes(items)
        logarithms = self.log_adjacency(nodes)
        return self.targets(nodes, None if logarithms is None else logarithms.exp())

    def forward(self, histories: Lists, targets: Targets, attends: bool) -> tuple[Tensor, Tensor]:
        """Log-odds (users, t), and 1 where the target is in the history."""
        starts = self.tensor(histories.offsets[:-1])
        owners = self.tensor(histories.owners)
        sizes = self.tensor(histories.sizes)

        # The n distinct items of all histories, with their vectors p.
        items, places = _distinct(self.tensor(histories.values), self.items)
        chosen = embedding(items, self.table, sparse=True)
        place_of = items.new_full((self.items + 1,), -1)
        place_of.index_copy_(0, items, torch.arange(len(items), device=items.device))

        # Who chose which, (n + 1, users). UNKNOWN, and any item in no history, lands on a last row of zeros.
        choices = chosen.new_zeros(len(items) + 1, len(sizes)).index_put_((places, owners), chosen.new_ones(()))
        target_places = place_of[targets.items]
        seen = choices.index_select(0, target_places % len(choices)).T

        # 1 / n^power, (users, t), where n leaves out a target that is in the history.
        power = self.options.history_power
        if_unseen = sizes[:, None].clamp(min=1).to(seen.dtype).pow(-power)
        if_seen = (sizes[:, None] - 1).clamp(min=1).to(seen.dtype).pow(-power)
        scale = (seen * (if_seen - if_unseen)).add_(if_unseen)

        direct = None
        if targets.bonuses is not None:
            neighbour_places = place_of[targets.neighbours] % len(choices)
            direct = embedding_bag(neighbour_places, choices, per_sample_weights=targets.bonuses, mode="sum").T

        if attends and self.attention is not None:
            scores = self.attention(chosen, targets.vectors, target_places, (places, starts), power) + targets.bias
            if direct is not None:
                scores = torch.addcmul(scores, direct, scale)
            return scores, seen

        # FISM sums each history once, and then takes out a target's product with itself.
        with_itself = (embedding(targets.items, self.table, sparse=True) * targets.vectors).sum(dim=1)
        users = embedding_bag(places, chosen, starts, mode="sum")
        sums = (targets.vectors @ users.T).T.addcmul_(seen, -with_itself)
        if direct is not None:
            sums = sums + direct
        return (sums * scale).add_(targets.bias), seen

    def save(self, path: Path) -> None:
        arrays = {name: weights.float().cpu().numpy() for name, weights in self.state_dict().items()}
        write_archive(path, VERSION, asdict(self.options), arrays)

    @classmethod
    def load(cls, path: Path, catalogue: Catalogue) -> "ItemNetwork":
        with read_archive(path, VERSION) as (options, arrays):
            network = cls(catalogue, ItemOptions(**item_options(options)))
            assign_weights(network, {name: torch.from_numpy(values) for name, values in arrays.items()})
        return network.requires_grad_(False).eval()


def _distinct(codes: Tensor, items: int) -> tuple[Tensor, Tensor]:
    """The distinct codes, and each one's place among them. Marking them beats sorting, unless they are few."""
    if 16 * len(codes) < items:
        return codes.unique(return_inverse=True)
    marked = torch.zeros(items, dtype=torch.bool, device=codes.device).index_fill_(0, codes, True)
    return marked.nonzero()[:, 0], (marked.cumsum(0) - 1)[codes]
