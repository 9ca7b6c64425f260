"""The report of a Group FHIM run."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator

from cluster.core.run_folder import RunRecord, read_metrics
from cluster.families.group_fhim.description import verdict
from cluster.report import interaction_plots
from cluster.report.column_cards import column_cards
from cluster.report.figures import BLUE, GREY, ORANGE, canvas, heatmap, label, svg
from cluster.report.layout import HeldOut, fill, run_facts
from cluster.report.pairs import first_and_confirmed
from data_pipeline.core.errors import listing
from data_pipeline.dataset.schema import Target
from fhim.options import MODEL
from t2g.tasks import task_of

LISTED = 20
MAX_GROUPS = 40
NamedPair = tuple[str, str]


def render(
    run: Path, target: Target, result: dict[str, Any], frequencies: dict[NamedPair, float], held_out: HeldOut
) -> str:
    """result: what `explain --json` prints. frequencies: of every pair that any resample chose."""
    pairs = result["pairs"]
    groups = result["groups"]
    facts = run_facts(run, target, held_out) | {
        "model": MODEL,
        "verdict": verdict(result),
        "fit": RunRecord.load(run).fit,
        "result": result,
        "pairs": first_and_confirmed(pairs, LISTED),
        "cards": column_cards(result["columns"]),
        "listing": listing,
        "listed": LISTED,
        "most_groups": MAX_GROUPS,
    }
    main_effects = {group["name"]: group["main_effect"] for group in groups[:LISTED] if group["main_effect"]}
    if main_effects:
        facts["mains"] = interaction_plots.importance(main_effects, task_of(target).unit)
    if any(group["factors"] for group in groups):
        facts["heatmap"] = group_heatmap(groups, pairs, task_of(target).unit)
    if frequencies:
        confirmed = {(pair["left"], pair["right"]): pair["confirmed"] for pair in pairs}
        facts["frequencies"] = frequency_bars(frequencies, confirmed)
    return fill(__package__, "groups.html", facts | _path_figures(read_metrics(run)))


def _path_figures(points: list[dict[str, str]]) -> dict[str, Any]:
    """One figure for the models without factors, and one for those that may have some."""
    figures = {}
    linear = [point for point in points if not point["lambda_factors"]]
    if linear:
        figures["lambda_linear"] = penalty_path(linear, "lambda_linear", "groups")
    with_factors = [point for point in points if point["lambda_factors"]]
    if with_factors:
        varies = len({point["lambda_factors"] for point in with_factors}) > 1
        figures["lambda_factors"] = penalty_path(with_factors, "lambda_factors" if varies else "lambda_linear", "rank")
    return figures


@svg
def group_heatmap(groups: list[dict[str, Any]], pairs: list[dict[str, Any]], unit: str) -> Axes:
    """The groups with the most joint effect, ordered so that those of one factor stand together."""
    strengths = {(group["name"], group["name"]): group["within"] for group in groups if group["factors"]}
    for pair in pairs:
        strengths[pair["left"], pair["right"]] = pair["strength"]
        strengths[pair["right"], pair["left"]] = pair["strength"]
    totals = Counter[str]()
    for (name, _), strength in strengths.items():
        totals[name] += strength
    factors = {group["name"]: group["factors"] for group in groups}
    names = [name for name, _ in totals.most_common(MAX_GROUPS)]
    names.sort(key=lambda name: factors[name])
    values = np.array([[strengths.get((row, column), 0) for column in names] for row in names])
    axes = canvas(5.6, 4.8)
    heatmap(axes, values, names, names, unit, cmap="Blues", vmin=0)
    axes.invert_yaxis()
    return axes


@svg
def frequency_bars(frequencies: dict[NamedPair, float], confirmed: dict[NamedPair, bool]) -> Axes:
    """confirmed: has a key for each pair that is in the model."""

    def colour(pair: NamedPair) -> str:
        if pair not in confirmed:
            return GREY
        return ORANGE if confirmed[pair] else BLUE

    shown = sorted(frequencies, key=lambda pair: -frequencies[pair])[:LISTED]
    names = [f"{label(left)} x {label(right)}" for left, right in shown]
    lengths = [frequencies[pair] for pair in shown]
    axes = canvas(5.6, 1 + 0.19 * len(shown))
    axes.barh(range(len(shown)), lengths, color=list(map(colour, shown)), tick_label=names)
    axes.set(xlabel="share of resamples", xlim=(0, 1), ylim=(len(shown) - 0.4, -0.6))
    return axes


@svg
def penalty_path(rows: list[dict[str, str]], penalty: str, size: str) -> Axes:
    """The held-out loss over a penalty. rows: of metrics.csv. Their column `size` labels the blue points."""
    axes = canvas(5.2, 3.2)
    reweighted_first = sorted({row["reweighted"] for row in rows}, reverse=True)
    for reweighted, colour in zip(reweighted_first, (BLUE, GREY), strict=False):
        line = [row for row in rows if row["reweighted"] == reweighted]
        points = np.array([(row[penalty], row["valid_loss"]) for row in line], dtype=float)
        axes.plot(*points.T, "o-", color=colour, markersize=3, label="reweighted" if reweighted == "true" else "plain")
        for row, point in zip(line, points, strict=True):
            if colour == BLUE:
                axes.annotate(row[size], point, (0, 5), textcoords="offset points", ha="center", color=colour, size=8)
            if row["chosen"] == "true":
                axes.plot(*point, "o", color=ORANGE, fillstyle="none", markersize=11, label="chosen")
    if all(float(row[penalty]) > 0 for row in rows):
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
    axes.set(xlabel=penalty.replace("_", " "), ylabel="held-out loss")
    axes.invert_xaxis()
    axes.legend()
    return axes
