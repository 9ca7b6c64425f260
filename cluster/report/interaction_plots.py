"""Figures of columns and their pairs."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from cluster.report.figures import BLUE, GREY, ORANGE, canvas, heatmap, label, svg
from t2g.interactions.effects import Effect


@svg
def adjacency(graph: np.ndarray, names: list[str]) -> Axes:
    axes, links = canvas(5.6, 4.8), np.where(np.eye(len(names)), np.nan, graph)
    heatmap(axes, links, names, names, "weight of the link", cmap="Blues", vmin=0)
    axes.invert_yaxis()
    return axes


@svg
def network(pairs: list[dict[str, Any]]) -> Axes:
    """Columns on a circle, with those of one connected group side by side. Confirmed pairs come first."""
    groups: list[list[str]] = []
    for ends in ((pair["left"], pair["right"]) for pair in pairs):
        touched = [group for group in groups if set(ends) & set(group)]
        merged = list(dict.fromkeys([*(name for group in touched for name in group), *ends]))
        groups = [group for group in groups if group not in touched] + [merged]
    names = [name for group in groups for name in group]
    angles = dict(zip(names, np.linspace(0, 2 * np.pi, len(names), endpoint=False), strict=True))
    places = {name: (np.cos(angle), np.sin(angle)) for name, angle in angles.items()}
    axes, strongest = canvas(5.6, 4.8), max(pair["strength"] for pair in pairs) or 1
    for pair in reversed(pairs):
        style: Any = {"color": ORANGE} if pair["confirmed"] else {"color": GREY, "linestyle": ":"}
        line = zip(places[pair["left"]], places[pair["right"]], strict=True)
        axes.plot(*line, linewidth=0.5 + 4 * pair["strength"] / strongest, **style)
    for name, (x, y) in places.items():
        axes.plot(x, y, "o", color=BLUE, markersize=8)
        side = "left" if x > 0.1 else "right" if x < -0.1 else "center"
        axes.text(1.09 * x, 1.12 * y, label(name), ha=side, va="center")
    axes.set(xlim=(-1.5, 1.5), ylim=(-1.25, 1.25), aspect="equal")
    axes.axis("off")
    return axes


@svg
def joint_effect(effect: Effect) -> Axes:
    axes, reach = canvas(5.2, 4), np.nanquantile(np.abs(effect.values), 0.98) or 1
    style = {"cmap": "RdBu_r", "vmin": -reach, "vmax": reach}
    heatmap(axes, effect.values, effect.left.labels, effect.right.labels, effect.unit, **style)
    axes.set(ylabel=label(effect.left.name), xlabel=label(effect.right.name), facecolor="#c9ced4")
    return axes


@svg
def importance(columns: dict[str, float], unit: str) -> Axes:
    axes = canvas(5.2, 0.8 + 0.19 * len(columns))
    axes.barh(range(len(columns)), list(columns.values()), color=BLUE, tick_label=list(map(label, columns)))
    axes.set(xlabel=f"importance, in {unit}", ylim=(len(columns) - 0.4, -0.6))
    return axes
