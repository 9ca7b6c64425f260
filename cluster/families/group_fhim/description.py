"""A Group FHIM fit and its explanation, as text for people."""

from collections.abc import Mapping
from typing import Any

from cluster.report.pairs import describe_error_rate, pair_table, remarks
from data_pipeline.core.errors import listing
from data_pipeline.core.options import flag


def describe_fit(fit: Mapping[str, Any]) -> str:
    penalties = [name for name in ("lambda_linear", "lambda_factors") if fit[name] is not None]
    flags = " ".join(f"{flag(name)} {fit[name]:.3g}" for name in penalties)
    ending = "finished" if fit["converged"] else "did not converge, and ended"
    return f"{ending} with {fit['groups']:,} group(s) and {fit['rank']} factor(s), at {flags}"


def verdict(explanation: Mapping[str, Any]) -> str:
    return " ".join([_of_pairs(explanation), *remarks(explanation)])


def _of_pairs(explanation: Mapping[str, Any]) -> str:
    pairs = len(explanation["pairs"])
    confirmed = sum(pair["confirmed"] for pair in explanation["pairs"])
    if not pairs:
        return "No interaction between groups is confirmed: the model has none."
    if not confirmed:
        return f"No interaction is confirmed, among the model's {pairs:,} pair(s). A weak one may need more rows."
    error_rate = describe_error_rate(explanation)
    return f"Of the model's {pairs:,} pair(s) of groups, resampling confirms {confirmed}. {error_rate}"


def describe_explanation(explanation: Mapping[str, Any]) -> str:
    names = [group["name"] for group in explanation["groups"]]
    lines = pair_table(explanation["pairs"])
    lines.append(f"chosen groups: {listing(names) or 'none'}")
    lines.append(verdict(explanation))
    lines.append(f"report in {explanation['report']}")
    return "\n".join(lines)
