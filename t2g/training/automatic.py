"""The reference step under Lightning's automatic optimisation, which clipping, accumulation and own optimisers need."""

from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from torch import Tensor
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from data_pipeline.dataset.loader import Batch
from t2g.embeddings.row_optimizers import RowGradients
from t2g.kernels.reference import TorchBackend
from t2g.learner import averaging_weight

OPTIMISATION_HOOKS = (
    "configure_optimizers",
    "configure_gradient_clipping",
    "optimizer_step",
    "on_before_optimizer_step",
    "on_after_backward",
)


def automatic_reason(module: LightningModule, usual: type, trainer: Trainer) -> str | None:
    """Why Lightning has to take the optimiser's steps, if it does. usual: the class whose hooks the kernels replace."""
    callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
    if trainer.gradient_clip_val:
        return "the Trainer clips gradients"
    has_scheduler = any(isinstance(each, GradientAccumulationScheduler) for each in callbacks)
    if trainer.accumulate_grad_batches != 1 or has_scheduler:
        return "the Trainer accumulates gradients"
    for own, base in ((module, usual), *((each, Callback) for each in callbacks)):
        for hook in OPTIMISATION_HOOKS:
            if getattr(type(own), hook, None) is not getattr(base, hook, None):
                return f"{type(own).__name__} defines {hook}"
    return None


class AutomaticSteps:
    """Lightning updates the dense weights. The touched rows follow each of its steps, unless its optimiser has them."""

    def __init__(self, backend: TorchBackend, optimizer: torch.optim.Optimizer) -> None:
        self.backend = backend
        self.learner = learner = backend.learner
        self.weights = [*learner.network_weights, *learner.graph_weights]
        self.table = learner.network.embedding.table
        self.has_table = any(each is self.table for group in optimizer.param_groups for each in group["params"])
        self.touched: list[RowGradients] = []
        self.rows = 0
        """The gradients that are accumulated so far are sums over so many rows of the data."""
        self.hook = optimizer.register_step_post_hook(self._after_step)

    def results(self, batch: Batch) -> dict[str, Tensor]:
        """A batch's results. Their `loss` is a stand-in, with the true one's value and its gradient by the weights."""
        accumulated = [weights.grad for weights in self.weights]
        results, touched = self.backend.backward(batch)
        self.touched += [RowGradients(rows.clone(), values.clone()) for rows, values in touched]
        self.rows += batch.size
        loss = results["loss"]
        for weights, earlier in zip(self.weights, accumulated, strict=True):
            loss = loss + ((weights - weights.detach()) * cast(Tensor, weights.grad)).sum()
            weights.grad = earlier
        self.learner.decay_rates(self.learner.dense_optimizer)
        return results | {"loss": loss}

    def after_backward(self) -> None:
        if self.has_table:
            rows, values = RowGradients.joined(self.touched)
            self.table.grad = torch.zeros_like(self.table).index_add_(0, rows, values.float() / self.rows)

    def clip(self, limit: float, algorithm: str | None) -> None:
        """The touched rows are clipped together with the dense weights."""
        rows, sums = RowGradients.joined(self.touched).summed()
        of_rows = torch.empty_like(sums)
        of_rows.grad = sums / self.rows
        clip: Any = clip_grad_value_ if algorithm == "value" else clip_grad_norm_
        clip([*self.weights, self.table if self.has_table else of_rows], limit)
        self.touched = [RowGradients(rows, of_rows.grad * self.rows)]

    def _after_step(self, *_: Any) -> None:
        self.learner.update_average(averaging_weight(self.learner.step))
        self.learner.update_table([] if self.has_table else self.touched)
        self.touched = []
        self.rows = 0
