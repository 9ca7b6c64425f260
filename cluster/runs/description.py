"""The results of `train`, `status`, `explain` and `demo` as text for people, with the lines that a family adds."""

from typing import Any

from cluster.families.registry import family_of
from cluster.report.summaries import describe_pairs
from cluster.runs.status import describe_run


def describe_explanation(explanation: dict[str, Any]) -> str:
    return family_of(explanation["model"]).describe_explanation(explanation)


def describe_demo(demo: dict[str, Any]) -> str:
    lines = [
        describe_run(demo),
        f"predictions for new rows in {demo['predictions']}",
        f"planted pairs: {describe_pairs(demo['planted'])}",
        describe_explanation(demo),
    ]
    return "\n".join(lines)
