"""Scores that count each row once on any number of workers, in memory that does not grow with the rows."""

from collections.abc import Mapping
from math import isfinite
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from data_pipeline.dataset.schema import Target
from t2g.tasks import row_losses

BINS = 1 << 18
REACH = 8.0
"""Bins divide asinh(logit) evenly from -REACH to REACH: 6e-5 wide near 0, and distinct up to logits of 1,490."""


def binned_auc(histogram: Tensor) -> tuple[Tensor, Tensor]:
    """AUC from the negatives' and positives' counts (2, bins), and the most that binning can have changed it."""
    negatives, positives = histogram.double()
    pairs = negatives.sum() * positives.sum()
    tied = (negatives * positives).sum() / 2
    return ((positives * negatives.cumsum(0)).sum() - tied) / pairs, tied / pairs


def plain_scores(scores: Mapping[str, Tensor]) -> dict[str, Any]:
    """Scores as JSON holds them, with None for one that is not defined."""
    numbers = {name: float(value) for name, value in scores.items()}
    return {name: value if isfinite(value) else None for name, value in numbers.items()} | {
        "rows": int(numbers["rows"])
    }


class Scores(Metric):
    """Takes the network's outputs, never probabilities. A score that is not defined, as AUC on one class, is NaN."""

    full_state_update = False
    rows: Tensor
    loss: Tensor
    weighted: Tensor
    sums: Tensor

    def __init__(self, target: Target, **settings: Any) -> None:
        super().__init__(**settings)
        self.target = target
        shape = {"binary": (2, BINS), "multiclass": (), "regression": (2,)}[target.task]
        for name, size in (("rows", ()), ("loss", ()), ("weighted", (2,)), ("sums", shape)):
            self.add_state(name, torch.zeros(size, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, outputs: Tensor, labels: Tensor, weights: Tensor | None = None) -> None:
        """outputs: (rows, outputs). labels: (rows,). Both float64. The rows' weights count in `loss` alone."""
        losses = row_losses(outputs, labels, self.target)
        weights = torch.ones_like(labels) if weights is None else weights.double()
        self.rows += len(labels)
        self.loss += losses.sum()
        self.weighted += torch.stack([(losses * weights).sum(), weights.sum()])
        if self.target.task == "binary":
            bins = ((outputs[:, 0].nan_to_num().asinh() / REACH + 1) * (BINS / 2)).clamp(0, BINS - 1).long()
            self.sums.view(-1).index_add_(0, labels.long() * BINS + bins, torch.ones_like(labels))
        elif self.target.task == "multiclass":
            self.sums += (outputs.argmax(dim=1) == labels).sum()
        else:
            standard = (labels - self.target.mean) / self.target.deviation
            self.sums += torch.stack([standard.sum(), standard.square().sum()])

    def compute(self) -> dict[str, Tensor]:
        """`loss` is what training minimises; the rest depends on the task."""
        loss = self.loss / self.rows
        shared = {
            "rows": self.rows.clone(),
            "loss": (self.weighted[0] / self.weighted[1]).where(self.weighted[1] > 0, loss),
        }
        if self.target.task == "binary":
            auc, error = binned_auc(self.sums)
            return shared | {"auc": auc, "logloss": loss, "auc_error_bound": error}
        if self.target.task == "multiclass":
            return shared | {"accuracy": self.sums / self.rows, "logloss": loss}
        mean, square = self.sums / self.rows
        variance = square - mean**2
        r2 = torch.where(variance > 1e-12 * square, 1 - loss / variance, torch.nan)
        return shared | {"rmse": loss.sqrt() * self.target.deviation, "r2": r2}
