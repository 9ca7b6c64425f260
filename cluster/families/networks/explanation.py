"""`t2g explain` for a network, and its report."""

from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from cluster.families.networks.family import verdict
from cluster.options import ExplainOptions
from cluster.report import figures, run_page
from cluster.report.figures import column_cards, column_facts
from cluster.report.pairs import first_and_confirmed, with_stability
from cluster.report.run_page import HeldOut, fill, run_facts
from cluster.run_folder import COMMUNITIES_FILE
from cluster.scoring.evidence_rows import sample_with_groups
from cluster.scoring.trained import ExplainRequest, ModelExplanation
from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.records import Rows
from fhim.groups import write_gmt
from t2g.crosses import Cross
from t2g.discovery.aggregates import keys_of
from t2g.explain.effects import effect_curves, pair_effect
from t2g.explain.entities import EvidenceGroups
from t2g.explain.pair_ranking import Ranking, rank_pairs
from t2g.explain.probe import Probe, communities
from t2g.model.network import Network
from t2g.tasks import task_of

LISTED_PAIRS = 20
DRAWN_PAIRS = 15
MIN_EFFECT_PLOTS = 2
MAX_EFFECT_PLOTS = 6
MAX_GRAPH_COLUMNS = 25
MAX_BARS = 20
SAMPLE_CELLS = 8_000_000
SCANNED_CELLS = 25_000_000
MAX_ROWS = 200_000


def render(
    run: Path, probe: Probe, ranking: Ranking, result: dict[str, Any], rows: Rows, vocabulary: pa.ChunkedArray
) -> str:
    """The report as HTML. result: what `explain --json` prints. rows: held-out rows, in random order."""
    target = probe.schema.target
    held_out = HeldOut(result["split"], probe.outputs(rows), rows.target)
    facts = run_facts(run, target, held_out)
    facts["model"] = probe.network.options.model
    facts["verdict"] = verdict(result)
    facts["crosses"] = result["crosses"]
    facts["aggregates"] = result["aggregates"]
    facts["triples"] = result["triples"]
    most_important = dict(islice(ranking.importance.items(), MAX_BARS))
    facts["importance"] = figures.importance(most_important, task_of(target).unit)
    facts["cards"] = column_cards(result["columns"])
    facts["without_card"] = len(probe.columns) - len(result["columns"])
    facts |= run_page.learning(run, {"loss": "training", "valid_loss": "validation"}, "loss")
    if ranking.pairs:
        facts |= _pair_facts(probe, result["pairs"], rows, vocabulary)
        facts |= _graph_facts(probe, ranking)
    return fill(__package__, "columns.html", facts)


def _pair_facts(probe: Probe, pairs: list[dict[str, Any]], rows: Rows, vocabulary: pa.ChunkedArray) -> dict[str, Any]:
    confirmed_first = sorted(pairs, key=lambda pair: not pair["confirmed"])
    confirmed = sum(pair["confirmed"] for pair in pairs)
    effect_plots = min(MAX_EFFECT_PLOTS, max(MIN_EFFECT_PLOTS, confirmed))
    effects = []
    for pair in confirmed_first[:effect_plots]:
        indices = (probe.columns.index(pair["left"]), probe.columns.index(pair["right"]))
        effect = pair_effect(probe, rows, indices, vocabulary)
        effects.append((pair, figures.joint_effect(effect)))
    return {
        "pairs": first_and_confirmed(pairs, LISTED_PAIRS),
        "measured": len(pairs),
        "network": figures.network(confirmed_first[: max(confirmed, DRAWN_PAIRS)]),
        "effects": effects,
    }


def _graph_facts(probe: Probe, ranking: Ranking) -> dict[str, Any]:
    if ranking.graph is None:
        return {}
    shown = sorted(probe.columns.index(name) for name in islice(ranking.importance, MAX_GRAPH_COLUMNS))
    names = [probe.columns[index] for index in shown]
    is_cut = len(shown) < len(probe.columns)
    return {
        "adjacency": figures.adjacency(ranking.graph[np.ix_(shown, shown)], names),
        "cut": f", among the {len(shown)} most important columns" if is_cut else "",
    }


def explain(run: Path, network: Network, request: ExplainRequest) -> ModelExplanation:
    options = request.options
    target = network.schema.target_position(options.of_target)
    dataset = request.find_dataset().for_target(target)
    probe = Probe(network.for_target(target))
    measuring, confirming, groups = _sample_rows(dataset, options)
    scanned_rows = min(MAX_ROWS, SCANNED_CELLS // len(dataset.schema.features))
    training = partial(dataset.sample, "train", scanned_rows, options.seed)
    ranking = rank_pairs(probe, measuring, confirming, options.error_rate, groups, training)
    vocabulary = dataset.vocabulary()["value"]
    curves = effect_curves(probe, measuring, ranking.importance, vocabulary)
    result: dict[str, Any] = {
        "target": probe.task.name,
        "pairs": ranking.pairs,
        "triples": ranking.triples,
        "group_by": groups.name if groups else None,
        "error_rate": options.error_rate,
        "split": "test" if dataset.rows["test"] else "valid",
        "on_later_rows": dataset.split["kind"] == "time" and not dataset.split["given"],
        "columns": column_facts(ranking.importance, curves),
        "crosses": [_cross_facts(cross, network) for cross in network.crossed if not cross.memory],
        "aggregates": [_cross_facts(key, network) for key in keys_of(network.crossed)],
    }
    result = with_stability(result, request.others)
    if ranking.graph is not None:
        _write_communities(request.staging / COMMUNITIES_FILE, ranking.graph, probe.columns, options.seed)
    page = render(run, probe, ranking, result, confirming, vocabulary)
    return ModelExplanation(result, page)


def _cross_facts(cross: Cross, network: Network) -> dict[str, Any]:
    return {
        "name": cross.name,
        "columns": cross.columns(network.schema),
        "cells": len(cross.cells),
        "gain": cross.gain,
        "node": cross.has_node,
    }


def _sample_rows(dataset: Dataset, options: ExplainOptions) -> tuple[Rows, Rows, EvidenceGroups | None]:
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
