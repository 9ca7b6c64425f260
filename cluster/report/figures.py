"""A report's figures as SVG: its graphs, its pairs' effects and a card for each column.

A report can hold a thousand cards, so a template draws them: Matplotlib would take a minute.
"""

import io
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import wraps
from typing import Any, ParamSpec

import matplotlib as mpl
import networkx as nx
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from t2g.explain.effects import MISSING_LABEL, OTHER_LABEL, Curve, Effect

Arguments = ParamSpec("Arguments")
BLUE = "#2166ac"
ORANGE = "#d9641e"
GREY = "#9aa3ad"
LONGEST_LABEL = 28
LONGEST_TICK = 36
"""The length of a heatmap's longest label, which holds a range of two times."""
LABEL_INCHES = 0.17
"""The room that a line of text needs on an axis, with a margin for the browser's own font."""
MAX_SLANTED_LABELS = 12
WIDEST_BESIDE_ANOTHER = 7
"""The widest figure, in inches, that shares a row of the page. A wider one's text would not stay legible."""
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "table2graph",
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
MAX_LEVEL_LABELS = 14
"""More names than this would meet at the top of the circle, so they point outward."""
LONGEST_TICK_LABEL = 16
MIN_SCALING_ROWS = 10
"""A cell with fewer rows has too noisy a mean to set a heatmap's range of colours."""
MIN_SPAN = 0.1
"""A card's least span, as a share of the widest effect. Each card has its own scale, but noise still looks flat."""


def label(text: str, longest: int = LONGEST_LABEL) -> str:
    """The text as a label: short, on one line, and valid in XML."""
    text = "".join(character if character.isprintable() else " " for character in text)
    end = longest // 3
    return text if len(text) <= longest else f"{text[: longest - end - 1]}…{text[-end:]}"


def canvas(width: float = 5.2, height: float = 3.6) -> Axes:
    return Figure((width, height), layout="constrained").subplots()


def heatmap(
    axes: Axes, values: np.ndarray, rows: Sequence[str], columns: Sequence[str], unit: str, **style: Any
) -> None:
    """Draw a heatmap, whose figure grows until each label has a line of its own."""
    mesh = axes.pcolormesh(values, **style)
    angle = 45 if len(columns) <= MAX_SLANTED_LABELS else 90
    slant: dict[str, Any] = {"rotation": angle, "ha": "right", "va": "center", "rotation_mode": "anchor"}
    axes.set_xticks(np.arange(len(columns)) + 0.5, [label(text, LONGEST_TICK) for text in columns], **slant)
    axes.set_yticks(np.arange(len(rows)) + 0.5, [label(text, LONGEST_TICK) for text in rows])
    axes.figure.colorbar(mesh, label=label(unit), fraction=0.05, aspect=30)

    needed = LABEL_INCHES * np.array([len(columns) / np.sin(np.radians(angle)), len(rows)])
    figure: Any = axes.figure
    figure.draw_without_rendering()
    inches = figure.get_size_inches()
    lacking = needed - axes.get_position().size * inches
    figure.set_size_inches(inches + lacking.clip(min=0))


