"""Stability selection (Meinshausen and Buhlmann 2010): what fits on random halves of the rows nearly always choose."""

from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from itertools import chain
from math import comb
from typing import Any

from data_pipeline.errors import listing

THRESHOLD = 0.9
"""The share of the fits that must choose a group or a pair."""


def stability_selection(fits: Sequence[Mapping[str, Any]], groups: int) -> dict[str, Any]:
    """fits: each has the `groups` and the `pairs` that it chose, by name. groups: how many it had to choose from."""
    return {
        "fits": len(fits),
        "threshold": THRESHOLD,
        "groups": _among([fit["groups"] for fit in fits], groups),
        "pairs": _among([list(map(tuple, fit["pairs"])) for fit in fits], comb(groups, 2)),
    }


def _among(chosen: Sequence[Collection[Hashable]], candidates: int) -> dict[str, Any]:
    """`false_at_most` bounds the expected number of false ones among the selected, by the paper's theorem 1."""
    counts = Counter(chain.from_iterable(chosen))
    frequencies = [{"name": name, "frequency": count / len(chosen)} for name, count in counts.most_common()]
    selected = [name for name, count in counts.most_common() if count >= THRESHOLD * len(chosen)]
    bound = (counts.total() / len(chosen)) ** 2 / ((2 * THRESHOLD - 1) * max(1, candidates))
    return {"frequencies": frequencies, "selected": selected, "false_at_most": bound}


def describe_selection(selection: Mapping[str, Any] | None) -> list[str]:
    if not selection:
        return []
    chosen = " and ".join(_describe_selected(selection[kind], kind) for kind in ("groups", "pairs"))
    return [f"At least {selection['threshold']:.0%} of {selection['fits']} fits on halves of the rows choose {chosen}."]


def _describe_selected(among: Mapping[str, Any], kind: str) -> str:
    names = [name if isinstance(name, str) else " x ".join(name) for name in among["selected"]]
    if not names:
        return f"no {kind}"
    return f"the {kind} {listing(names)} (expected to be false: at most {among['false_at_most']:.2g})"
