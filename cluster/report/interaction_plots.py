"""Figures of columns and their pairs."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from cluster.report.figures import BLUE, GREY, ORANGE, canvas, heatmap, label, svg
from t2g.interactions.effects import Effect

MAX_LEVEL_LABELS = 14
"""More names than this would meet at the top of the circle, so they point outward."""


@svg
def adjacency(graph: np.ndarray, names: list[str]) -> Axes:
    axes = canvas(5.6, 4.8)
    off_diagonal = np.where(np.eye(len(names)), np.nan, graph)
    heatmap(axes, off_diagonal, names, names, "weight of the edge", cmap="Blues", vmin=0)
    axes.invert_yaxis()
    return axes


def _by_component(pairs: list[dict[str, Any]]) -> list[str]:
    """The pairs' columns, with those of one connected component side by side."""
    components: list[list[str]] = []
    for pair in pairs:
        ends = [pair["left"], pair["right"]]
        touched = [component for component in components if set(ends) & set(component)]
        members = [name for component in touched for name in component]
        components = [component for component in components if component not in touched]
        components.append(list(dict.fromkeys(members + ends)))
    return [name for component in components for name in component]


@svg
def network(pairs: list[dict[str, Any]]) -> Axes:
    """Columns on a circle, with an edge for each pair. The first pairs are drawn on top."""
    names = _by_component(pairs)
    angles = np.linspace(0, 2 * np.pi, len(names), endpoint=False)
    positions = {name: (np.cos(angle), np.sin(angle)) for name, angle in zip(names, angles, strict=True)}
    strongest = max(pair["strength"] for pair in pairs) or 1
    axes = canvas(5.6, 4.8)
    for pair in reversed(pairs):
        style: Any = {"color": ORANGE} if pair["confirmed"] else {"color": GREY, "linestyle": ":"}
        xs, ys = zip(positions[pair["left"]], positions[pair["right"]], strict=True)
        axes.plot(xs, ys, linewidth=0.5 + 4 * pair["strength"] / strongest, **style)
    for name, (x, y) in positions.items():
        axes.plot(x, y, "o", color=BLUE, markersize=8)
        alignment = "left" if x > 0 else "right"
        if len(names) > MAX_LEVEL_LABELS:
            along_radius = np.degrees(np.arctan2(y, x)) + (0 if x > 0 else 180)
            slant: Any = {"rotation": along_radius, "rotation_mode": "anchor"}
            axes.text(1.09 * x, 1.09 * y, label(name, 16), ha=alignment, va="center", **slant)
        else:
            axes.text(1.09 * x, 1.12 * y, label(name), ha=alignment if abs(x) > 0.1 else "center", va="center")
    axes.set(xlim=(-1.5, 1.5), ylim=(-1.25, 1.25), aspect="equal")
    axes.axis("off")
    return axes


@svg
def joint_effect(effect: Effect) -> Axes:
    axes = canvas(5.2, 4)
    limit = np.nanquantile(np.abs(effect.values), 0.98) or 1
    style = {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit}
    heatmap(axes, effect.values, effect.left.labels, effect.right.labels, effect.unit, **style)
    axes.set(ylabel=label(effect.left.name), xlabel=label(effect.right.name), facecolor="#c9ced4")
    return axes


@svg
def importance(columns: dict[str, float], unit: str) -> Axes:
    axes = canvas(5.2, 0.8 + 0.19 * len(columns))
    axes.barh(range(len(columns)), list(columns.values()), color=BLUE, tick_label=list(map(label, columns)))
    axes.set(xlabel=f"importance, in {unit}", ylim=(len(columns) - 0.4, -0.6))
    return axes
