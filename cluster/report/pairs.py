"""Ranked pairs and their evidence, as text. The terminal and the report share it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from cluster.report.summaries import printable

Pair = Mapping[str, Any]
PRINTED_PAIRS = 10
NAMED_PAIRS = 6


def evidence(pair: Pair) -> str:
    """The verdict on a pair or a triple, in words."""
    if pair["confirmed"]:
        return "confirmed"
    if pair.get("withheld"):
        return "withheld"
    if pair["p_value"] is None:
        return "not tested"
    return "ruled out" if pair["ruled_out"] else "too few rows"


def _members(pair: Pair) -> Sequence[str]:
    return pair.get("columns") or (pair["left"], pair["right"])


def describe_confirmed(explanation: Mapping[str, Any], counted: str) -> str:
    """Name the strongest confirmed pairs and triples, and give their error rate. counted: sentences in between."""
    judged = [*explanation["pairs"], *explanation.get("triples", ())]
    names = [" and ".join(_members(each)) for each in judged if each["confirmed"]]
    more = f"; and {len(names) - NAMED_PAIRS} more" * (len(names) > NAMED_PAIRS)
    error_rate = f"The chance that any of those is false is held to {100 * explanation['error_rate']:g}%."
    return f"These interact: {printable('; '.join(names[:NAMED_PAIRS]))}{more}. {counted} {error_rate}"


def interval(pair: Pair) -> str:
    return "" if pair["strength_low"] is None else f"{pair['strength_low']:.3f} to {pair['strength_high']:.3f}"


def with_stability(result: Mapping[str, Any], others: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """An explanation in which each pair and triple tells in how many runs it is confirmed. All of them is `stable`."""
    if not others:
        return dict(result)
    results = [result, *others]
    judged: dict[str, Any] = {"runs": len(results)}
    for key in result.keys() & {"pairs", "triples"}:
        counts = Counter(frozenset(_members(each)) for own in results for each in own[key] if each["confirmed"])
        runs = [(each, counts[frozenset(_members(each))]) for each in result[key]]
        judged[key] = [{**each, "confirmed_in": count, "stable": count == len(results)} for each, count in runs]
    return {**result, **judged}


def stability(pair: Pair) -> str:
    if "stable" not in pair:
        return ""
    if pair["stable"]:
        return "stable"
    return f"unstable: confirmed in {pair['confirmed_in']} run(s)" if pair["confirmed_in"] else "in no run"


def remarks(explanation: Mapping[str, Any]) -> list[str]:
    """Sentences on how the evidence was counted, on what is withheld, and on what is stable."""
    pairs = explanation["pairs"]
    sentences = []
    if explanation.get("group_by"):
        sentences.append(f"The evidence is counted by {explanation['group_by']!r}.")
    if withheld := sum(bool(pair.get("withheld")) for pair in pairs):
        sentences.append(
            f"{withheld} pair(s) are withheld, since a near copy or an entity, such as a user, may explain them."
        )
    if "runs" in explanation:
        stable = sum(pair["stable"] for pair in pairs)
        sentences.append(f"{stable} pair(s) are stable: all {explanation['runs']} runs confirm them.")
    return sentences


def p_value(pair: Pair) -> str:
    value = pair["p_value"]
    if value is None:
        return ""
    return "< 1e-9" if value < 1e-9 else f"{value:.2g}"


def first_and_confirmed(pairs: Sequence[Pair], count: int) -> list[Pair]:
    """The first `count` pairs, and every later one that is confirmed in any run."""
    return [pair for index, pair in enumerate(pairs) if index < count or pair["confirmed"] or pair.get("confirmed_in")]


def pair_table(pairs: Sequence[Pair], heading: str = "pair") -> list[str]:
    """The lines of a table of the strongest pairs or triples. There are none if there is no pair."""
    shown = first_and_confirmed(pairs, PRINTED_PAIRS)
    if not shown:
        return []
    names = [" x ".join(map(printable, _members(pair))) for pair in shown]
    width = max(map(len, [heading, *names]))
    has_graph = any("graph_weight" in pair for pair in shown)
    weight_heading = "graph weight  " if has_graph else ""
    lines = [f"{heading:{width}}  strength  test rows, 95%  {weight_heading}evidence"]
    for name, pair in zip(names, shown, strict=True):
        weight = f"{pair['graph_weight']:12.3f}  " if has_graph else ""
        sizes = f"{pair['strength']:8.3f}  {interval(pair):14}  {weight}"
        lines.append(f"{name:{width}}  {sizes}{evidence(pair):13}  {stability(pair)}".rstrip())
    return lines
