"""A network's explanation, as text for people."""

from collections.abc import Mapping
from typing import Any

from cluster.report.pairs import describe_error_rate, pair_table, remarks


def verdict(explanation: Mapping[str, Any]) -> str:
    return " ".join([_of_pairs(explanation), *remarks(explanation)])


def _of_pairs(explanation: Mapping[str, Any]) -> str:
    pairs = explanation["pairs"]
    split = "test" if explanation["split"] == "test" else "validation"
    tested = sum(pair["p_value"] is not None for pair in pairs)
    confirmed = sum(pair["confirmed"] for pair in pairs)
    if not pairs:
        return "The table has one column to predict from, so nothing can interact."
    if not tested:
        return f"No interaction is confirmed: there are too few {split} rows to test any."
    triples = sum(triple["confirmed"] for triple in explanation["triples"])
    if not confirmed and not triples:
        return (
            f"No interaction is confirmed. On the {split} rows, none of the {tested} strongest pairs does more than "
            "its columns do apart. A weak interaction may need more rows to show."
        )
    found = f"{confirmed}, and {triples} triple(s)" if triples else confirmed
    return f"Of the {tested} strongest pairs, the {split} rows confirm {found}. {describe_error_rate(explanation)}"


def describe_explanation(explanation: Mapping[str, Any]) -> str:
    lines = pair_table(explanation["pairs"]) + pair_table(explanation["triples"], "triple")
    lines.append(verdict(explanation))
    if explanation.get("crosses"):
        lines.append(f"crosses: {'; '.join(cross['name'] for cross in explanation['crosses'])}")
    if "communities" in explanation:
        lines.append(f"the graph's communities, for --groups, in {explanation['communities']}")
    lines.append(f"report in {explanation['report']}")
    return "\n".join(lines)
