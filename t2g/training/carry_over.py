"""Start training from a trained network, on a dataset that was prepared with that network's encoder.

The new network may have more codes, nodes and classes. It begins with the former one's predictions all the same.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.lineage import Lineage
from data_pipeline.dataset.schema import RARE, Split
from data_pipeline.errors import InputError
from t2g.discovery.findings import Findings
from t2g.discovery.warm_findings import continued_findings, inherited_codes
from t2g.embeddings.on_disk import MappedTable
from t2g.embeddings.row_optimizers import PRIOR_SQUARES
from t2g.embeddings.store import EmbeddingStore, ReadRows
from t2g.model.layers import TABLE, Linear
from t2g.model.network import Network
from t2g.options import RETRAINING_SLOWDOWN, ModelOptions

RANDOM_REFIT_SLOWDOWN = 100
FROM_FINDINGS = ("additive.effects", "additive.slopes", "additive.intercept", "bounds.of_outputs")
CURVES = ("embedding.curves.weights", "embedding.curves.phases", "embedding.curves.knots")
"""These weights have a row for each number with many values. Which numbers those are can change with the vocabulary."""


def refit_options(options: ModelOptions, split: Split) -> ModelOptions:
    """The options of the last pass, which is a warm start on the held-out rows.

    Only later rows have much to teach the dense weights. Random ones mostly bring more rows of rare values.
    """
    slowdown = RETRAINING_SLOWDOWN if split["kind"] == "time" else RANDOM_REFIT_SLOWDOWN
    return options.slowed(slowdown)


@dataclass(frozen=True)
class WarmStart:
    """A trained network, and how a new dataset's codes follow from its own."""

    network: Network
    lineages: Sequence[Lineage]
    """One lineage for each of the network's features."""
    found: Findings
    """The findings that the network was trained with."""
    squares: ReadRows | None
    """Adagrad's sum for each row of its table."""

    def findings(self, dataset: Dataset, options: ModelOptions) -> Findings:
        return continued_findings(self.network, self.found, dataset, self.lineages, options)

    @torch.no_grad()
    def carry_over(self, network: Network, store: EmbeddingStore) -> Tensor:
        """Give a new network and its store the trained weights, and return Adagrad's sums for the store's rows.

        A new value starts from the row that it shared until now, and a new node starts without a say.
        """
        inherited = inherited_codes(self.network, network.schema, network.crossed, self.lineages)
        inherited = [(old, new, lineage) for old, new, lineage in inherited if old < self.network.nodes]
        places = torch.tensor([new for _, new, _ in sorted(inherited, key=lambda each: each[0])])
        self._carry_dense_weights(network, places)
        squares = self._carry_table(network, store, inherited)
        self._restart_numbers(network, store)
        new_nodes = torch.from_numpy(np.setdiff1d(np.arange(network.nodes), places))
        if len(new_nodes):
            network.silence(new_nodes)
        return squares

    def _carry_dense_weights(self, network: Network, places: Tensor) -> None:
        """Copy the former dense weights into the network. places: where each former node now is."""
        former = self.network.state_dict()
        for name, values in network.state_dict().items():
            if name in former and name not in (TABLE, *CURVES, *FROM_FINDINGS):
                _fill(values, former[name], places, network.nodes)
        layers = dict(self.network.named_modules())
        for name, layer in network.named_modules():
            if isinstance(layer, Linear) and name in layers:
                layer.weight.data *= layers[name].scale / layer.scale

        kept = [i for i in network.embedding.curved.tolist() if not network.schema.features[i].is_restarted]
        shared = np.intersect1d(kept, self.network.embedding.curved)
        rows, former_rows = (np.searchsorted(each.embedding.curved, shared) for each in (network, self.network))
        for name in former.keys() & network.state_dict().keys() & set(CURVES):
            network.state_dict()[name][rows] = former[name][former_rows]

    def _carry_table(
        self, network: Network, store: EmbeddingStore, inherited: list[tuple[int, int, Lineage]]
    ) -> Tensor:
        embedding = self.network.embedding
        starts = network.embedding.table_starts
        rows = torch.full((int(starts[-1]),), -1)
        is_kept = torch.zeros(len(rows), dtype=torch.bool)
        for old, new, lineage in inherited:
            used = np.where(lineage.former < int(embedding.kept_codes[old]), lineage.former, RARE)
            rows[starts[new] : starts[new + 1]] = torch.from_numpy(embedding.table_starts[old] + used)
            is_kept[starts[new] : starts[new + 1]] = torch.from_numpy(lineage.is_kept)
        is_known = rows >= 0
        rows = rows.clamp(min=0)
        table = embedding.source.stored if isinstance(embedding.source, MappedTable) else embedding.table
        store.fill(store.table, lambda new: table[rows[new]] * is_known[new, None])
        squares = store.table.new_full((len(store.table),), PRIOR_SQUARES)
        if read_squares := self.squares:
            store.fill(squares, lambda new: read_squares(rows[new]).where(is_kept[new], PRIOR_SQUARES))
        return squares

    def _restart_numbers(self, network: Network, store: EmbeddingStore) -> None:
        """A number that is fitted anew starts flat. What the former number gave moves into the rows of its codes."""
        embedding = network.embedding
        for node, lineage in enumerate(self.lineages):
            if network.schema.features[node].is_restarted:
                embedding.slope[node] = 0
                numbers = np.zeros(len(lineage.former)) if lineage.numbers is None else lineage.numbers
                rows = torch.arange(*embedding.table_starts[node : node + 2])
                store.add(rows, self.network.embedding.of_numbers(node, torch.from_numpy(numbers).float()))


def _fill(grown: Tensor, former: Tensor, places: Tensor, nodes: int) -> None:
    """Copy former weights into grown ones. Values by node go to their nodes' places; any other axis may have grown."""
    axes = []
    for former_size, size in zip(former.shape, grown.shape, strict=True):
        for_each, rest = divmod(former_size, len(places))
        if not rest and size == for_each * nodes:
            axes.append((places[:, None] * for_each + torch.arange(for_each)).flatten())
        elif size >= former_size:
            axes.append(torch.arange(former_size))
        else:
            raise InputError("the options give the network another shape than in the run that it starts from.")
    grown[torch.meshgrid(axes, indexing="ij") if axes else ()] = former
