"""The totals from which `t2g.metrics` computes a table's scores.

They count each row once on any number of workers, in memory that does not grow with the rows.
"""

from collections.abc import Mapping
from math import isfinite
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from data_pipeline.dataset.schema import Target
from t2g.metrics import LOSS, compute_metrics
from t2g.tasks import row_losses

BINS = 1 << 18
BIN_LIMIT = 8.0
"""Bins divide asinh(logit) evenly from -8 to 8. They are 6e-5 wide near 0, and distinct up to logits of 1,490."""


def plain_scores(scores: Mapping[str, Tensor]) -> dict[str, Any]:
    """Scores as JSON holds them, with None for one that is not defined."""
    numbers = {name: float(value) for name, value in scores.items()}
    plain: dict[str, Any] = {name: value if isfinite(value) else None for name, value in numbers.items()}
    plain["rows"] = int(numbers["rows"])
    return plain


def _logit_bins(logits: Tensor) -> Tensor:
    places = (logits.nan_to_num().asinh() / BIN_LIMIT + 1) * (BINS / 2)
    return places.clamp(0, BINS - 1).long()


class Scores(Metric):
    """Takes the network's outputs, never probabilities. A score that is not defined, as AUC on one class, is NaN."""

    full_state_update = False
    rows: Tensor
    loss: Tensor
    weighted_loss: Tensor
    weight: Tensor
    histogram: Tensor
    """For two classes: the negative and the positive rows in each bin of logits, (2, BINS)."""
    correct: Tensor
    """For more classes: the rows whose likeliest class is their label."""
    label_moments: Tensor
    """For regression: the sums of the standardised labels and of their squares, (2,)."""

    def __init__(self, target: Target, **settings: Any) -> None:
        super().__init__(**settings)
        self.target = target
        for name in ("rows", "loss", "weighted_loss", "weight"):
            self._add_total(name)
        if target.task == "binary":
            self._add_total("histogram", 2, BINS)
        elif target.task == "multiclass":
            self._add_total("correct")
        else:
            self._add_total("label_moments", 2)

    def _add_total(self, name: str, *shape: int) -> None:
        self.add_state(name, torch.zeros(shape, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, outputs: Tensor, labels: Tensor, weights: Tensor | None = None) -> None:
        """outputs: (rows, outputs). labels: (rows,). Both are float64. The rows' weights count in `loss` alone."""
        losses = row_losses(outputs, labels, self.target)
        weights = torch.ones_like(labels) if weights is None else weights.double()
        self.rows += len(labels)
        self.loss += losses.sum()
        self.weighted_loss += (losses * weights).sum()
        self.weight += weights.sum()
        if self.target.task == "binary":
            cells = labels.long() * BINS + _logit_bins(outputs[:, 0])
            self.histogram.view(-1).index_add_(0, cells, torch.ones_like(labels))
        elif self.target.task == "multiclass":
            self.correct += (outputs.argmax(dim=1) == labels).sum()
        else:
            standardised = (labels - self.target.mean) / self.target.deviation
            self.label_moments += torch.stack([standardised.sum(), standardised.square().sum()])

    def compute(self) -> dict[str, Tensor]:
        """The rows, the loss that training minimises, and the task's metrics."""
        loss = torch.where(self.weight > 0, self.weighted_loss / self.weight, self.mean_loss)
        scores = {"rows": self.rows.clone(), LOSS: loss} | compute_metrics(self.target.task, self)
        if self.target.task == "binary":
            # This is the most that binning can have changed the AUC.
            scores["auc_error_bound"] = self.tied_pairs / 2 / self.pairs
        return scores

    @property
    def mean_loss(self) -> Tensor:
        """With all rows alike, whatever their weights."""
        return self.loss / self.rows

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

    @property
    def label_variance(self) -> Tensor:
        """Of the standardised labels, or NaN if they are all alike."""
        mean, mean_square = self.label_moments / self.rows
        variance = mean_square - mean**2
        return torch.where(variance > 1e-12 * mean_square, variance, torch.nan)
