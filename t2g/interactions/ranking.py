"""From a model and held-out rows to ranked, tested pairs of columns."""

from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from data_pipeline.dataset.folder import Rows
from t2g.graph import heaviest_pairs
from t2g.interactions.evidence import corrected_p_values
from t2g.interactions.probe import Pair, Probe
from t2g.interactions.strength import MOST_PAIRS, measure, pairs_to_measure


@dataclass(frozen=True)
class Ranking:
    """What `t2g explain` tells of a model's columns."""

    pairs: list[dict[str, Any]]
    """Strongest first. `p_value` is corrected for all the pairs tested, and None for a pair that was not tested."""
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
    starts = np.flatnonzero(np.diff(probe.column_of, prepend=-1))
    return np.maximum.reduceat(np.maximum.reduceat(symmetric, starts, axis=0), starts, axis=1)


def _crossed_pairs(probe: Probe) -> list[Pair]:
    pairs: list[Pair] = []
    for cross in probe.network.crossed:
        columns = sorted(map(probe.columns.index, cross.columns(probe.schema)))
        pairs += combinations(columns, 2)
    return pairs


def rank_pairs(probe: Probe, measuring: Rows, confirming: Rows, error_rate: float) -> Ranking:
    """Both sets of rows are held out, apart from each other, and in random order."""
    graph = column_graph(probe)
    proposed = _crossed_pairs(probe)
    if graph is not None:
        left, right, _ = heaviest_pairs(graph, MOST_PAIRS)
        proposed += zip(left.tolist(), right.tolist(), strict=True)
    importance, strengths = measure(probe, measuring, pairs_to_measure(probe, measuring, proposed))
    ranked = sorted(strengths, key=lambda pair: -strengths[pair])
    p_values = corrected_p_values(probe, confirming, measuring, ranked)

    names = probe.columns
    pairs = []
    for i, j in ranked:
        pair = {
            "left": names[i],
            "right": names[j],
            "strength": strengths[i, j],
            "confirmed": p_values.get((i, j), 1) <= error_rate,
            "p_value": p_values.get((i, j)),
        }
        if graph is not None:
            pair["graph_weight"] = float(graph[i, j])
        pairs.append(pair)
    by_importance = sorted(importance, key=lambda column: -importance[column])
    return Ranking(pairs, {names[column]: importance[column] for column in by_importance}, graph)
