"""`t2g explain`: rank and test a run's pairs of columns on its held-out rows, and write the report."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from cluster.group_fhim import explanation as group_explanation
from cluster.items import explanation as item_explanation
from cluster.options import ExplainOptions, refuse_item_options
from cluster.report.page import render
from cluster.run_folder import COMMUNITIES_FILE, INTERACTIONS_FILE, REPORT_FILE, RunRecord
from cluster.runs import find_dataset
from cluster.scoring import load_best
from data_pipeline.dataset import Dataset
from data_pipeline.options import ReadOptions
from data_pipeline.storage import replacing
from data_pipeline.writing import write_tables
from fhim.gmt import write_gmt
from t2g.interactions.communities import communities
from t2g.interactions.probe import Probe
from t2g.interactions.ranking import rank_pairs
from t2g.items.network import ItemNetwork
from t2g.network import Network

SAMPLE_CELLS = 8_000_000
MOST_ROWS = 200_000


def explain(run: Path, options: ExplainOptions, reading: ReadOptions | None = None) -> dict[str, Any]:
    model = load_best(run, options)
    if isinstance(model, ItemNetwork):
        result, page = item_explanation.explain(run, model, reading or ReadOptions(), options)
    else:
        refuse_item_options(options, "names")
        dataset = find_dataset(run, RunRecord.load(run), options.dataset, options, "with --dataset")
        if isinstance(model, Network):
            result, page = _explain_network(run, Probe(model), dataset, options)
        else:
            result, page = group_explanation.explain(run, dataset, options)
    with replacing(run / REPORT_FILE) as partial:
        partial.write_text(page, encoding="utf-8")
    if result["pairs"]:
        write_tables(run / INTERACTIONS_FILE, [pa.Table.from_pylist(result["pairs"])], replace=True)
    return result | {"report": str(run / REPORT_FILE)}


def _explain_network(run: Path, probe: Probe, dataset: Dataset, options: ExplainOptions) -> tuple[dict[str, Any], str]:
    count = min(MOST_ROWS, SAMPLE_CELLS // len(dataset.schema.features))
    measuring, split = dataset.sample("valid", count, options.seed), "test" if dataset.rows["test"] else "valid"
    if split == "test":
        confirming = dataset.sample("test", count, options.seed)
    else:
        halves = np.array_split(np.arange(len(measuring.row)), 2)
        measuring, confirming = measuring.take(halves[0]), measuring.take(halves[len(measuring.row) > 1])
    ranking = rank_pairs(probe, measuring, confirming, options.error_rate)
    result: dict[str, Any] = {"pairs": ranking.pairs, "error_rate": options.error_rate, "split": split}
    result["columns"] = [{"name": name, "importance": value} for name, value in ranking.importance.items()]
    if ranking.graph is not None:
        found = enumerate(communities(ranking.graph, options.seed), 1)
        named = ((f"community{i}", [probe.columns[place] for place in places]) for i, places in found)
        write_gmt(run / COMMUNITIES_FILE, dict(named), "closely linked in the learned graph")
        result["communities"] = str(run / COMMUNITIES_FILE)
    return result, render(run, probe, ranking, result, confirming, dataset.vocabulary()["value"])
