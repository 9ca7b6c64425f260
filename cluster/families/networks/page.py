"""The report of a network's run."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from cluster.report import fit_plots, interaction_plots
from cluster.report.layout import fill, run_facts, unit_of
from data_pipeline.dataset.folder import Rows
from t2g.interactions.effects import pair_effect
from t2g.interactions.probe import Probe
from t2g.interactions.ranking import Ranking

LISTED, DRAWN, PLOTTED, LEAST_PLOTTED = 20, 15, 6, 2
MOST_COLUMNS, MOST_BARS = 60, 25


def render(
    run: Path, probe: Probe, ranking: Ranking, result: dict[str, Any], rows: Rows, vocabulary: pa.ChunkedArray
) -> str:
    """result: what `explain --json` prints. rows: held-out ones, in random order."""
    target = probe.schema.target
    facts = run_facts(run, target, result, (result["split"], probe.outputs(rows), rows.target))
    facts["model"] = probe.network.options.model
    facts["importance"] = interaction_plots.importance(
        dict(list(ranking.importance.items())[:MOST_BARS]), unit_of(target)
    )
    facts |= fit_plots.learning(run, {"loss": "training", "valid_loss": "validation"}, "loss")
    return fill(__package__, "columns.html", facts | _pairs(probe, ranking, rows, vocabulary))


def _pairs(probe: Probe, ranking: Ranking, rows: Rows, vocabulary: pa.ChunkedArray) -> dict[str, Any]:
    if not ranking.pairs:
        return {}
    place = {name: i for i, name in enumerate(probe.columns)}
    trusted = sorted(ranking.pairs, key=lambda pair: not pair["confirmed"])
    confirmed = sum(pair["confirmed"] for pair in trusted)
    effects = [
        (pair, pair_effect(probe, rows, (place[pair["left"]], place[pair["right"]]), vocabulary))
        for pair in trusted[: int(np.clip(confirmed, LEAST_PLOTTED, PLOTTED))]
    ]
    facts = {
        "pairs": [pair for i, pair in enumerate(ranking.pairs) if i < LISTED or pair["confirmed"]],
        "measured": len(ranking.pairs),
        "network": interaction_plots.network(trusted[: max(confirmed, DRAWN)]),
        "effects": [(pair, interaction_plots.joint_effect(effect)) for pair, effect in effects],
    }
    if ranking.graph is not None:
        shown = sorted(place[name] for name in list(ranking.importance)[:MOST_COLUMNS])
        names = [probe.columns[i] for i in shown]
        facts["adjacency"] = interaction_plots.adjacency(ranking.graph[np.ix_(shown, shown)], names)
        facts["cut"] = f", among the {len(shown)} most important columns" if len(shown) < len(place) else ""
    return facts
