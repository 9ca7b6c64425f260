"""A table's scores as a torchmetrics `Metric`, which counts each row once on any number of workers.

torchmetrics' own AUROC and average precision take no weights. They also keep every prediction, or else bin
probabilities, which cannot tell the scores of a rare class apart.
"""

from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from math import isfinite
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from data_pipeline.dataset.schema import Target
from data_pipeline.randomness import bits
from t2g.heads import Heads
from t2g.metrics.definitions import AMOUNTS, GROUPS, LOSS, WEIGHTS, compute_metrics, extras_of
from t2g.metrics.group_auc import BLOCKS, GroupAuc, block_of
from t2g.metrics.intervals import score_intervals
from t2g.metrics.totals import BINS, Totals, logit_bins
from t2g.tasks import Binary, LogRegression, RowLoss, task_of

COUNTS = ("rows", "groups")
THRESHOLDS = "thresholds"
TARGETS = "targets"
INTERVALS = "intervals"
DETAILS = (THRESHOLDS, TARGETS, INTERVALS)
"""The keys of the scores that hold no number."""
RARE_SHARE = 0.2
"""Thresholds are chosen for a positive class that has less than this share of the training rows."""
BINS_IN_A_BLOCK = 1 << 14
"""An interval needs no finer bins, and each block has its own."""


def plain_scores(scores: Mapping[str, Any]) -> dict[str, Any]:
    """Scores as JSON holds them, with None for one that is not defined."""
    return {name: _plain(name, value) for name, value in scores.items()}


def validation_scores(logged: Mapping[str, Any]) -> dict[str, Any]:
    """The latest validation's scores, from all that a module has logged."""
    return plain_scores({key.removeprefix("valid_"): logged[key] for key in logged if key.startswith("valid_")})


def _plain(name: str, value: Any) -> Any:
    if name in DETAILS:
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

    def __init__(
        self,
        target: Target,
        *,
        extras: Collection[str] | None = None,
        thresholds: Sequence[Mapping[str, Any]] | None = None,
        loss: RowLoss | None = None,
        bins: int = BINS,
        **settings: Any,
    ) -> None:
        """extras: of the rows, if not those of the target's dataset. loss: each row's, if not the task's own."""
        super().__init__(**settings)
        self.target = task_of(target)
        self.ranks_rows = isinstance(self.target, Binary)
        self.is_of_amounts = isinstance(self.target, LogRegression)
        self.extras = {*(extras_of(target) if extras is None else extras), *[AMOUNTS] * self.is_of_amounts}
        self.has_groups = GROUPS in self.extras and self.ranks_rows
        self.thresholds = thresholds
        self.row_losses = loss or self.target.losses
        self.group_auc = GroupAuc()
        weightings = 2 if WEIGHTS in self.extras else 1
        self._add_total("rows")
        self._add_total("losses", 3)
        self._add_total("sums", weightings, 1 + len(self.target.terms))
        self._add_total("histograms", weightings, 2, bins if self.ranks_rows or self.is_of_amounts else 1)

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
        count = self.histograms.shape[2]
        bins = logit_bins(outputs[:, 0]) // (BINS // count)
        if self.ranks_rows:
            cells = labels.long() * count + bins
            self.histograms.view(len(weightings), -1).index_add_(1, cells, weightings)
        if self.is_of_amounts:
            self.histograms.index_add_(2, bins, torch.stack([weightings, weightings * labels], 1))
        if self.has_groups:
            assert groups is not None
            self._add_groups(groups, torch.stack([outputs[:, 0], labels, weightings[-1]], dim=1))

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

    def _totals(self, sums: Tensor, histograms: Tensor, of_groups: Tensor) -> list[Totals]:
        """The totals with each row counted once, and those with each counted by its weight."""
        return [Totals(self.target, sums[i], histograms[i], of_groups) for i in (0, -1)]

    def compute(self) -> dict[str, Any]:
        """The rows, the loss that training minimises, the task's metrics, and any thresholds."""
        of_groups = self.rows.new_tensor(self.group_auc.totals().sum(axis=0))
        if self.has_groups and self._is_shared:
            dist.all_reduce(of_groups)
        once, weighted = self._totals(self.sums, self.histograms, of_groups)
        loss, weighted_loss, weight = self.losses
        is_weighted = self.thresholds is None and weight > 0
        scores = {"rows": self.rows.clone(), LOSS: weighted_loss / weight if is_weighted else loss / self.rows}
        scores |= compute_metrics(self.target.task, once, weighted, self.extras)
        if self.ranks_rows:
            # This is the most that binning can have changed the AUC.
            scores["auc_error_bound"] = once.auc(tie=1) - once.auc()
        if self.has_groups:
            scores["groups"] = of_groups[0]
        return scores | self._thresholds(weighted)

    def _thresholds(self, totals: Totals) -> dict[str, Any]:
        counts = self.target.counts
        if self.thresholds:
            by_rule = {each["rule"]: each["threshold"] for each in self.thresholds}
        elif self.thresholds is None and self.ranks_rows and counts and counts[1] < RARE_SHARE * sum(counts):
            by_rule = totals.choose_thresholds()
        else:
            return {}
        return {THRESHOLDS: [{"rule": rule} | totals.flagging(threshold) for rule, threshold in by_rule.items()]}


