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


def label(text: str) -> str:
    """Short, on one line, and valid in XML."""
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if len(text) <= LONGEST_LABEL else f"{text[: LONGEST_LABEL - 10]}…{text[-9:]}"


def canvas(width: float = 5.2, height: float = 3.6) -> Axes:
    return Figure((width, height), layout="constrained").subplots()


def heatmap(
    axes: Axes, values: np.ndarray, rows: Sequence[str], columns: Sequence[str], unit: str, **style: Any
) -> None:
    mesh = axes.pcolormesh(values, **style)
    size = min(9, 280 / max(len(rows), len(columns)))
    slant: dict[str, Any] = {"rotation": 45 if len(columns) < 20 else 90, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(np.arange(len(columns)) + 0.5, list(map(label, columns)), fontsize=size, va="center", **slant)
    axes.set_yticks(np.arange(len(rows)) + 0.5, list(map(label, rows)), fontsize=size)
    axes.figure.colorbar(mesh, label=label(unit))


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
        return Markup(text[text.index("<svg") :])

    return drawn
