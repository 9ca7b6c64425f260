"""The result of `t2g compare`, as a table for people."""

from typing import Any

from cluster.report.summaries import printable
from data_pipeline.core.options import flag
from data_pipeline.dataset.split import describe_split
from t2g.metrics import METRICS


def describe_comparison(comparison: dict[str, Any]) -> str:
    runs = comparison["runs"]
    table = [["", *map(printable, runs)]]
    for name, values in comparison["options"].items():
        table.append([flag(name).removeprefix("--"), *map(_option, values)])
    for name in filter(comparison["scores"][0].__contains__, METRICS):
        changes = ["", *(_change(each) for each in comparison["differences"] if each["metric"] == name)]
        scores = [_score(each[name]) + change for each, change in zip(comparison["scores"], changes, strict=True)]
        table.append([METRICS[name].label, *scores])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    if not comparison["options"]:
        lines.append("The runs have the same options.")
    split = f", {describe_split(comparison['split'])}" if comparison["split"] else ""
    lines.append(
        f"On {comparison['rows']:,} rows{split}. Each difference from {runs[0]} has its "
        f"{100 * comparison['confidence']:g}% interval, and a * if that leaves out 0."
    )
    return "\n".join(lines)


def _option(value: Any) -> str:
    if value is None or value == []:
        return "-"
    return printable(",".join(map(str, value)) if isinstance(value, list) else str(value))


def _score(value: float | None) -> str:
    return "undefined" if value is None else f"{value:#.4g}"


def _change(change: dict[str, Any]) -> str:
    if change["difference"] is None:
        return ""
    text = f"  {change['difference']:+#.3g}"
    if change["low"] is None:
        return text
    is_clear = change["low"] > 0 or change["high"] < 0
    return f"{text} ({change['low']:+#.3g} to {change['high']:+#.3g}){' *' * is_clear}"
