"""Sums over scored rows, which add up over workers, and the metrics and thresholds that follow from them."""

from bisect import bisect_left
from typing import Any, NamedTuple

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


def _probability_at(places: Tensor) -> Tensor:
    """The probability at these places among the bins. A whole number is a bin's lower edge."""
    return torch.sinh((places.double() / (BINS / 2) - 1) * BIN_LIMIT).sigmoid()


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

    def auc(self, tie: float = 0.5) -> Tensor:
        """The share of the pairs of a negative and a positive row that are in order. tie: a pair's worth in one bin."""
        negatives, positives = self.histogram
        below = negatives.cumsum(0) - (1 - tie) * negatives
        return (positives * below).sum() / (negatives.sum() * positives.sum())

    def group_auc(self) -> Tensor:
        _, weight, weighted_auc = self.of_groups
        return weighted_auc / weight

    def r2(self) -> Tensor:
        """The share of the labels' variance that is explained, or NaN if they are all alike."""
        mean_square = self.mean("squared_label")
        variance = mean_square - self.mean("label") ** 2
        return 1 - self.mean("squared_error") / variance.where(variance > 1e-12 * mean_square, torch.nan)

    def normalized_entropy(self) -> Tensor:
        """The log loss over that of predicting these rows' own share of positives, or NaN if they are of one class."""
        by_class = self.histogram.sum(dim=1)
        shares = by_class / by_class.sum()
        return self.mean("logloss") / -(shares * shares.log()).sum()

    def _precision_and_recall(self) -> tuple[Tensor, Tensor, Tensor]:
        """The occupied bins from the highest down, and the precision and the recall of flagging down to each."""
        bins = self.histogram.sum(dim=0).nonzero()[:, 0].flip(0)
        false, found = self.histogram[:, bins].cumsum(1)
        return bins, found / (found + false), found / found[-1:]

    def average_precision(self) -> Tensor:
        """The mean, over the positive rows, of the precision of flagging that row and all above it."""
        bins, precision, _ = self._precision_and_recall()
        positives = self.histogram[1, bins]
        return (precision * positives).sum() / positives.sum()

    def choose_thresholds(self) -> dict[str, float]:
        """Decision thresholds by their rules, from the highest down. Rows that lack the positive class give none."""
        if not self.histogram[1].any():
            return {}
        bins, precision, recall = self._precision_and_recall()
        f1 = (2 * precision * recall / (precision + recall)).nan_to_num()
        places = {"best F1": int(f1.argmax())}
        precise_recall = recall * (precision >= PRECISION)
        if precise_recall.any():
            places[f"precision {PRECISION:.0%}"] = int(precise_recall.argmax())
        for least in RECALLS:
            places[f"recall {least:.0%}"] = int((recall < least).sum())
        return {rule: float(_probability_at(bins[places[rule]])) for rule in sorted(places, key=places.__getitem__)}

    def flagging(self, threshold: float) -> dict[str, Any]:
        """What comes of flagging the rows at or above a threshold, which is a bin's lower edge. None is undefined."""
        first = bisect_left(range(BINS), threshold, key=lambda index: float(_probability_at(torch.tensor(index + 0.5))))
        flagged = self.histogram[:, first:].sum(dim=1)
        shares = {
            "precision": flagged[1] / flagged.sum(),
            "recall": flagged[1] / self.histogram[1].sum(),
            "flagged": flagged.sum() / self.histogram.sum(),
        }
        return {"threshold": threshold} | {name: None if x.isnan() else float(x) for name, x in shares.items()}
