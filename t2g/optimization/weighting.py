"""The training loss under class weights, and on a sample of the negative rows."""

from math import log

import torch
from torch import Tensor, nn

from data_pipeline.dataset.schema import Target
from t2g.optimization.class_weights import class_weights
from t2g.tasks import RowLoss, task_of

ABSENT = -100.0
"""Added to the logit of a class that the rows lack, so that no row pushes it down."""


class TrainingLoss(nn.Module):
    """Weights and sampling would multiply a class's odds. The loss sees them so, and the model stays calibrated."""

    weights: Tensor
    absences: Tensor

    def __init__(
        self,
        target: Target,
        given: tuple[str, ...] = (),
        loss: RowLoss | None = None,
        negative_rate: float | None = None,
    ) -> None:
        """loss: each row's, if not the task's own."""
        super().__init__()
        self.target = target
        self.row_losses = loss or task_of(target).losses
        self.sampling_shift = -log(negative_rate or 1)
        self.by_class = bool(given or self.sampling_shift or target.absent)
        self.register_buffer("weights", torch.from_numpy(class_weights(given, target)), persistent=False)
        absences = torch.zeros_like(self.weights)
        absences[list(target.absent)] = ABSENT
        self.register_buffer("absences", absences, persistent=False)

    def shifts(self) -> Tensor:
        """What the weights and the sampling add to each output."""
        shifts = self.weights.log()
        if self.target.outputs == 1:
            return shifts.diff() + self.sampling_shift
        return shifts + self.absences

    def forward(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """outputs: (..., outputs). labels: (...)."""
        if not self.by_class:
            return self.row_losses(outputs, labels)
        return self.row_losses(outputs + self.shifts(), labels) * self.weights[labels.long()]