class BlockScores(Scores):
    """`Scores` with intervals, from totals on the CPU for some random blocks of rows. A group is in one block."""

    def __init__(self, target: Target, *, block_bins: int = BINS_IN_A_BLOCK, **settings: Any) -> None:
        super().__init__(target, **settings)
        self.blocks = [Scores(target, extras=self.extras - {GROUPS}, bins=block_bins) for _ in range(BLOCKS)]

    def update(
        self, outputs: Tensor, labels: Tensor, weights: Tensor | None = None, groups: Tensor | None = None
    ) -> None:
        keys = bits(int(self.rows) + np.arange(len(labels)), "block") if groups is None else groups.cpu().numpy()
        super().update(outputs, labels, weights, groups)
        columns = [each.cpu() for each in (outputs, labels, weights) if each is not None]
        row_blocks = block_of(keys)
        for number, block in enumerate(self.blocks):
            own = torch.from_numpy(np.flatnonzero(row_blocks == number))
            block.update(*(each[own] for each in columns))

    def reset(self) -> None:
        super().reset()
        for block in self.blocks:
            block.reset()

    def jackknife(self, extras: Collection[str]) -> list[dict[str, Any]]:
        """The metrics of all rows, and then those without each block."""
        by_block = zip(self.blocks, torch.from_numpy(self.group_auc.totals()), strict=True)
        states = [(block.sums, block.histograms, of_groups) for block, of_groups in by_block if block.rows]
        if not states:
            return [{}]
        whole: list[Any] = [sum(each) for each in zip(*states, strict=True)]
        kept = chain([whole], (map(torch.sub, whole, own) for own in states))
        totals = (self._totals(*state) for state in kept)
        return [plain_scores(compute_metrics(self.target.task, once, weighted, extras)) for once, weighted in totals]

    def compute(self) -> dict[str, Any]:
        scores = super().compute()
        return scores | {INTERVALS: score_intervals(plain_scores(scores), self.jackknife(self.extras)[1:])}


class HeadScores(nn.Module):
    """`Scores` for each of a model's heads. The result is the first target's, with the loss of all heads."""

    def __init__(
        self, heads: Heads, validation: Mapping[str, Any] | None = None, loss: RowLoss | None = None, **settings: Any
    ) -> None:
        """validation: the best model's scores, if this is a test. That tries their thresholds, and gives intervals.

        loss: that of a lone head.
        """
        super().__init__()
        self.heads = heads
        self.parts: Any = nn.ModuleList()
        loss = loss if len(heads) == 1 else None
        kind = Scores if validation is None else BlockScores
        for head in heads:
            chosen = validation and validation.get(TARGETS, {}).get(head.task.name, validation)
            thresholds = None if chosen is None else chosen.get(THRESHOLDS, [])
            self.parts.append(kind(head.task, thresholds=thresholds, loss=loss, **settings))

    def update(self, outputs: Tensor, labels: Tensor, *extras: Tensor | None) -> None:
        """Do as `Scores.update`."""
        for head, scores in zip(self.heads, self.parts, strict=True):
            own = head.labels(labels, self.heads.has_several_targets)
            rows = ~own.isnan() if self.heads.has_several_targets else slice(None)
            scores.update(outputs[rows, head.columns], own[rows], *(x if x is None else x[rows] for x in extras))

    def compute(self) -> dict[str, Any]:
        results = [scores.compute() for scores in self.parts]
        by_target: dict[str, dict[str, Any]] = {}
        for head, result in zip(self.heads, results, strict=True):
            earlier = by_target.get(head.task.name, {})  # a regression's quantiles are a head of their own
            by_target[head.task.name] = result | earlier
            if INTERVALS in earlier:
                earlier[INTERVALS].update(result[INTERVALS])
        first = next(iter(by_target.values()))
        if len(results) > 1:
            total = sum((each[LOSS] * each["rows"]).nan_to_num() for each in results)
            first = first | {LOSS: total / max(each["rows"] for each in results)}
        if len(by_target) > 1:
            first = first | {TARGETS: {name: plain_scores(own) for name, own in by_target.items()}}
        return first

    def reset(self) -> None:
        for scores in self.parts:
            scores.reset()
