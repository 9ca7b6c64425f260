"""Ask a network for its terms, by swapping columns between rows, and for its graph's communities."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import networkx as nx
import numpy as np
import torch

from data_pipeline.dataset.loader import send
from data_pipeline.dataset.records import Rows
from t2g.explain.column_views import levels_of
from t2g.explain.shapley import columns_of_inputs
from t2g.graph import heaviest_pairs
from t2g.model.network import Network, score_rows
from t2g.tasks import task_of

WORK = 1e11
"""Multiplications that one stage of an explanation may take: about 3 s on two cores."""
WORK_PER_VALUE = 100
"""What each value of a node costs a network, besides a dense graph."""
Pair = tuple[int, int]
Columns = tuple[int, ...]
EDGES_PER_COLUMN = 10
MAX_SPARSE_SHARE = 0.05
CELLS_AT_ONCE = 1_000_000


def subsets(columns: Columns) -> list[Columns]:
    """The non-empty subsets of the columns, smallest first."""
    return [part for size in range(1, len(columns) + 1) for part in combinations(columns, size)]


def _work_per_row(network: Network) -> int:
    partners = network.nodes if not network.options.settle_steps else 0
    return network.nodes * network.width * (WORK_PER_VALUE + partners)


class Probe:
    """Asks a network what it would give if some columns came from other rows."""

    def __init__(self, network: Network, work_per_row: int | None = None) -> None:
        """work_per_row: for any other `RowModel` with a `schema`, the multiplications that it takes to score a row."""
        self.network = network
        self.schema = network.schema
        self.task = task_of(self.schema.target)
        self.columns = self.schema.columns
        self.column_of = self.schema.column_of
        self.column_of_code, self.column_of_number = columns_of_inputs(self.schema)
        work_per_row = work_per_row or _work_per_row(network)
        self.affordable_rows = int(WORK / work_per_row)

    def features_of(self, column: int) -> list[int]:
        return np.flatnonzero(self.column_of == column).tolist()

    def swapped(self, rows: Rows, donors: Rows, columns: Sequence[int]) -> Rows:
        """The rows, with these columns taken from the donors. Either may be a single row, which then serves all."""
        numbers = np.where(np.isin(self.column_of_number, columns), donors.numbers, rows.numbers)
        codes = np.where(np.isin(self.column_of_code, columns), donors.codes, rows.codes)
        return rows._replace(codes=codes, numbers=numbers)

    def outputs(self, rows: Rows, donors: Rows | None = None, columns: Sequence[int] = ()) -> np.ndarray:
        """The network's outputs, (rows, outputs): logits, or values in deviations of the target."""
        if donors is not None:
            rows = self.swapped(rows, donors, columns)
        return score_rows(self.network, rows.codes, rows.numbers).cpu().numpy()

    def each_swap(self, rows: Rows, donors: Rows, groups: Sequence[Columns]) -> Iterator[np.ndarray]:
        """The `outputs` for each group of columns in turn. Groups are scored in batches that fill all threads."""
        count = max(1, CELLS_AT_ONCE // rows.codes.size)
        for start in range(0, len(groups), count):
            batch = [self.swapped(rows, donors, columns) for columns in groups[start : start + count]]
            yield from np.split(self.outputs(Rows.joined(batch)), len(batch))

    @cached_property
    def _graph(self) -> torch.Tensor | None:
        """The network's graph. One with few edges is a sparse tensor, which the usual trunk multiplies by faster."""
        graph = self.network.graph()
        if graph is None or not (self.network.has_trunk and graph.is_cpu):
            return graph
        return graph.detach().to_sparse() if graph.count_nonzero() < MAX_SPARSE_SHARE * graph.numel() else graph

    def slopes(self, rows: Rows, direction: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        """The features' nodes, and the gradient by them of the outputs along a direction. Both are (m, rows, d)."""
        network = self.network
        device = network.bias.device
        numbers = send(rows.numbers, device)
        codes = network.node_codes(send(rows.codes, device), numbers)
        vectors, numbers = network.embedding.tiled_vectors(codes, numbers)
        with torch.enable_grad():
            nodes = network.embedding(vectors, numbers).requires_grad_()
            outputs = network.read(nodes, None if self._graph is None else torch.stack([self._graph] * len(nodes)))
            own = outputs[..., network.shown][..., : len(direction)]
            (gradient,) = torch.autograd.grad((own * own.new_tensor(direction)).sum(), nodes)
        features = len(self.schema.features)
        return _untiled(nodes, len(rows.codes))[:features], _untiled(gradient, len(rows.codes))[:features]


def _untiled(values: torch.Tensor, rows: int) -> torch.Tensor:
    """Reshape (tiles, m, 32, d) to (m, rows, d)."""
    return values.detach().transpose(0, 1).flatten(1, 2)[:, :rows]


def first_rows(rows: Rows, most: int) -> Rows:
    return rows.take(np.arange(min(most, len(rows.row))))


def _each_row(rows: Rows) -> list[Rows]:
    return [rows.take(np.array([i])) for i in range(len(rows.row))]


def in_place_of_others(probe: Probe, rows: Rows, anchors: Rows, columns: list[int]) -> np.ndarray:
    """The mean output of the anchor rows when they take these columns from each row: a function of those alone."""
    codes = rows.codes[:, np.isin(probe.column_of_code, columns)]
    numbers = rows.numbers[:, np.isin(probe.column_of_number, columns)]
    levels = levels_of(*codes.T, *numbers.T)
    distinct = rows.take(np.unique(levels, return_index=True)[1])
    return np.mean([probe.outputs(anchor, distinct, columns) for anchor in _each_row(anchors)], axis=0)[levels]


def without(probe: Probe, rows: Rows, anchors: Rows, columns: list[int]) -> np.ndarray:
    """The mean output of each row when it takes these columns from the anchors: a function of all other columns."""
    return np.mean([probe.outputs(rows, anchor, columns) for anchor in _each_row(anchors)], axis=0)


@dataclass
class Terms:
    """The output as a function of `only` some columns, and `lacking` them. Every array is (rows, outputs)."""

    whole: np.ndarray
    only: dict[Columns, np.ndarray]
    lacking: dict[Columns, np.ndarray]

    @classmethod
    def of(cls, probe: Probe, rows: Rows, anchors: Rows, pairs: list[Pair], triples: list[Columns]) -> "Terms":
        """Triples get a `pure` term alone."""
        groups = dict.fromkeys(part for pair in pairs for part in subsets(pair))
        with_triples = groups | dict.fromkeys(part for triple in triples for part in subsets(triple))
        only = {each: in_place_of_others(probe, rows, anchors, list(each)).astype(np.float32) for each in with_triples}
        lacking = {group: without(probe, rows, anchors, list(group)).astype(np.float32) for group in groups}
        return cls(probe.outputs(rows), only, lacking)

    def pure(self, columns: Columns) -> np.ndarray:
        """The interaction of all these columns with the others held fixed, up to a constant."""
        return np.sum([(-1) ** (len(columns) - len(part)) * self.only[part] for part in subsets(columns)], axis=0)

    def total(self, pair: Columns) -> np.ndarray:
        """The sum of all terms that hold both columns, those of higher order included."""
        return self.whole - self.lacking[pair[:1]] - self.lacking[pair[1:]] + self.lacking[pair]

    def apart(self, pair: Columns) -> list[np.ndarray]:
        """The rest of the model, in three parts, none of which depends on both columns."""
        return [self.lacking[group] for group in (pair[:1], pair[1:], pair)]


def communities(graph: np.ndarray, seed: int) -> list[list[int]]:
    """Louvain's method on what edges weigh beyond those of a uniform graph. Largest first; a column may be alone."""
    left, right, weights = heaviest_pairs(graph, EDGES_PER_COLUMN * len(graph))
    uniform_weight = graph.sum() / max(1, len(graph) * (len(graph) - 1))
    heavy = nx.empty_graph(len(graph))
    for i, j, excess in zip(left.tolist(), right.tolist(), weights - uniform_weight, strict=True):
        if excess > 1e-9:
            heavy.add_edge(i, j, weight=excess)
    groups = [sorted(group) for group in nx.community.louvain_communities(heavy, seed=seed)]
    return sorted(groups, key=lambda group: (-len(group), group))
