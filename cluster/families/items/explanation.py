"""`t2g explain` for an item model, and its report."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from matplotlib.axes import Axes

from cluster.families.items.family import VERDICT, item_name
from cluster.report.figures import BLUE, ORANGE, canvas, label, svg
from cluster.report.run_page import describe_test_scores, fill, learning
from cluster.run_folder import NEIGHBOURS_FILE
from cluster.scoring.trained import ExplainRequest, ModelExplanation
from data_pipeline.dataset.catalogue import Catalogue
from data_pipeline.dataset.folder import read_warnings
from data_pipeline.preparation.user_item.events import read_titles
from data_pipeline.readers.writing import write_tables
from t2g.items.item_network import ItemNetwork
from t2g.items.item_options import ItemOptions
from t2g.items.ranking import Ranker

LISTED_ITEMS = 200
DRAWN_ITEMS = 8
MAX_RAYS = 10
MAX_ITEMS = 10_000
MAX_PAIRS = 1000
"""MAX_ITEMS and MAX_PAIRS limit the JSON output. The file of neighbours has every item."""
EDGES_AT_ONCE = 500_000


def render(run: Path, options: ItemOptions, result: dict[str, Any]) -> str:
    """The report as HTML. result: what `explain --json` prints."""
    items = result["items"]
    facts = {
        "options": options,
        "scores": describe_test_scores(run),
        "verdict": VERDICT,
        "warnings": read_warnings(run),
        "items": items[:LISTED_ITEMS],
        "name": item_name,
        "stars": [(item, star(item)) for item in items[:DRAWN_ITEMS]],
    }
    facts |= learning(run, {"valid_ndcg@10": "NDCG@10", "valid_hr@10": "HR@10"}, "validation")
    return fill(__package__, "items.html", facts)


@svg
def star(item: dict[str, Any]) -> Axes:
    """The item on the left, with a ray to each of its neighbours on the right."""
    neighbours = item["neighbours"][:MAX_RAYS]
    strongest = max(abs(neighbour["strength"]) for neighbour in neighbours) or 1
    middle = (len(neighbours) - 1) / 2
    axes = canvas(5.2, 0.5 + 0.24 * len(neighbours))
    for height, neighbour in enumerate(neighbours):
        width = 0.4 + 3 * max(0, neighbour["strength"]) / strongest
        axes.plot([0, 1], [middle, height], color=ORANGE, linewidth=width)
        axes.plot(1, height, "o", color=BLUE)
        axes.text(1.08, height, label(item_name(neighbour)), va="center")
    axes.plot(0, middle, "o", color=BLUE, markersize=10)
    axes.text(-0.1, middle, label(item_name(item)), ha="right", va="center")
    axes.set(xlim=(-1.7, 2.7), ylim=(len(neighbours) - 0.4, -0.6))
    axes.axis("off")
    return axes


def explain(run: Path, catalogue: Catalogue, network: ItemNetwork, request: ExplainRequest) -> ModelExplanation:
    neighbours = _Neighbours(catalogue, network, request)
    write_tables(request.staging / NEIGHBOURS_FILE, neighbours.tables())
    result = {"pairs": neighbours.strongest_pairs(), "items": neighbours.by_item()}
    return ModelExplanation(result, render(run, network.options, result))


class _Neighbours:
    """The strongest edges of each item. The arrays have a value for each edge, ordered by item and then by rank."""

    def __init__(self, catalogue: Catalogue, network: ItemNetwork, request: ExplainRequest) -> None:
        self.ids = pl.Series(catalogue.items)
        self.titles = None
        if request.options.names:
            self.titles = read_titles(request.options.names, request.reading, catalogue.schema.columns[1], self.ids)

        edges = catalogue.edges()
        strengths, graph_weights = Ranker(network).edge_effects(edges)
        order = np.lexsort((-strengths, edges.owners))
        ranks = np.arange(len(order)) - edges.offsets[edges.owners] + 1
        is_kept = ranks <= request.options.neighbours
        kept = order[is_kept]
        self.ranks = ranks[is_kept]
        self.items = edges.owners[kept]
        self.neighbours = edges.values[kept]
        self.strengths = strengths[kept]
        self.shared_users = catalogue.shared_users().values[kept]
        self.graph_weights = None if graph_weights is None else graph_weights[kept]

    def tables(self) -> Iterator[pa.Table]:
        """The content of neighbours.csv."""
        count = len(self.items)
        for edges in np.array_split(np.arange(count), 1 + count // EDGES_AT_ONCE):
            yield self._frame(edges).to_arrow(compat_level=pl.CompatLevel.oldest())

    def strongest_pairs(self) -> list[dict[str, Any]]:
        """The strongest pairs of items, each listed once, in its stronger direction."""
        strongest = np.argsort(-self.strengths, kind="stable")[: 2 * MAX_PAIRS]
        undirected = np.sort([self.items[strongest], self.neighbours[strongest]], axis=0)
        _, first_of_each = np.unique(undirected, axis=1, return_index=True)
        edges = strongest[np.sort(first_of_each)[:MAX_PAIRS]]
        names = {"item": "left", "neighbour": "right", "title": "left_title", "neighbour_title": "right_title"}
        pairs = self._frame(edges).drop("rank").rename(names, strict=False)
        return pairs.with_columns(confirmed=False).to_dicts()

    def by_item(self) -> list[dict[str, Any]]:
        """The most chosen items, which have the lowest codes, each with its list of neighbours."""
        frame = self._frame(np.flatnonzero(self.items < MAX_ITEMS))
        item_columns = [name for name in ("item", "title") if name in frame]
        neighbours = frame.drop(*item_columns, "rank")
        neighbours = neighbours.rename({"neighbour": "item", "neighbour_title": "title"}, strict=False)
        nested = frame.select(*item_columns, neighbours=pl.struct(neighbours.get_columns()))
        return nested.group_by(item_columns, maintain_order=True).agg("neighbours").to_dicts()

    def _frame(self, edges: np.ndarray) -> pl.DataFrame:
        items = self.items[edges]
        neighbours = self.neighbours[edges]
        columns = {"item": self.ids[items], "rank": self.ranks[edges], "neighbour": self.ids[neighbours]}
        if self.titles is not None:
            columns["title"] = self.titles[items]
            columns["neighbour_title"] = self.titles[neighbours]
        columns["strength"] = self.strengths[edges]
        columns["shared_users"] = self.shared_users[edges]
        if self.graph_weights is not None:
            columns["graph_weight"] = self.graph_weights[edges]
        return pl.DataFrame(columns)
