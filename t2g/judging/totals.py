"""Sums over scored rows. Those of two sets of rows add up, so workers can share the rows in any way."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from t2g.tasks import Task


class Curve(NamedTuple):
    """What flagging the rows from each occupied bin upwards gives, from the highest bin down. All are (bins,)."""

    bins: Tensor
    precision: Tensor
    recall: Tensor
    flagged: Tensor
    """The share of all rows."""


@dataclass(frozen=True)
class Totals:
    """All that a table's metrics are computed from. Either each row counts once, or each counts by its weight."""

    target: Task
    sums: Tensor
    """The rows' weight, and then the sums of the task's `terms`."""
    histogram: Tensor
    """For two classes: the negative and the positive rows in each bin of logits, (2, BINS)."""
    of_groups: Tensor
    """Over the groups that have both classes: their number, their weight, and the sum of weight times AUC."""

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
        """Those whose rows fall in one bin."""
        negatives, positives = self.histogram
        return (negatives * positives).sum()

    @property
    def ordered_pairs(self) -> Tensor:
        """Those whose positive row has the higher logit. A tie counts as half."""
        negatives, positives = self.histogram
        return (positives * negatives.cumsum(0)).sum() - self.tied_pairs / 2

    @cached_property
    def curve(self) -> Curve:
        negatives, positives = self.histogram
        bins = (negatives + positives).nonzero()[:, 0].flip(0)
        found = positives[bins].cumsum(0)
        flagged = found + negatives[bins].cumsum(0)
        return Curve(bins, found / flagged, found / found[-1:], flagged / flagged[-1:])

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
        """Of the standardised labels, or NaN if they are all alike."""
        mean_square = self.mean("squared_label")
        variance = mean_square - self.mean("label") ** 2
        return torch.where(variance > 1e-12 * mean_square, variance, torch.nan)
