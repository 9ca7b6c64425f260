"""Ranked pairs and their evidence, as text. The terminal and the report share it."""

from collections.abc import Mapping, Sequence
from typing import Any

from cluster.report.summaries import printable

Pair = Mapping[str, Any]
PRINTED_PAIRS = 10


def evidence(pair: Pair) -> str:
    if pair["confirmed"]:
        return "confirmed"
    return "not tested" if pair["p_value"] is None else "not confirmed"


def p_value(pair: Pair) -> str:
    value = pair["p_value"]
    if value is None:
        return ""
    return "< 1e-9" if value < 1e-9 else f"{value:.2g}"


def describe_error_rate(explanation: Mapping[str, Any]) -> str:
    return f"The chance that any of those is false is held to {100 * explanation['error_rate']:g}%."


def first_and_confirmed(pairs: Sequence[Pair], count: int) -> list[Pair]:
    """The first `count` pairs, and every later one that is confirmed."""
    return [pair for index, pair in enumerate(pairs) if index < count or pair["confirmed"]]


def pair_table(pairs: Sequence[Pair]) -> list[str]:
    """The lines of a table of the strongest pairs. There are none if there is no pair."""
    shown = first_and_confirmed(pairs, PRINTED_PAIRS)
    if not shown:
        return []
    names = [f"{printable(pair['left'])} x {printable(pair['right'])}" for pair in shown]
    width = max(map(len, ["pair", *names]))
    has_graph = any("graph_weight" in pair for pair in shown)
    weight_heading = "graph weight  " if has_graph else ""
    lines = [f"{'pair':{width}}  strength  {weight_heading}evidence"]
    for name, pair in zip(names, shown, strict=True):
        weight = f"{pair['graph_weight']:12.3f}  " if has_graph else ""
        lines.append(f"{name:{width}}  {pair['strength']:8.3f}  {weight}{evidence(pair)}")
    return lines
