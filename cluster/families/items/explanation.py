"""`t2g explain` for an item model, and its report."""

from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from matplotlib.axes import Axes

from cluster.families.items.family import VERDICT, item_name
from cluster.report.figures import BLUE, ORANGE, canvas, label, svg
from cluster.report.run_page import describe_test_scores, fill, learning
from cluster.run_folder import NEIGHBOURS_FILE
from cluster.scoring.trained import ExplainRequest, ModelExplanation
from data_pipeline.dataset.catalogue import UNKNOWN, Catalogue
from data_pipeline.dataset.folder import read_warnings
from data_pipeline.preparation.user_item.events import read_titles
from data_pipeline.readers.writing import write_tables
from t2g.items.item_network import ItemNetwork
from t2g.items.ranking import Ranker

LISTED_ITEMS = 200
DRAWN_ITEMS = 8
MAX_RAYS = 10
MAX_ITEMS = 10_000
MAX_PAIRS = 1000
"""MAX_ITEMS and MAX_PAIRS limit the JSON output. The file of neighbours has every item."""
EDGES_AT_ONCE = 500_000
PRODUCTS_AT_ONCE = 1 << 15
PAIR_COLUMNS = {"item": "left", "neighbour": "right", "title": "left_title", "neighbour_title": "right_title"}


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
    options = request.options
    ids = pl.Series(catalogue.items)
    titles = read_titles(options.names, request.reading, catalogue.schema.columns[1], ids) if options.names else None

    def named(edges: pl.DataFrame) -> pl.DataFrame:
        """The edges with ids in place of their codes, and any titles."""
        items, ranks, neighbours, *measures = edges.get_columns()
        columns = {"item": ids[items], "rank": ranks, "neighbour": ids[neighbours]}
        if titles is not None:
            columns |= {"title": titles[items], "neighbour_title": titles[neighbours]}
        return pl.DataFrame(columns).hstack(measures)

    edges = _ranked_edges(catalogue, network).filter(pl.col("rank") <= options.neighbours)
    slices = (edges.slice(start, EDGES_AT_ONCE) for start in range(0, edges.height + 1, EDGES_AT_ONCE))
    tables = (named(some).to_arrow(compat_level=pl.CompatLevel.oldest()) for some in slices)
    write_tables(request.staging / NEIGHBOURS_FILE, tables)

    pairs = named(_strongest_pairs(edges)).drop("rank").rename(PAIR_COLUMNS, strict=False)
    most_chosen = named(edges.filter(pl.col("item") < MAX_ITEMS))  # these have the lowest codes
    items = _by_item(most_chosen)
    facts = {
        "options": network.options,
        "scores": describe_test_scores(run),
        "verdict": VERDICT,
        "warnings": read_warnings(run),
        "items": items[:LISTED_ITEMS],
        "name": item_name,
        "stars": [(item, star(item)) for item in items[:DRAWN_ITEMS]],
    }
    facts |= learning(run, {"valid_ndcg@10": "NDCG@10", "valid_hr@10": "HR@10"}, "validation")
    result = {"pairs": pairs.with_columns(confirmed=False).to_dicts(), "items": items}
    return ModelExplanation(result, fill(__package__, "items.html", facts))


def _ranked_edges(catalogue: Catalogue, network: ItemNetwork) -> pl.DataFrame:
    """A row for each edge, with the codes of its items, ordered by item and then by falling strength.

    An edge's strength is what its neighbour alone adds to the item's score.
    """
    edges = catalogue.edges()
    targets = Ranker(network).targets
    has_edge = targets.neighbours != UNKNOWN
    items, neighbours = (network.tensor(codes).split(PRODUCTS_AT_ONCE) for codes in (edges.owners, edges.values))
    blocks = zip(items, neighbours, strict=True)
    strengths = torch.cat([(targets.vectors[own] * network.table[other]).sum(dim=1) for own, other in blocks])
    measures = {"strength": strengths.cpu().numpy(), "shared_users": catalogue.shared_users().values}
    if targets.weights is not None and targets.bonuses is not None:
        measures["strength"] += targets.bonuses[has_edge].cpu().numpy()
        measures["graph_weight"] = targets.weights[has_edge].cpu().numpy()
    ranks = np.arange(len(strengths)) - edges.offsets[edges.owners] + 1
    order = np.lexsort((-measures["strength"], edges.owners))
    ordered = pl.DataFrame({"neighbour": edges.values, **measures})[order]
    return pl.DataFrame({"item": edges.owners, "rank": ranks}).hstack(ordered)


def _strongest_pairs(edges: pl.DataFrame) -> pl.DataFrame:
    """The strongest pairs of items, each listed once, in its stronger direction."""
    strongest = edges.sort("strength", descending=True, maintain_order=True).head(2 * MAX_PAIRS)
    undirected = pl.concat_list("item", "neighbour").list.sort()
    return strongest.filter(undirected.is_first_distinct()).head(MAX_PAIRS)


def _by_item(edges: pl.DataFrame) -> list[dict[str, Any]]:
    """Each item with its list of neighbours."""
    item_columns = [name for name in ("item", "title") if name in edges]
    neighbours = edges.drop(*item_columns, "rank")
    neighbours = neighbours.rename({"neighbour": "item", "neighbour_title": "title"}, strict=False)
    nested = edges.select(*item_columns, neighbours=pl.struct(neighbours.get_columns()))
    return nested.group_by(item_columns, maintain_order=True).agg("neighbours").to_dicts()
