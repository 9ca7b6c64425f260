"""A model as a torch module from codes and numbers, which is what prediction and export take."""

import numpy as np
import torch
from torch import Tensor, nn

from data_pipeline.dataset.schema import MISSING, RARE
from fhim.dataset.model import Model


class Scorer(nn.Module):
    bias: Tensor
    gaps: Tensor
    categories: Tensor
    levels: Tensor
    starts: Tensor
    table: Tensor
    signs: Tensor

    def __init__(self, model: Model) -> None:
        super().__init__()
        columns, form = model.columns, model.form()
        self.schema, self.plain = columns.schema, columns.plain
        # A row for each column: its linear weight, the weight of its square, and its factors.
        table = np.column_stack([form.linear, -np.square(form.factors) @ form.signs, form.factors])
        for name, values in {"bias": [form.constant], "table": table, "signs": np.r_[0, 0, form.signs]}.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float64))
        for name in ("gaps", "categories", "levels", "starts"):
            self.register_buffer(name, torch.tensor(getattr(columns, name), dtype=torch.int64))

    def forward(self, codes: Tensor, numbers: Tensor) -> Tensor:
        """Logits, or standardised values, (rows, 1) in float64."""
        parts, codes = [], codes.long()
        if self.plain:
            values = numbers.double()
            if len(self.gaps):
                values = torch.cat([values, (codes[:, self.gaps] == MISSING).double()], dim=1)
            own = self.table[: self.plain]
            second = torch.arange(len(self.signs), device=codes.device) == 1
            parts.append(torch.where(second, (values * values) @ own[:, 1:2], values @ own))
        if len(self.categories):
            levels = codes[:, self.categories]
            parts.append(self.table[self.starts + levels.masked_fill(levels >= self.levels, RARE)].sum(dim=1))
        sums = sum(parts[1:], parts[0])
        return self.bias + sums[:, :1] + sums[:, 1:2] + (sums * sums * self.signs).sum(dim=1, keepdim=True)