def svg(draw: Callable[Arguments, Axes]) -> Callable[Arguments, Markup]:
    """Turn a function that draws a figure into one that returns it as an <svg> element."""

    @wraps(draw)
    def drawn(*arguments: Arguments.args, **options: Arguments.kwargs) -> Markup:
        with mpl.rc_context(STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, with its own fonts
            figure: Any = draw(*arguments, **options).figure
            document = io.StringIO()
            no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
            figure.savefig(document, format="svg", metadata=no_metadata)
        text = document.getvalue()
        start = '<svg class="wide"' if figure.get_figwidth() > WIDEST_BESIDE_ANOTHER else "<svg"
        return Markup(start + text.partition("<svg")[2])

    return drawn


@svg
def square_heatmap(values: np.ndarray, names: list[str], unit: str) -> Axes:
    axes = canvas(5.6, 4.8)
    heatmap(axes, values, names, names, unit, cmap="Blues", vmin=0)
    axes.invert_yaxis()
    return axes


def adjacency(graph: np.ndarray, names: list[str]) -> Markup:
    return square_heatmap(np.where(np.eye(len(names)), np.nan, graph), names, "weight of the edge")


@svg
def network(pairs: list[dict[str, Any]]) -> Axes:
    """Columns on a circle, with an edge for each pair. The first pairs are drawn on top."""
    graph = nx.Graph((pair["left"], pair["right"]) for pair in pairs)
    names = list(nx.dfs_preorder_nodes(graph))  # which keeps each connected component together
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
    counts = np.zeros(effect.values.shape)
    np.add.at(counts, (effect.left.cell, effect.right.cell), 1)
    limit = np.abs(effect.values[counts >= min(MIN_SCALING_ROWS, counts.max())]).max() or 1
    style = {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit}
    heatmap(axes, effect.values, effect.left.labels, effect.right.labels, effect.unit, **style)
    axes.set(ylabel=label(effect.left.name), xlabel=label(effect.right.name), facecolor="#c9ced4")
    return axes


@svg
def bars(names: list[str], lengths: list[float], colours: str | list[str], **settings: Any) -> Axes:
    """Horizontal bars, from the top down. settings: those of the axes."""
    axes = canvas(5.2, 0.8 + 0.19 * len(names))
    axes.barh(range(len(names)), lengths, color=colours, tick_label=names)
    axes.set(ylim=(len(names) - 0.4, -0.6), **settings)
    return axes


def importance(columns: dict[str, float], unit: str) -> Markup:
    return bars(list(map(label, columns)), list(columns.values()), BLUE, xlabel=f"importance, in {unit}")


def column_facts(importance: dict[str, float], curves: dict[str, list[Curve]]) -> list[dict[str, Any]]:
    """The `columns` of `explain --json`."""
    return [
        {"name": name, "importance": value, "curves": list(map(asdict, curves[name]))}
        for name, value in importance.items()
    ]


def column_cards(columns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """What cards.html draws. columns: as `column_facts` gives them."""
    curves = [(column, curve) for column in columns for curve in column["curves"]]
    widest = max((np.ptp(curve["effects"]) for _, curve in curves), default=0) or 1
    return [_card(column, curve, MIN_SPAN * widest) for column, curve in curves]


def _card(column: dict[str, Any], curve: dict[str, Any], least_span: float) -> dict[str, Any]:
    """One feature's card, with a point for each value. Both coordinates of a point run from 0 to 1."""
    low = min(*curve["effects"], -least_span / 2)
    high = max(*curve["effects"], least_span / 2)
    count = len(curve["labels"])
    points = [
        {
            "label": text,
            "short_label": label(text, LONGEST_TICK_LABEL),
            "effect": effect,
            "along": (index + 0.5) / count,
            "height": (effect - low) / (high - low),
            "is_apart": text in (MISSING_LABEL, OTHER_LABEL),  # outside the order of the others
        }
        for index, (text, effect) in enumerate(zip(curve["labels"], curve["effects"], strict=True))
    ]
    line = [point for point in points if curve["is_ordered"] and not point["is_apart"]]
    return {
        "name": curve["feature"],
        "importance": column["importance"],
        "unit": curve["unit"],
        "points": points,
        "line": line,
        "ticks": _ticks(line),
        "zero": -low / (high - low),
        "low": _number(low),
        "high": _number(high),
    }


def _ticks(line: list[dict[str, Any]]) -> dict[str, tuple[float, str]]:
    """The lowest value, the highest, and a middle one if there is room, each under its alignment."""
    if not line:
        return {}
    first, middle, last = line[0], line[len(line) // 2], line[-1]
    ticks = {"start": (first["along"], first["label"].split(" to ")[0])}
    if len(line) > 1:
        ticks["end"] = (last["along"], last["label"].split(" to ")[-1])
    if len(line) > 4 and all(len(text) <= 9 for _, text in ticks.values()):
        ticks["middle"] = (middle["along"], middle["label"].split(" to ")[0])
    return {anchor: (along, label(text, LONGEST_TICK_LABEL)) for anchor, (along, text) in ticks.items()}


def _number(value: float) -> str:
    return f"{float(f'{value:.2g}'):+g}"
