"""`t2g explain` for a network: rank its pairs of columns on some held-out rows, and test them on others."""

from pathlib import Path
from typing import Any

import numpy as np

from cluster.core.options import ExplainOptions
from cluster.core.run_folder import COMMUNITIES_FILE
from cluster.families.networks.page import render
from cluster.report.column_cards import column_facts
from cluster.report.pairs import with_stability
from cluster.scoring.evidence_rows import sample_with_groups
from cluster.scoring.trained import ExplainRequest, Explanation
from data_pipeline.dataset.folder import Dataset, Rows
from fhim.groups.gmt import write_gmt
from t2g.crosses import Cross
from t2g.interactions.communities import communities
from t2g.interactions.curves import effect_curves
from t2g.interactions.evidence.entities import Groups
from t2g.interactions.probe import Probe
from t2g.interactions.ranking import rank_pairs
from t2g.nn.network import Network

SAMPLE_CELLS = 8_000_000
MAX_ROWS = 200_000


def explain(run: Path, network: Network, request: ExplainRequest) -> Explanation:
    options = request.options
    dataset = request.find_dataset()
    probe = Probe(network)
    measuring, confirming, groups = _sample_rows(dataset, options)
    ranking = rank_pairs(probe, measuring, confirming, options.error_rate, groups)
    vocabulary = dataset.vocabulary()["value"]
    curves = effect_curves(probe, measuring, ranking.importance, vocabulary)
    result: dict[str, Any] = {
        "pairs": ranking.pairs,
        "triples": ranking.triples,
        "group_by": groups.name if groups else None,
        "error_rate": options.error_rate,
        "split": "test" if dataset.rows["test"] else "valid",
        "columns": column_facts(ranking.importance, curves),
        "crosses": [_cross_facts(cross, network) for cross in network.crossed],
    }
    result = with_stability(result, request.others)
    if ranking.graph is not None:
        _write_communities(request.staging / COMMUNITIES_FILE, ranking.graph, probe.columns, options.seed)
    page = render(run, probe, ranking, result, confirming, vocabulary)
    return Explanation(result, page)


def _cross_facts(cross: Cross, network: Network) -> dict[str, Any]:
    return {
        "name": cross.name,
        "columns": cross.columns(network.schema),
        "cells": len(cross.cells),
        "gain": cross.gain,
        "node": cross.has_node,
    }


def _sample_rows(dataset: Dataset, options: ExplainOptions) -> tuple[Rows, Rows, Groups | None]:
    """Validation rows that measure the pairs, and test rows that confirm them, with their groups.

    Without a test split, half of the validation rows confirm.
    """
    count = min(MAX_ROWS, SAMPLE_CELLS // len(dataset.schema.features))
    split = "test" if dataset.rows["test"] else "valid"
    rows, groups = sample_with_groups(dataset, split, count, options.seed, options.group_by)
    if split == "test":
        return dataset.sample("valid", count, options.seed), rows, groups
    if len(rows.row) == 1:
        return rows, rows, groups
    # The measuring rows' labels have a part in the ranking, so a group stays in one half.
    order = np.argsort(groups.keys, kind="stable") if groups else np.arange(len(rows.row))
    first_half, second_half = map(np.sort, np.array_split(order, 2))
    return rows.take(first_half), rows.take(second_half), groups.take(second_half) if groups else None


def _write_communities(path: Path, graph: np.ndarray, columns: list[str], seed: int) -> None:
    groups = {}
    for number, members in enumerate(communities(graph, seed), start=1):
        groups[f"community{number}"] = [columns[member] for member in members]
    write_gmt(path, groups, "closely linked in the learned graph")
