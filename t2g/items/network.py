"""FISM and NAIS: scores of a block of target items for many users at once. It knows nothing of workers."""

from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, embedding_bag

from data_pipeline.dataset.catalogue import EDGES_PER_ITEM, Catalogue
from data_pipeline.dataset.item_lists import UNKNOWN, Lists
from data_pipeline.storage.archives import read_archive, write_archive
from t2g.items.attention import Attention
from t2g.items.graphs import AttentionLinks, Convolution, EvenLinks, FactorizedItemLinks, GatedUpdate
from t2g.items.options import ItemOptions
from t2g.numerics.repeatable import take_rows

VERSION = 1
DIRECT_GAIN = 10.0


class Nodes(NamedTuple):
    """Some items, with all that the graph needs of them and their neighbours."""

    items: Tensor
    neighbours: Tensor
    """(t, K) codes, filled up with UNKNOWN."""
    rows: Tensor
    """(n, d) of the table."""
    own: Tensor
    """(t,): the items' places in `rows`."""
    others: Tensor
    """(t, K): the neighbours'."""


class Targets(NamedTuple):
    """Some items after the graph."""

    items: Tensor
    vectors: Tensor
    bias: Tensor
    neighbours: Tensor
    weights: Tensor | None


class ItemNetwork(nn.Module):
    """score(u, i) = b_i + sum_j (p_j . q_i + g A_ij) / n^power, over the n items j other than i in u's history.

    The table holds every p, and then every q before the graph. A q's last number is also part of b.
    """

    bias: Tensor
    neighbours: Tensor

    def __init__(self, catalogue: Catalogue, options: ItemOptions) -> None:
        super().__init__()
        self.schema, self.options, self.items = catalogue.schema, options, len(catalogue.items)
        width, graph, counts, links = options.width, options.item_graph, catalogue.counts + 1, catalogue.edges()
        neighbours = np.full((self.items, EDGES_PER_ITEM * (graph != "none")), UNKNOWN, dtype=np.int32)
        if graph != "none":
            neighbours[np.arange(EDGES_PER_ITEM) < links.sizes[:, None]] = links.values
        self.register_buffer("neighbours", torch.from_numpy(neighbours), persistent=False)
        prior = np.log(counts / counts.mean() / options.negative_weight)
        self.register_buffer("bias", torch.from_numpy(prior).float(), persistent=False)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(options.seed)
            self.table = nn.Parameter(torch.randn(2 * self.items, width).mul_(0.01))
            self.attention = Attention(width) if options.model == "nais" else None
            if graph != "none":
                gated = graph == "fi-gnn"
                self.links = (
                    EvenLinks() if graph == "fixed" else (AttentionLinks if gated else FactorizedItemLinks)(width)
                )
                self.update = (GatedUpdate if gated else Convolution)(width)
                self.direct = nn.Parameter(torch.zeros(()))

    @property
    def attends(self) -> bool:
        return self.attention is not None and bool(self.attention.head.any())

    def tensor(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, device=self.bias.device)

    def nodes(self, items: Tensor) -> Nodes:
        """items: (t,), each once."""
        neighbours = self.neighbours[items].long()
        wanted, places = _distinct(
            torch.cat([items, neighbours.where(neighbours >= 0, items[:, None]).flatten()]), self.items
        )
        rows = embedding(wanted + self.items, self.table, sparse=True)
        return Nodes(items, neighbours, rows, places[: len(items)], places[len(items) :].view_as(neighbours))

    def log_adjacency(self, nodes: Nodes) -> Tensor | None:
        """log A, (t, K). An item without links keeps its first slot, which `targets` leaves out."""
        if self.options.item_graph == "none":
            return None
        absent = (nodes.neighbours == UNKNOWN).index_fill_(1, nodes.items.new_zeros(1), False)
        scores = self.links(nodes.rows.detach(), nodes.own, nodes.others)
        return scores.masked_fill(absent, -torch.inf).log_softmax(dim=1)

    def targets(self, nodes: Nodes, weights: Tensor | None, links: Tensor | None = None) -> Targets:
        """weights: A, (t, K); or (t, s), of the sampled `links` (t, s)."""
        own = take_rows(nodes.rows, nodes.own)
        vectors, neighbours, others = own, nodes.neighbours, nodes.others
        if links is not None:
            neighbours, others = neighbours.gather(1, links), others.gather(1, links)
        if weights is not None:
            weights = weights * (neighbours != UNKNOWN)
            vectors = self.update(vectors, embedding_bag(others, nodes.rows, per_sample_weights=weights, mode="sum"))
        return Targets(nodes.items, vectors, own[:, -1] + self.bias[nodes.items], neighbours, weights)

    def final_targets(self, items: Tensor) -> Targets:
        logarithms = self.log_adjacency(nodes := self.nodes(items))
        return self.targets(nodes, None if logarithms is None else logarithms.exp())

    def forward(self, histories: Lists, targets: Targets, attends: bool) -> tuple[Tensor, Tensor]:
        """Log-odds (users, t), and 1 where the target is in the history."""
        starts, owners, sizes = map(self.tensor, (histories.offsets[:-1], histories.owners, histories.sizes))
        items, places = _distinct(self.tensor(histories.values), self.items)
        chosen = embedding(items, self.table, sparse=True)
        # UNKNOWN, and any item in no history, lands on a last row of zeros.
        place_of = items.new_full((self.items + 1,), -1).index_copy_(
            0, items, torch.arange(len(items), device=items.device)
        )
        choices = chosen.new_zeros(len(items) + 1, len(sizes)).index_put_((places, owners), chosen.new_ones(()))
        own = place_of[targets.items]
        seen, power = choices.index_select(0, own % len(choices)).T, self.options.history_power
        without, within = ((sizes[:, None] - less).clamp(min=1).to(seen.dtype).pow(-power) for less in (0, 1))
        scale = (seen * (within - without)).add_(without)
        sums = None
        if targets.weights is not None:
            linked = place_of[targets.neighbours] % len(choices)
            weights = DIRECT_GAIN * self.direct * targets.weights
            sums = embedding_bag(linked, choices, per_sample_weights=weights, mode="sum").T
        if attends and self.attention is not None:
            scores = self.attention(chosen, targets.vectors, own, (places, starts), power) + targets.bias
            return scores if sums is None else torch.addcmul(scores, sums, scale), seen
        itself = (embedding(targets.items, self.table, sparse=True) * targets.vectors).sum(dim=1)
        users = embedding_bag(places, chosen, starts, mode="sum")
        products = (targets.vectors @ users.T).T.addcmul_(seen, -itself)
        return ((products if sums is None else products + sums) * scale).add_(targets.bias), seen

    def save(self, path: Path) -> None:
        write_archive(
            path,
            VERSION,
            asdict(self.options),
            {name: x.float().cpu().numpy() for name, x in self.state_dict().items()},
        )

    @classmethod
    def load(cls, path: Path, catalogue: Catalogue) -> "ItemNetwork":
        with read_archive(path, VERSION) as (options, arrays):
            network = cls(catalogue, ItemOptions(**options))
            network.load_state_dict({name: torch.from_numpy(values) for name, values in arrays.items()}, assign=True)
        return network.requires_grad_(False).eval()


def _distinct(codes: Tensor, items: int) -> tuple[Tensor, Tensor]:
    """The distinct codes, and each one's place among them. Marking them beats sorting, unless they are few."""
    if 16 * len(codes) < items:
        return codes.unique(return_inverse=True)
    marked = torch.zeros(items, dtype=torch.bool, device=codes.device).index_fill_(0, codes, True)
    return marked.nonzero()[:, 0], (marked.cumsum(0) - 1)[codes]
