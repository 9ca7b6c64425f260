"""The report of a network's run."""

from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from cluster.families.networks.description import verdict
from cluster.report import fit_plots, interaction_plots
from cluster.report.column_cards import column_cards
from cluster.report.layout import HeldOut, fill, run_facts
from cluster.report.pairs import first_and_confirmed
from data_pipeline.dataset.folder import Rows
from t2g.interactions.effects import pair_effect
from t2g.interactions.probe import Probe
from t2g.interactions.ranking import Ranking
from t2g.tasks import task_of

LISTED_PAIRS = 20
DRAWN_PAIRS = 15
MIN_EFFECT_PLOTS = 2
MAX_EFFECT_PLOTS = 6
MAX_GRAPH_COLUMNS = 60
MAX_BARS = 25


def render(
    run: Path, probe: Probe, ranking: Ranking, result: dict[str, Any], rows: Rows, vocabulary: pa.ChunkedArray
) -> str:
    """result: what `explain --json` prints. rows: held-out ones, in random order."""
    target = probe.schema.target
    held_out = HeldOut(result["split"], probe.outputs(rows), rows.target)
    facts = run_facts(run, target, held_out)
    facts["model"] = probe.network.options.model
    facts["verdict"] = verdict(result)
    facts["crosses"] = result["crosses"]
    facts["triples"] = result["triples"]
    most_important = dict(islice(ranking.importance.items(), MAX_BARS))
    facts["importance"] = interaction_plots.importance(most_important, task_of(target).unit)
    facts["cards"] = column_cards(result["columns"])
    facts["without_card"] = len(probe.columns) - len(result["columns"])
    facts |= fit_plots.learning(run, {"loss": "training", "valid_loss": "validation"}, "loss")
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
        effects.append((pair, interaction_plots.joint_effect(effect)))
    return {
        "pairs": first_and_confirmed(pairs, LISTED_PAIRS),
        "measured": len(pairs),
        "network": interaction_plots.network(confirmed_first[: max(confirmed, DRAWN_PAIRS)]),
        "effects": effects,
    }


def _graph_facts(probe: Probe, ranking: Ranking) -> dict[str, Any]:
    if ranking.graph is None:
        return {}
    shown = sorted(probe.columns.index(name) for name in islice(ranking.importance, MAX_GRAPH_COLUMNS))
    names = [probe.columns[index] for index in shown]
    is_cut = len(shown) < len(probe.columns)
    return {
        "adjacency": interaction_plots.adjacency(ranking.graph[np.ix_(shown, shown)], names),
        "cut": f", among the {len(shown)} most important columns" if is_cut else "",
    }
