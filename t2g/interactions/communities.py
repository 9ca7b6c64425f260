"""Groups of columns that a learned graph links closely."""

import networkx as nx
import numpy as np

from t2g.graph import heaviest_pairs

LINKS_PER_COLUMN = 10


def communities(graph: np.ndarray, seed: int) -> list[list[int]]:
    """Louvain's method on what links weigh beyond those of a uniform graph. Largest first; a column may be alone."""
    left, right, weights = heaviest_pairs(graph, LINKS_PER_COLUMN * len(graph))
    excess = weights - graph.sum() / max(1, len(graph) * (len(graph) - 1))
    links = nx.empty_graph(len(graph))
    links.add_weighted_edges_from(
        link for link in zip(left.tolist(), right.tolist(), excess, strict=True) if link[2] > 1e-9
    )
    return sorted(map(sorted, nx.community.louvain_communities(links, seed=seed)), key=lambda own: (-len(own), own))
