"""`t2g explain` for an item model: each item's strongest neighbours."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from cluster.core.run_folder import NEIGHBOURS_FILE
from cluster.families.items.page import render
from cluster.scoring.trained import ExplainRequest, Explanation
from data_pipeline.dataset.catalogue import Catalogue
from data_pipeline.preparation.user_item.events import read_titles
from data_pipeline.readers.writing import write_tables
from t2g.items.network import ItemNetwork
from t2g.items.ranking import Ranker

MOST_ITEMS, MOST_PAIRS = 10_000, 1000
"""In the JSON output. The file of neighbours has every item."""


def explain(run: Path, catalogue: Catalogue, network: ItemNetwork, request: ExplainRequest) -> Explanation:
    options, reading, staged = request.options, request.reading, request.staging
    ids, links, shared = pl.Series(catalogue.items), catalogue.edges(), catalogue.shared_users()
    titles = read_titles(options.names, reading, catalogue.schema.columns[1], ids) if options.names else None
    strengths, weights = Ranker(network).edge_effects(links)
    order = np.lexsort((-strengths, links.owners))
    ranks = np.arange(len(order)) - links.offsets[links.owners] + 1
    kept, ranks = order[ranks <= options.neighbours], ranks[ranks <= options.neighbours]
    item, other = links.owners[kept], links.values[kept]

    def rows(places: np.ndarray) -> pl.DataFrame:
        frame = pl.DataFrame({"item": ids[item[places]], "rank": ranks[places], "neighbour": ids[other[places]]})
        if titles is not None:
            frame = frame.with_columns(title=titles[item[places]], neighbour_title=titles[other[places]])
        frame = frame.with_columns(strength=strengths[kept[places]], shared_users=shared.values[kept[places]])
        return frame if weights is None else frame.with_columns(graph_weight=weights[kept[places]])

    def tables() -> Iterator[pa.Table]:
        for places in np.array_split(np.arange(len(kept)), 1 + len(kept) // 500_000):
            yield rows(places).to_arrow(compat_level=pl.CompatLevel.oldest())

    write_tables(staged / NEIGHBOURS_FILE, tables())
    strongest = np.argsort(-strengths[kept], kind="stable")[: 2 * MOST_PAIRS]
    ends = np.sort([item[strongest], other[strongest]], axis=0)
    pairs = rows(strongest[np.sort(np.unique(ends, axis=1, return_index=True)[1])[:MOST_PAIRS]]).drop("rank")
    names = {"item": "left", "neighbour": "right", "title": "left_title", "neighbour_title": "right_title"}
    result: dict[str, Any] = {"pairs": pairs.rename(names, strict=False).with_columns(confirmed=False).to_dicts()}
    listed = rows(np.flatnonzero(item < MOST_ITEMS))  # codes go from the most chosen item down
    own = [name for name in ("item", "title") if name in listed]
    each = listed.select(
        *own,
        neighbours=pl.struct(
            listed.drop(*own, "rank")
            .rename({"neighbour": "item", "neighbour_title": "title"}, strict=False)
            .get_columns()
        ),
    )
    result["items"] = each.group_by(own, maintain_order=True).agg("neighbours").to_dicts()
    return Explanation(result, render(run, network.options, result))
