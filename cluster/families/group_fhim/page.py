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
from cluster.report.figures import BLUE, GREY, ORANGE, canvas, heatmap, label, svg
from cluster.report.layout import HeldOut, fill, run_facts, unit_of
from data_pipeline.core.errors import listing
from data_pipeline.dataset.schema import Target

LISTED, MOST_GROUPS = 20, 40


def render(
    run: Path, target: Target, result: dict[str, Any], frequencies: dict[tuple[str, str], float], held: HeldOut
) -> str:
    """frequencies: of every pair that any resample chose."""
    pairs, groups, unit = result["pairs"], result["groups"], unit_of(target)
    facts = run_facts(run, target, held) | {
        "verdict": verdict(result),
        "model": "group-fhim",
        "fit": RunRecord.load(run).fit,
    }
    facts |= {"result": result, "listing": listing, "listed": LISTED, "most_groups": MOST_GROUPS}
    facts["pairs"] = [pair for i, pair in enumerate(pairs) if i < LISTED or pair["confirmed"]]
    if mains := {group["name"]: group["main_effect"] for group in groups[:LISTED] if group["main_effect"]}:
        facts["mains"] = interaction_plots.importance(mains, unit)
    if any(group["factors"] for group in groups):
        facts["heatmap"] = group_heatmap(groups, pairs, unit)
    if frequencies:
        facts["frequencies"] = frequency_bars(frequencies, {(x["left"], x["right"]): x["confirmed"] for x in pairs})
    rows = read_metrics(run)
    for name, crossed in (("lambda_linear", False), ("lambda_factors", True)):
        if own := [row for row in rows if bool(row["lambda_factors"]) == crossed]:
            fixed = len({row[name] for row in own}) == 1
            facts[name] = path(own, "lambda_linear" if fixed else name, "rank" if crossed else "groups")
    return fill(__package__, "groups.html", facts)


@svg
def group_heatmap(groups: list[dict[str, Any]], pairs: list[dict[str, Any]], unit: str) -> Axes:
    strengths = {(group["name"],) * 2: group["within"] for group in groups if group["factors"]}
    strengths |= {
        (pair[a], pair[b]): pair["strength"] for pair in pairs for a, b in (("left", "right"), ("right", "left"))
    }
    totals = Counter[str]()
    for (name, _), strength in strengths.items():
        totals[name] += strength
    factors = {group["name"]: group["factors"] for group in groups}
    names = sorted((name for name, _ in totals.most_common(MOST_GROUPS)), key=factors.__getitem__)
    axes, values = canvas(5.6, 4.8), np.array([[strengths.get((a, b), 0) for b in names] for a in names])
    heatmap(axes, values, names, names, unit, cmap="Blues", vmin=0)
    axes.invert_yaxis()
    return axes


@svg
def frequency_bars(frequencies: dict[tuple[str, str], float], confirmed: dict[tuple[str, str], bool]) -> Axes:
    shown = sorted(frequencies, key=lambda pair: -frequencies[pair])[:LISTED]
    colours = [ORANGE if confirmed.get(pair) else BLUE if pair in confirmed else GREY for pair in shown]
    axes, names = canvas(5.6, 1 + 0.19 * len(shown)), [" x ".join(map(label, pair)) for pair in shown]
    axes.barh(range(len(shown)), [frequencies[pair] for pair in shown], color=colours, tick_label=names)
    axes.set(xlabel="share of resamples", xlim=(0, 1), ylim=(len(shown) - 0.4, -0.6))
    return axes


@svg
def path(rows: list[dict[str, str]], penalty: str, size: str) -> Axes:
    """rows: of metrics.csv. Each reweighted point is marked with the model's size."""
    axes, kinds = canvas(5.2, 3.2), sorted({row["reweighted"] for row in rows})
    for kind, colour in zip(kinds[::-1], (BLUE, GREY), strict=False):
        own = [row for row in rows if row["reweighted"] == kind]
        points = np.array([(row[penalty], row["valid_loss"]) for row in own], dtype=float)
        axes.plot(*points.T, "o-", color=colour, markersize=3, label="reweighted" if kind == "true" else "plain")
        for row, point in zip(own, points, strict=True):
            if kind == kinds[-1]:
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
