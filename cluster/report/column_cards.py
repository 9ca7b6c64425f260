"""A small figure for each column, with its importance and its effect.

A report can hold a thousand of them, so a template draws them: Matplotlib would take a minute.
"""

from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from cluster.report.figures import label
from t2g.interactions.curves import Curve
from t2g.interactions.effects import MISSING_LABEL, OTHER_LABEL

LONGEST_TICK_LABEL = 16
MIN_SPAN = 0.1
"""Of the widest effect. Each card has its own scale, but noise still looks flat."""


class Point(NamedTuple):
    """One value of a feature. Both coordinates run from 0 to 1."""

    label: str
    short_label: str
    effect: float
    along: float
    height: float
    is_apart: bool
    """Whether it stands outside the order of the others, as the missing value does."""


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
    low = min(*curve["effects"], -least_span / 2)
    high = max(*curve["effects"], least_span / 2)
    count = len(curve["labels"])
    points = [
        Point(
            label=text,
            short_label=label(text, LONGEST_TICK_LABEL),
            effect=effect,
            along=(index + 0.5) / count,
            height=(effect - low) / (high - low),
            is_apart=text in (MISSING_LABEL, OTHER_LABEL),
        )
        for index, (text, effect) in enumerate(zip(curve["labels"], curve["effects"], strict=True))
    ]
    line = [point for point in points if curve["is_ordered"] and not point.is_apart]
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


def _ticks(line: list[Point]) -> dict[str, tuple[float, str]]:
    """The lowest value, the highest, and a middle one if there is room, each under its alignment."""
    if not line:
        return {}
    first, middle, last = line[0], line[len(line) // 2], line[-1]
    ticks = {"start": (first.along, first.label.split(" to ")[0])}
    if len(line) > 1:
        ticks["end"] = (last.along, last.label.split(" to ")[-1])
    if len(line) > 4 and all(len(text) <= 9 for _, text in ticks.values()):
        ticks["middle"] = (middle.along, middle.label.split(" to ")[0])
    return {anchor: (along, label(text, LONGEST_TICK_LABEL)) for anchor, (along, text) in ticks.items()}


def _number(value: float) -> str:
    return f"{float(f'{value:.2g}'):+g}"
