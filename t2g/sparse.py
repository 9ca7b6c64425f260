"""Gradients and updates of only the embedding rows that a batch touches."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

PRIOR_SQUARES = 1.0
"""Where Adagrad's sums start. A row's steps stay small until its gradients, summed over table rows, reach this."""


class RowGradients(NamedTuple):
    rows: Tensor
    """(n,) int32 rows of the table."""
    values: Tensor
    """(n, d)."""

    def summed(self) -> "RowGradients":
        """The same gradient with each row once, in ascending order."""
        if not len(self.rows):
            return self
        if self.values.is_cpu and self.values.dtype == torch.float64:
            # Here embedding_bag has no fast kernel. On a GPU, index_add_ would add in no fixed order.
            rows, which = self.rows.unique(return_inverse=True)
            sums = self.values.new_zeros(len(rows), self.values.shape[1])
            return RowGradients(rows, sums.index_add_(0, which, self.values))
        ordered, order = self.rows.sort(stable=True)
        rows, counts = ordered.unique_consecutive(return_counts=True)
        sums = torch.nn.functional.embedding_bag(order, self.values, counts.cumsum(0) - counts, mode="sum")
        return RowGradients(rows, sums)


class RowAdagrad(torch.optim.Optimizer):
    """Adagrad with one sum of squares for each row of a table. Set `gradients`, each row once, before a step."""

    def __init__(self, table: Tensor, lr: float) -> None:
        super().__init__([table], {"lr": lr})
        self.state[table]["squares"] = table.new_full((len(table),), PRIOR_SQUARES)
        self.gradients: RowGradients | None = None

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        result = closure() if closure else None
        if self.gradients is not None:
            group = self.param_groups[0]
            table, rows, values = group["params"][0], self.gradients.rows.long(), self.gradients.values.float()
            squares = self.state[table]["squares"]
            totals = squares[rows] + values.square().mean(dim=1)
            squares.index_copy_(0, rows, totals)
            steps = values * (group["lr"] / totals.sqrt()).unsqueeze(1)
            table.index_copy_(0, rows, table.index_select(0, rows).sub_(steps))
            self.gradients = None
        return result
