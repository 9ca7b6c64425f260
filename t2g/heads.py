"""A network's heads: one for each target, and one for each regression's quantiles. Their outputs stand side by side."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from data_pipeline.dataset.schema import Schema
from t2g.tasks import Quantiles, Regression, Task, task_of


class Head(NamedTuple):
    task: Task
    target: int
    """The position of its target among the schema's."""
    columns: slice
    """Its part of the outputs."""

    def labels(self, labels: Tensor, is_one_of_several: bool) -> Tensor:
        return labels[..., self.target] if is_one_of_several else labels


class Heads:
    """Labels are (...) for one target. For several they are (..., targets), with NaN for one that is missing."""

    def __init__(self, schema: Schema, quantiles: Sequence[float] = ()) -> None:
        """schema: whose targets may be tasks already."""
        tasks = list(enumerate(map(task_of, schema.targets)))
        regressions = [(i, task) for i, task in tasks if isinstance(task, Regression) and quantiles]
        tasks += [(i, Quantiles.of(task, task="quantiles", levels=tuple(quantiles))) for i, task in regressions]
        self.has_several_targets = bool(schema.further)
        self.all: list[Head] = []
        self.outputs = 0
        for target, task in tasks:
            self.all.append(Head(task, target, slice(self.outputs, self.outputs + task.outputs)))
            self.outputs += task.outputs

    def __iter__(self) -> Iterator[Head]:
        return iter(self.all)

    def __len__(self) -> int:
        return len(self.all)

    def prior(self) -> Tensor:
        return torch.cat([head.task.prior() for head in self])

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Each row's sum of the losses of the labels that it has."""
        if len(self) == 1:
            return self.all[0].task.losses(outputs, labels)
        losses = []
        for head in self:
            own = head.labels(labels, self.has_several_targets)
            losses.append(head.task.losses(outputs[..., head.columns], own.nan_to_num()) * ~own.isnan())
        return torch.stack(losses).sum(dim=0)

    def predictions(self, outputs: Tensor) -> Tensor:
        """A lone task's `predictions`, or those of all heads side by side, (rows, outputs)."""
        parts = [head.task.predictions(outputs[:, head.columns]) for head in self]
        if len(parts) == 1:
            return parts[0]
        return torch.cat([part if part.ndim > 1 else part[:, None] for part in parts], dim=1)

    def name(self, head: Head, word: str, detail: object = None) -> str:
        """An output column's name, which has that of the target if there are several."""
        parts = [word, head.task.name if self.has_several_targets else None, detail]
        return "_".join(str(part) for part in parts if part is not None)

    def names(self, head: Head) -> list[str]:
        """The names of a head's columns of `predictions`."""
        if isinstance(head.task, Quantiles):
            return [self.name(head, "quantile", level) for level in head.task.levels]
        if head.task.outputs == 1:
            return [self.name(head, "prediction")]
        return [self.name(head, "probability", label) for label in head.task.classes]
