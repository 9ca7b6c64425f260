"""Start training from a trained network, on a dataset that was prepared with that network's encoder."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from data_pipeline.core.errors import InputError
from data_pipeline.dataset.lineage import Lineage
from t2g.crosses import code_starts
from t2g.discovery.continuation import cross_lineage
from t2g.distributed.mapped import MappedTable
from t2g.distributed.store import EmbeddingStore, ReadRows
from t2g.nn.bounds import UNBOUNDED
from t2g.nn.network import Network
from t2g.nn.rules import TABLE
from t2g.nn.sparse import PRIOR_SQUARES

EFFECTS = "additive.effects"
CURVES = ("embedding.curves.weights", "embedding.curves.phases", "embedding.curves.knots")
"""They have a row for each number with many values. Which numbers those are can change with the vocabulary."""


@dataclass(frozen=True)
class WarmStart:
    """A trained network, and how a new dataset's codes follow from its own."""

    network: Network
    lineages: Sequence[Lineage]
    """One for each feature."""
    squares: ReadRows | None = None
    """Adagrad's sum for each row of the network's table."""

    def carry_over(self, network: Network, store: EmbeddingStore) -> Tensor:
        """Give a new network and its store the trained weights, and return Adagrad's sums for the store's rows.

        A new value starts from the row that it shared until now, so the network at first predicts as the former did.
        """
        starts = code_starts(self.network.schema, self.network.crossed)
        crosses = zip(self.network.crossed, network.crossed, strict=True)
        lineages = [*self.lineages, *(cross_lineage(former, cross, self.lineages) for former, cross in crosses)]
        rows = torch.from_numpy(np.concatenate([own.former + at for own, at in zip(lineages, starts, strict=False)]))
        is_kept = torch.from_numpy(np.concatenate([own.is_kept for own in lineages]))

        weights = {}
        for name, values in self.network.state_dict().items():
            is_dropped = name in CURVES or (name.startswith("additive.") and not network.additive)
            if not is_dropped:
                weights[name] = values[rows] if name == EFFECTS else values
        weights[TABLE] = network.embedding.table
        weights |= self._curve_weights(network)
        try:
            network.load_state_dict(weights)
        except RuntimeError:
            raise InputError(
                "the options give the network another shape than in the run that it starts from."
            ) from None
        if network.bounds:
            network.bounds.of_outputs.copy_(torch.tensor([-UNBOUNDED, UNBOUNDED]))  # the new labels may lie beyond

        source = self.network.embedding.source
        table = source.stored if isinstance(source, MappedTable) else self.network.embedding.table
        store.fill(store.table, lambda new: table[rows[new]])
        squares = store.table.new_full((len(store.table),), PRIOR_SQUARES)
        if read_squares := self.squares:
            store.fill(squares, lambda new: read_squares(rows[new]).where(is_kept[new], PRIOR_SQUARES))
        return squares

    def _curve_weights(self, network: Network) -> dict[str, Tensor]:
        former = self.network.state_dict()
        weights = {name: values.clone() for name, values in network.state_dict().items() if name in CURVES}
        features, former_features = (each.embedding.curved.numpy() for each in (network, self.network))
        _, places, former_places = np.intersect1d(features, former_features, return_indices=True)
        for name in weights.keys() & former.keys():
            weights[name][places] = former[name][former_places]
        return weights
