"""From a model and held-out rows to ranked, tested pairs of columns."""

from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from data_pipeline.dataset.folder import Rows
from t2g.explain.claims import Triples, corrected_verdicts
from t2g.explain.entities import Groups
from t2g.explain.probe import Pair, Probe
from t2g.explain.significance import evidence_facts, warn_of_entities
from t2g.explain.strength import MAX_PAIRS, measure, pairs_to_measure, triple_strength
from t2g.graph import heaviest_pairs


@dataclass(frozen=True)
class Ranking:
    """What `t2g explain` tells of a model's columns."""

    pairs: list[dict[str, Any]]
    """Strongest first. `p_value` is corrected for all the pairs tested, and None for a pair that was not tested."""
    triples: list[dict[str, Any]]
    """The same, for the model's crosses of three columns."""
    importance: dict[str, float]
    """Largest first."""
    graph: np.ndarray | None
    """(columns, columns), for a model that learns one."""


def column_graph(probe: Probe) -> np.ndarray | None:
    """(A_ij + A_ji) / 2. Between columns of several features, the heaviest of their edges."""
    graph = probe.network.feature_graph()
    if graph is None:
        return None
    adjacency = graph.cpu().numpy()
    symmetric = (adjacency + adjacency.T) / 2
    heaviest = np.zeros((len(probe.columns), len(probe.columns)))
    np.maximum.at(heaviest, np.ix_(probe.column_of, probe.column_of), symmetric)
    return heaviest


def _crossed_pairs(probe: Probe) -> list[Pair]:
    pairs: list[Pair] = []
    for cross in probe.network.crossed:
        columns = sorted(map(probe.columns.index, cross.columns(probe.schema)))
        pairs += combinations(columns, 2)
    return pairs


def _crossed_triples(probe: Probe) -> Triples:
    """Of several crosses of the same three columns, the first."""
    triples: Triples = {}
    for cross in probe.network.crossed:
        columns = tuple(sorted(map(probe.columns.index, cross.columns(probe.schema))))
        if len(columns) == 3:
            triples.setdefault(columns, cross.views)
    return triples


def rank_pairs(
    probe: Probe, measuring: Rows, confirming: Rows, error_rate: float, groups: Groups | None = None
) -> Ranking:
    """Both sets of rows are held out, apart from each other, and in random order. groups: of the confirming rows."""
    graph = column_graph(probe)
    proposed = _crossed_pairs(probe)
    if graph is not None:
        left, right, _ = heaviest_pairs(graph, MAX_PAIRS)
        proposed += zip(left.tolist(), right.tolist(), strict=True)
    importance, strengths = measure(probe, measuring, pairs_to_measure(probe, measuring, proposed))
    ranked = sorted(strengths, key=lambda pair: -strengths[pair])
    crossed = _crossed_triples(probe)
    verdicts = corrected_verdicts(probe, confirming, groups, measuring, ranked, crossed)

    names = probe.columns
    warn_of_entities(verdicts.values(), names)
    pairs = []
    for i, j in ranked:
        pair = {"left": names[i], "right": names[j], "strength": strengths[i, j]}
        pair |= evidence_facts(verdicts.get((i, j)), error_rate, names)
        if graph is not None:
            pair["graph_weight"] = float(graph[i, j])
        pairs.append(pair)
    triples: list[dict[str, Any]] = [
        {"columns": [names[i] for i in triple], "strength": triple_strength(probe, measuring, triple)}
        | evidence_facts(verdicts.get(triple), error_rate, names)
        for triple in crossed
    ]
    triples.sort(key=lambda triple: -triple["strength"])
    by_importance = sorted(importance, key=lambda column: -importance[column])
    return Ranking(pairs, triples, {names[column]: importance[column] for column in by_importance}, graph)
