"""Gradients and updates of only the embedding rows that a batch touches."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from t2g.numerics import ONE

PRIOR_SQUARES = 1.0
"""Where Adagrad's sums start. A row's steps stay small until its gradients, summed over table rows, reach this."""
CPU_ROWS_AT_ONCE = 512
"""So many rows stay in a CPU's cache. A GPU takes all of a step's rows at once."""


class RowGradients(NamedTuple):
    """The gradients of some rows of an embedding table."""

    rows: Tensor
    """(n,) int32 rows of the table."""
    values: Tensor
    """(n, d)."""

    @classmethod
    def joined(cls, parts: "list[RowGradients]") -> "RowGradients":
        if len(parts) == 1:
            return parts[0]
        return cls(torch.cat([part.rows for part in parts]), torch.cat([part.values for part in parts]))

    def summed_and_padded(self, table_rows: int) -> "RowGradients":
        """The `summed` gradient, padded to its former length with zeros, so that no shape depends on the data."""
        ordered, order = self.rows.sort(stable=True)
        bags = (ordered.diff(prepend=ordered[:1]) != 0).cumsum(0)
        # Integer atomics repeat exactly, and spread a hot id over the device. One thread would sum a whole bag.
        terms = (self.values[order] * ONE).long()
        sums = torch.zeros_like(terms).index_add_(0, bags, terms)
        padding = torch.arange(len(order), device=order.device, dtype=ordered.dtype) % table_rows
        return RowGradients(padding.index_put_((bags,), ordered), sums.float() / ONE)

    def summed(self) -> "RowGradients":
        """The gradient with each row once, in ascending order."""
        if not len(self.rows):
            return self
        if self.values.is_cpu and self.values.dtype == torch.float64:
            # Here embedding_bag has no fast kernel. On a GPU, index_add_ would add in no fixed order.
            rows, which = self.rows.unique(return_inverse=True)
            sums = self.values.new_zeros(len(rows), self.values.shape[1])
            return RowGradients(rows, sums.index_add_(0, which, self.values))
        ordered, order = self.rows.sort(stable=True)
        rows, counts = ordered.unique_consecutive(return_counts=True)
        sums = torch.nn.functional.embedding_bag(order, self.values.float(), counts.cumsum(0) - counts, mode="sum")
        return RowGradients(rows, sums)


def _total(parts: list[RowGradients]) -> RowGradients:
    return parts[0] if len(parts) == 1 else RowGradients.joined(parts).summed()


class RowOptimizer(torch.optim.Optimizer):
    """Changes only some rows of one table. Set `gradients` before a step: parts, each with any row once."""

    gradients: list[RowGradients]

    def step(self, closure: Any = None) -> Any:
        group = self.param_groups[0]
        (table,) = group["params"]
        self.update(table.detach(), self.state[table], self.gradients, group["lr"])
        del self.gradients

    def update(self, table: Tensor, state: dict[str, Tensor], parts: list[RowGradients], rate: float) -> None:
        raise NotImplementedError


class RowAdagrad(RowOptimizer):
    """Adagrad with one sum of squares for each row."""

    def __init__(self, table: Tensor, lr: float, padded: bool = False) -> None:
        """padded: rows may repeat within a part too, and the host never waits for the device."""
        super().__init__([table], {"lr": lr})
        self.padded = padded
        self.state[table]["squares"] = table.new_full((len(table),), PRIOR_SQUARES)

    def update(self, table: Tensor, state: dict[str, Tensor], parts: list[RowGradients], rate: float) -> None:
        gradients = RowGradients.joined(parts).summed_and_padded(len(table)) if self.padded else _total(parts)
        rows = gradients.rows.long()
        values = gradients.values.float()
        squares = state["squares"].index_add_(0, rows, values.square().mean(dim=1))[rows]
        table.index_add_(0, rows, values * (-rate / squares.sqrt()).unsqueeze(1))


class RowAdamW(RowOptimizer):
    """AdamW in which a row's time passes only in the steps that touch it. Its betas are 0.9 and 0.999."""

    def __init__(self, table: Tensor, lr: float, decay: float) -> None:
        super().__init__([table], {"lr": lr})
        self.decay = decay
        self.state[table] = {"means": torch.zeros_like(table), "squares": torch.zeros_like(table)}
        self.state[table]["touches"] = table.new_zeros(len(table), 1)

    def update(self, table: Tensor, state: dict[str, Tensor], parts: list[RowGradients], rate: float) -> None:
        gradients = _total(parts)
        at_once = CPU_ROWS_AT_ONCE if table.is_cpu else len(table)
        tensors = [table, state["means"], state["squares"], state["touches"]]
        all_values = gradients.values.to(table.dtype)
        for rows, values in zip(gradients.rows.long().split(at_once), all_values.split(at_once), strict=True):
            weights, means, squares, touches = (tensor.index_select(0, rows) for tensor in tensors)
            touches += 1
            means.lerp_(values, 0.1)
            squares.lerp_(values.square(), 0.001)
            deviations = (squares / (1 - 0.999**touches)).sqrt_().add_(1e-8)
            divisors = deviations.mul_(1 - 0.9**touches)
            weights.mul_(1 - rate * self.decay).addcdiv_(means, divisors, value=-rate)
            for tensor, updated in zip(tensors, (weights, means, squares, touches), strict=True):
                tensor.index_copy_(0, rows, updated)
