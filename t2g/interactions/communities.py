"""Groups of columns that a learned graph joins closely."""

import networkx as nx
import numpy as np

from t2g.graph import heaviest_pairs

EDGES_PER_COLUMN = 10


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
