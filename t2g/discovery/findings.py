"""What discovery found in a dataset, how that starts a network, and its file."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from operator import call
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.schema import FIRST_VALUE
from data_pipeline.randomness import uniform
from data_pipeline.storage.archives import read_archive, write_archive
from t2g.crosses import Cross, crosses_as_arrays, take_crosses
from t2g.discovery.aggregates import Past, Spread, follow, state_values
from t2g.embeddings.store import EmbeddingStore
from t2g.model.network import Network

VERSION = 2
"""Version 2 adds aggregates."""
DISCOVERY_FILE = "discovery.npz"
FACTOR_SIZE = 0.7
"""The length of a product's factor in its node, for each deviation of the factor."""
STATE_SIZE = 0.5


class Factors(NamedTuple):
    """The products of the pair scan. A factor is slope * number + a value for each code."""

    pairs: np.ndarray
    """(products, 2) features. Factor 2 p is product p's left one, and factor 2 p + 1 its right one."""
    slopes: np.ndarray
    """(factors,)."""
    owners: np.ndarray
    """The factor that each of the values belongs to."""
    codes: np.ndarray
    values: np.ndarray


class Effects(NamedTuple):
    """The weights of an `AdditiveBlend`."""

    effects: np.ndarray
    slopes: np.ndarray
    intercept: np.ndarray


@dataclass(frozen=True)
class Findings:
    """The result of discovery, which depends on the dataset, the seed and the options of discovery alone."""

    crosses: tuple[Cross, ...] = ()
    cell_counts: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))
    """The counts of the crosses' codes, as `Dataset.code_counts` has those of the features'."""
    factors: Factors | None = None
    additive: Effects | None = None
    knots: np.ndarray | None = None
    """(numeric features, knots): the quantiles of each number."""
    output_range: np.ndarray | None = None
    """The least and the largest output that a regression's training labels call for."""
    past: Past | None = None

    def followed(self, dataset: Dataset, spread: Spread = call) -> "Findings":
        """These findings, once their aggregates have been through all rows. Discovery itself reads only samples."""
        if self.past is None or self.past.codes.size:
            return self
        crosses, past = follow(dataset, self.crosses, self.past, spread)
        return replace(self, crosses=tuple(crosses), past=past)

    @torch.no_grad()
    def start(self, network: Network, store: EmbeddingStore) -> None:
        """Set the first weights of a network that was built with these crosses."""
        if self.factors:
            _start_products(network, self.factors, store)
        for node, cross in enumerate(self.crosses, len(network.schema.features)):
            if cross.memory:  # its codes start on a plane, by their rate and count, so that rare ones are in order too
                draws = uniform(np.arange(2 * network.width), network.options.seed, "states", node).reshape(2, -1)
                vectors = state_values() @ np.sign(draws - 0.5) * STATE_SIZE
                rows = network.embedding.table_starts[node] + FIRST_VALUE + np.arange(len(vectors))
                store.add(torch.from_numpy(rows), torch.from_numpy(vectors).float())
        if self.additive and network.additive:
            for name, values in self.additive._asdict().items():
                getattr(network.additive, name).copy_(torch.from_numpy(values))
        if self.knots is not None:
            network.embedding.place_knots(torch.from_numpy(self.knots))
            if network.monotone:
                network.monotone.knots.copy_(torch.from_numpy(self.knots)[network.monotone.places])
        if self.output_range is not None and network.bounds:
            network.bounds.of_outputs.copy_(torch.from_numpy(self.output_range))

    def save(self, path: Path) -> None:
        records, arrays = crosses_as_arrays(self.crosses)
        for part in (self.factors, self.additive, self.past):
            if part:
                arrays |= {f"{type(part).__name__}.{name}": values for name, values in part._asdict().items()}
        plain = {"cell_counts": self.cell_counts, "knots": self.knots, "output_range": self.output_range}
        arrays |= {name: values for name, values in plain.items() if values is not None}
        write_archive(path, VERSION, {"crosses": records}, arrays)

    @classmethod
    def load(cls, path: Path) -> "Findings":
        with read_archive(path, VERSION) as (header, arrays):
            crosses = take_crosses(header["crosses"], arrays)
            factors, additive, past = (_take(arrays, kind) for kind in (Factors, Effects, Past))
            return cls(crosses, factors=factors, additive=additive, past=past, **arrays)


def _take(arrays: dict[str, np.ndarray], kind: Any) -> Any:
    """Remove a part's arrays from the others, and return that part, if it is there."""
    names = [f"{kind.__name__}.{name}" for name in kind._fields]
    return kind(*map(arrays.pop, names)) if names[0] in arrays else None


def code_counts(aggregates: Sequence[Cross], cell_counts: Sequence[np.ndarray]) -> np.ndarray:
    """Join the crosses' cell counts into counts by code, as `Dataset.code_counts` has for the features."""
    cell_counts = [*(np.full(each.values, np.inf) for each in aggregates), *cell_counts]
    padded = [np.pad(counts, (FIRST_VALUE, 0), constant_values=np.inf) for counts in cell_counts]
    return np.concatenate([np.empty(0), *padded]).astype(np.float32)


def _start_products(network: Network, factors: Factors, store: EmbeddingStore) -> None:
    """Each product's two factors go into their nodes along one random direction, and their edge starts heavy."""
    embedding = network.embedding
    for factor, feature in enumerate(factors.pairs.ravel().tolist()):
        draws = uniform(np.arange(network.width), network.options.seed, "direction", factor // 2)
        direction = torch.from_numpy(np.sign(draws - 0.5) * FACTOR_SIZE / network.width**0.5)
        is_own = factors.owners == factor
        rows = torch.from_numpy(embedding.table_starts[feature] + factors.codes[is_own])
        store.add(rows, torch.from_numpy(factors.values[is_own]).outer(direction.float()))
        embedding.slope[feature] += float(factors.slopes[factor]) * direction
    if network.links:
        network.links.favour(factors.pairs.tolist())
