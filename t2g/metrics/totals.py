"""Sums over scored rows, which add up over workers, and the thresholds for a rare class that follow from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypedDict

import torch
from torch import Tensor

from data_pipeline.dataset.schema import Target
from t2g.tasks import Task

BINS = 1 << 18
BIN_LIMIT = 8.0
"""Bins divide asinh(logit) evenly from -8 to 8. They are 6e-5 wide near 0, and distinct up to logits of 1,490."""
RARE_SHARE = 0.2
PRECISION = 0.9
RECALLS = (0.5, 0.8, 0.95)


def logit_bins(logits: Tensor) -> Tensor:
    places = (logits.nan_to_num().asinh() / BIN_LIMIT + 1) * (BINS / 2)
    return places.clamp(0, BINS - 1).long()


def lowest_logits(bins: Tensor) -> Tensor:
    return torch.sinh((bins.double() / (BINS / 2) - 1) * BIN_LIMIT)


class PrecisionCurve(NamedTuple):
    """What flagging the rows from each occupied bin upwards gives, from the highest bin down. All are (bins,)."""

    bins: Tensor
    precision: Tensor
    recall: Tensor
    flagged: Tensor
    """The share of all rows."""


@dataclass(frozen=True)
class Totals:
    """The sums that a table's metrics are computed from. Either each row counts once, or each counts by its weight."""

    target: Task
    sums: Tensor
    """The rows' weight, and then the sums of the task's `terms`."""
    histogram: Tensor
    """The negative and the positive rows in each bin of logits, (2, BINS). For an amount: the rows, and their sum."""
    of_groups: Tensor
    """The number, the weight, and the sum of weight times AUC of the groups that have both classes."""

    def __add__(self, other: "Totals") -> "Totals":
        histogram = self.histogram + other.histogram
        return Totals(self.target, self.sums + other.sums, histogram, self.of_groups + other.of_groups)

    def __sub__(self, other: "Totals") -> "Totals":
        histogram = self.histogram - other.histogram
        return Totals(self.target, self.sums - other.sums, histogram, self.of_groups - other.of_groups)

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

    @cached_property
    def curve(self) -> PrecisionCurve:
        negatives, positives = self.histogram
        bins = (negatives + positives).nonzero()[:, 0].flip(0)
        found = positives[bins].cumsum(0)
        flagged = found + negatives[bins].cumsum(0)
        return PrecisionCurve(bins, found / flagged, found / found[-1:], flagged / flagged[-1:])

    @property
    def average_precision(self) -> Tensor:
        """The mean, over the positive rows, of the precision of flagging that row and all above it."""
        positives = self.histogram[1, self.curve.bins]
        return (self.curve.precision * positives).sum() / positives.sum()

    @property
    def label_entropy(self) -> Tensor:
        """The log loss of predicting these rows' own share of positives, or NaN if they are of one class."""
        by_class = self.histogram.sum(dim=1)
        shares = by_class / by_class.sum()
        return -(shares * shares.log()).sum()

    @property
    def mean_auc_of_groups(self) -> Tensor:
        _, weight, weighted_auc = self.of_groups
        return weighted_auc / weight

    @property
    def label_variance(self) -> Tensor:
        """The variance of the standardised labels, or NaN if they are all alike."""
        mean_square = self.mean("squared_label")
        variance = mean_square - self.mean("label") ** 2
        return torch.where(variance > 1e-12 * mean_square, variance, torch.nan)


class Threshold(TypedDict):
    """What comes of flagging the rows whose prediction is at least `threshold`. None stands for undefined."""

    rule: str
    """How it was chosen on the validation rows."""
    threshold: float
    precision: float | None
    recall: float | None
    flagged: float | None
    """The share of all rows."""


def has_rare_class(target: Target) -> bool:
    """Whether the positive class is rare in the training rows."""
    return target.task == "binary" and bool(target.counts) and target.counts[1] < RARE_SHARE * sum(target.counts)


def choose_thresholds(curve: PrecisionCurve) -> list[Threshold]:
    """Choose decision thresholds, from the highest down. Rows that lack the positive class give none."""
    if not curve.recall.isfinite().any():
        return []
    f1 = (2 * curve.precision * curve.recall / (curve.precision + curve.recall)).nan_to_num()
    places = {"best F1": int(f1.argmax())}
    precise_recall = curve.recall * (curve.precision >= PRECISION)
    if precise_recall.any():
        places[f"precision {PRECISION:.0%}"] = int(precise_recall.argmax())
    for recall in RECALLS:
        places[f"recall {recall:.0%}"] = int((curve.recall < recall).sum())
    return [
        Threshold(
            rule=rule,
            threshold=float(lowest_logits(curve.bins[place]).sigmoid()),
            precision=float(curve.precision[place]),
            recall=float(curve.recall[place]),
            flagged=float(curve.flagged[place]),
        )
        for rule, place in sorted(places.items(), key=lambda item: item[1])
    ]


def tried_thresholds(chosen: Sequence[Threshold], flagged: Tensor, by_class: Tensor) -> list[Threshold]:
    """Score the thresholds. flagged: negatives and positives at or above each, (2, thresholds). by_class: all, (2,)."""
    negatives, positives = by_class.tolist()
    return [
        Threshold(
            rule=each["rule"],
            threshold=each["threshold"],
            precision=_share(found, found + false),
            recall=_share(found, positives),
            flagged=_share(found + false, positives + negatives),
        )
        for each, (false, found) in zip(chosen, flagged.T.tolist(), strict=True)
    ]


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None
