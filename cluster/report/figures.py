"""Matplotlib figures as inline SVG, in which the user's names and values stay plain text."""

import io
import warnings
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec

import matplotlib as mpl
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Arguments = ParamSpec("Arguments")
BLUE = "#2166ac"
ORANGE = "#d9641e"
GREY = "#9aa3ad"
LONGEST_LABEL = 28
LONGEST_TICK = 36
"""It holds a range of two times."""
LABEL_INCHES = 0.17
"""The room that a line of text needs on an axis, with a margin for the browser's own font."""
MAX_SLANTED_LABELS = 12
WIDEST_BESIDE_ANOTHER = 7
"""In inches. A wider figure gets a row of the page to itself, so that its text stays legible."""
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


def label(text: str, longest: int = LONGEST_LABEL) -> str:
    """Short, on one line, and valid in XML."""
    text = "".join(character if character.isprintable() else " " for character in text)
    end = longest // 3
    return text if len(text) <= longest else f"{text[: longest - end - 1]}…{text[-end:]}"


def canvas(width: float = 5.2, height: float = 3.6) -> Axes:
    return Figure((width, height), layout="constrained").subplots()


def heatmap(
    axes: Axes, values: np.ndarray, rows: Sequence[str], columns: Sequence[str], unit: str, **style: Any
) -> None:
    """The figure grows until each label has a line of its own."""
    mesh = axes.pcolormesh(values, **style)
    angle = 45 if len(columns) <= MAX_SLANTED_LABELS else 90
    slant: dict[str, Any] = {"rotation": angle, "ha": "right", "va": "center", "rotation_mode": "anchor"}
    axes.set_xticks(np.arange(len(columns)) + 0.5, [label(text, LONGEST_TICK) for text in columns], **slant)
    axes.set_yticks(np.arange(len(rows)) + 0.5, [label(text, LONGEST_TICK) for text in rows])
    axes.figure.colorbar(mesh, label=label(unit), fraction=0.05, aspect=30)
    _grow_to(axes, LABEL_INCHES * len(columns) / np.sin(np.radians(angle)), LABEL_INCHES * len(rows))


def _grow_to(axes: Axes, width: float, height: float) -> None:
    """Enlarge the figure by what the axes lack of these inches."""
    figure: Any = axes.figure
    figure.draw_without_rendering()
    inches = figure.get_size_inches()
    lacking = np.array([width, height]) - axes.get_position().size * inches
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
