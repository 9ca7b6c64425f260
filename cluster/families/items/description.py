"""An item model's explanation, as text for people."""

from collections.abc import Mapping
from typing import Any

from cluster.report.summaries import printable

LISTED_ITEMS = 10
LISTED_NEIGHBOURS = 3
VERDICT = "These are the model's edges among items that share users. None is tested, and none shows a cause."


def item_name(item: Mapping[str, Any]) -> str:
    return item.get("title") or item["item"]


def describe_explanation(explanation: Mapping[str, Any]) -> str:
    lines = []
    for item in explanation["items"][:LISTED_ITEMS]:
        neighbours = "; ".join(map(item_name, item["neighbours"][:LISTED_NEIGHBOURS]))
        lines.append(printable(f"{item_name(item)}: {neighbours}"))
    lines.append(VERDICT)
    lines.append(f"every item's neighbours in {explanation['neighbours']}")
    lines.append(f"report in {explanation['report']}")
    return "\n".join(lines)
