"""A table's scores as a torchmetrics `Metric`, which counts each row once on any number of workers.

torchmetrics' own AUROC and average precision take no weights. They also keep every prediction, or else bin
probabilities, which cannot tell the scores of a rare class apart.
"""

from collections.abc import Collection, Mapping, Sequence
from math import isfinite
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from data_pipeline.dataset.schema import Target
from t2g.metrics.definitions import GROUPS, LOSS, WEIGHTS, compute_metrics, extras_of
from t2g.metrics.group_auc import GroupAuc
from t2g.metrics.totals import BINS, Threshold, Totals, choose_thresholds, has_rare_class, logit_bins, tried_thresholds
from t2g.tasks import Binary, RowLoss, task_of

COUNTS = ("rows", "groups")
THRESHOLDS = "thresholds"
"""The one key of the scores that holds no number, but a list of `Threshold`."""


def plain_scores(scores: Mapping[str, Any]) -> dict[str, Any]:
    """Scores as JSON holds them, with None for one that is not defined."""
    return {name: _plain(name, value) for name, value in scores.items()}


def validation_scores(logged: Mapping[str, Any], thresholds: list[Threshold] | None = None) -> dict[str, Any]:
    """The latest validation's scores, from all that a module has logged, and the thresholds that it has chosen."""
    scores = plain_scores({key.removeprefix("valid_"): logged[key] for key in logged if key.startswith("valid_")})
    return scores if thresholds is None else scores | {THRESHOLDS: thresholds}


def _plain(name: str, value: Any) -> Any:
    if name == THRESHOLDS:
        return value
    if name in COUNTS:
        return int(value)
    return float(value) if isfinite(value) else None


class Scores(Metric):
    """Takes the network's outputs, never probabilities. A score that is not defined, as AUC on one class, is NaN.

    As it stands it validates: the loss is weighted, and thresholds are chosen for a rare class. Given the
    `thresholds` of a validation, even none, it tests: it tries those, and the loss counts each row once.
    """

    full_state_update = False
    rows: Tensor
    losses: Tensor
    """The sums of the loss, of the weighted loss and of the weights."""
    sums: Tensor
    histograms: Tensor
    """The sums and histograms of `Totals`, stacked: with each row counted once, and then by any weights."""
    flagged: Tensor
    """The negative and the positive rows at or above each threshold, (2, thresholds)."""

    def __init__(
        self,
        target: Target,
        *,
        extras: Collection[str] | None = None,
        thresholds: Sequence[Threshold] | None = None,
        loss: RowLoss | None = None,
        **settings: Any,
    ) -> None:
        """extras: of the rows, if not those of the target's dataset. loss: each row's, if not the task's own."""
        super().__init__(**settings)
        self.target = task_of(target)
        self.ranks_rows = isinstance(self.target, Binary)
        self.extras = extras_of(target) if extras is None else extras
        self.has_groups = GROUPS in self.extras and self.ranks_rows
        self.thresholds = thresholds
        self.row_losses = loss or self.target.losses
        self.group_auc = GroupAuc()
        weightings = 2 if WEIGHTS in self.extras else 1
        self._add_total("rows")
        self._add_total("losses", 3)
        self._add_total("sums", weightings, 1 + len(self.target.terms))
        self._add_total("histograms", weightings, 2, BINS if self.ranks_rows else 1)
        self._add_total("flagged", 2, len(thresholds) if thresholds else 1)

    def _add_total(self, name: str, *shape: int) -> None:
        self.add_state(name, torch.zeros(shape, dtype=torch.float64), dist_reduce_fx="sum")

    def update(
        self, outputs: Tensor, labels: Tensor, weights: Tensor | None = None, groups: Tensor | None = None
    ) -> None:
        """Add some rows. outputs: (rows, outputs), float64. The others are (rows,), and groups are 64-bit hashes.

        With groups, all workers call this together, even one that has no rows.
        """
        once = torch.ones_like(labels)
        weights = once if weights is None else weights.double()
        losses = self.row_losses(outputs, labels)
        self.rows += len(labels)
        self.losses += torch.stack([losses.sum(), (losses * weights).sum(), weights.sum()])

        weightings = torch.stack([once, weights])[: len(self.sums)]
        self.sums += weightings @ torch.stack([once, *self.target.row_terms(outputs, labels)], dim=1)
        if self.ranks_rows:
            cells = labels.long() * BINS + logit_bins(outputs[:, 0])
            self.histograms.view(len(weightings), -1).index_add_(1, cells, weightings)
        if self.thresholds:
            self._add_flagged(self.target.predictions(outputs), labels, weightings[-1])
        if self.has_groups:
            assert groups is not None
            self._add_groups(groups, torch.stack([outputs[:, 0], labels, weightings[-1]], dim=1))

    def _add_flagged(self, probabilities: Tensor, labels: Tensor, weights: Tensor) -> None:
        limits = probabilities.new_tensor([each["threshold"] for each in self.thresholds or ()])
        self.flagged.index_add_(0, labels.long(), (probabilities[:, None] >= limits) * weights[:, None])

    def _add_groups(self, groups: Tensor, values: Tensor) -> None:
        """Give each group to one worker, whichever have scored its rows. values: logits, labels and weights."""
        if self._is_shared:
            groups, values = (torch.cat(gather_all_tensors(each)) for each in (groups, values))
            is_own = (groups >> 32) % dist.get_world_size() == dist.get_rank()
            groups, values = groups[is_own], values[is_own]
        self.group_auc.add(groups.cpu().numpy(), *values.T.cpu().numpy())

    @property
    def _is_shared(self) -> bool:
        return self.sync_on_compute and dist.is_initialized() and dist.get_world_size() > 1

    def reset(self) -> None:
        super().reset()
        self.group_auc.close()
        self.group_auc = GroupAuc()

    def totals(self, of_groups: Tensor) -> tuple[Totals, Totals]:
        """The totals with each row counted once, and those with each counted by its weight."""
        once, weighted = (Totals(self.target, self.sums[i], self.histograms[i], of_groups) for i in (0, -1))
        return once, weighted

    def compute(self) -> dict[str, Any]:
        """The rows, the loss that training minimises, the task's metrics, and any thresholds."""
        of_groups = self.rows.new_tensor(self.group_auc.totals().sum(axis=0))
        if self.has_groups and self._is_shared:
            dist.all_reduce(of_groups)
        once, weighted = self.totals(of_groups)
        scores = {"rows": self.rows.clone(), LOSS: self._loss()}
        scores |= compute_metrics(self.target.task, once, weighted, self.extras)
        if self.ranks_rows:
            # This is the most that binning can have changed the AUC.
            scores["auc_error_bound"] = once.tied_pairs / 2 / once.pairs
        if self.has_groups:
            scores["groups"] = of_groups[0]
        return scores | self._thresholds(weighted)

    def _loss(self) -> Tensor:
        loss, weighted_loss, weight = self.losses
        is_weighted = (weight > 0) & (self.thresholds is None)
        return torch.where(is_weighted, weighted_loss / weight, loss / self.rows)

    def _thresholds(self, totals: Totals) -> dict[str, Any]:
        if self.thresholds:
            return {THRESHOLDS: tried_thresholds(self.thresholds, self.flagged, totals.histogram.sum(dim=1))}
        if self.thresholds is None and has_rare_class(self.target):
            return {THRESHOLDS: choose_thresholds(totals.curve)}
        return {}
