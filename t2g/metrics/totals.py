"""Sums over scored rows, which add up over workers, and the thresholds for a rare class that follow from them."""

from typing import NamedTuple, TypedDict

import torch
from torch import Tensor

from t2g.tasks import Task

BINS = 1 << 18
BIN_LIMIT = 8.0
"""Bins divide asinh(logit) evenly from -8 to 8. They are 6e-5 wide near 0, and distinct up to logits of 1,490."""
PRECISION = 0.9
RECALLS = (0.5, 0.8, 0.95)


def logit_bins(logits: Tensor) -> Tensor:
    places = (logits.nan_to_num().asinh() / BIN_LIMIT + 1) * (BINS / 2)
    return places.clamp(0, BINS - 1).long()


def lowest_logits(bins: Tensor) -> Tensor:
    return torch.sinh((bins.double() / (BINS / 2) - 1) * BIN_LIMIT)


class Totals(NamedTuple):
    """The sums that a table's metrics are computed from. Either each row counts once, or each counts by its weight."""

    target: Task
    sums: Tensor
    """The rows' weight, and then the sums of the task's `terms`."""
    histogram: Tensor
    """The negative and the positive rows in each bin of logits, (2, BINS). For an amount: the rows, and their sum."""
    of_groups: Tensor
    """The number, the weight, and the sum of weight times AUC of the groups that have both classes."""

    def mean(self, term: str) -> Tensor:
        return self.sums[1 + self.target.terms.index(term)] / self.sums[0]

    @property
    def pairs(self) -> Tensor:
        """The pairs of a negative row and a positive one."""
        negatives, positives = self.histogram
        return negatives.sum() * positives.sum()

    @property
    def tied_pairs(self) -> Tensor:
        """The pairs whose rows fall in one bin."""
        negatives, positives = self.histogram
        return (negatives * positives).sum()

    @property
    def ordered_pairs(self) -> Tensor:
        """The pairs whose positive row has the higher logit. A tie counts as half."""
        negatives, positives = self.histogram
        return (positives * negatives.cumsum(0)).sum() - self.tied_pairs / 2

    def flagged_from_top(self) -> tuple[Tensor, Tensor]:
        """The occupied bins from the highest down, and the negative and positive rows at or above each, (2, bins)."""
        bins = self.histogram.sum(dim=0).nonzero()[:, 0].flip(0)
        return bins, self.histogram[:, bins].cumsum(1)


class Threshold(TypedDict):
    """What comes of flagging the rows whose prediction is at least `threshold`. None stands for undefined."""

    rule: str
    """How it was chosen on the validation rows."""
    threshold: float
    precision: float | None
    recall: float | None
    flagged: float | None
    """The share of all rows."""


def choose_thresholds(totals: Totals) -> list[Threshold]:
    """Choose decision thresholds, from the highest down. Rows that lack the positive class give none."""
    bins, flagged = totals.flagged_from_top()
    false, found = flagged
    if not found.any():
        return []
    precision = found / (found + false)
    recall = found / found[-1]
    f1 = (2 * precision * recall / (precision + recall)).nan_to_num()
    places = {"best F1": int(f1.argmax())}
    precise_recall = recall * (precision >= PRECISION)
    if precise_recall.any():
        places[f"precision {PRECISION:.0%}"] = int(precise_recall.argmax())
    for least in RECALLS:
        places[f"recall {least:.0%}"] = int((recall < least).sum())
    return [
        score_threshold(rule, float(lowest_logits(bins[place]).sigmoid()), flagged[:, place], flagged[:, -1])
        for rule, place in sorted(places.items(), key=lambda item: item[1])
    ]


def score_threshold(rule: str, threshold: float, flagged: Tensor, by_class: Tensor) -> Threshold:
    """Score a threshold. flagged: the negative and the positive rows at or above it, (2,). by_class: all rows, (2,)."""
    false, found = flagged.tolist()
    negatives, positives = by_class.tolist()
    return Threshold(
        rule=rule,
        threshold=threshold,
        precision=_share(found, found + false),
        recall=_share(found, positives),
        flagged=_share(found + false, positives + negatives),
    )


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None
