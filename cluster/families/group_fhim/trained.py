"""A trained Group FHIM, and its form as a torch module, which is what prediction and export take."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from cluster.scoring.table_model import TableModel
from cluster.scoring.trained import ExplainRequest, ModelExplanation, refuse_log_options
from data_pipeline.dataset.schema import MISSING, RARE, Schema
from data_pipeline.storage.archives import MODEL_FILE
from fhim.dataset.stored_model import Model


class Scorer(nn.Module):
    """`Form.scores` in torch, from a table with a row of weights for each column of the design matrix."""

    bias: Tensor
    latest_numbers: Tensor
    gaps: Tensor
    categories: Tensor
    levels: Tensor
    starts: Tensor
    table: Tensor
    signs: Tensor

    def __init__(self, model: Model) -> None:
        super().__init__()
        columns = model.columns
        form = model.form()
        self.schema = columns.schema
        self.plain = columns.plain
        self.lists = [(entries, columns.list_levels[i]) for i, entries in columns.schema.lists.items()]
        self.outputs = model.fit.outputs
        # A column's row holds its linear weights, the weights of its square, and its factors.
        # The square's weights take the diagonal out, as in equation 4.7.
        table = np.column_stack([form.linear, -np.square(form.factors) @ form.signs, form.factors])
        signs = np.vstack([np.zeros((2 * self.outputs, self.outputs)), form.signs.reshape(-1, self.outputs)])
        for name, values in {"bias": np.atleast_1d(form.constant), "table": table, "signs": signs}.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float64))
        self.register_buffer("latest_numbers", torch.from_numpy(columns.latest_numbers))
        for name in ("gaps", "categories", "levels", "starts"):
            self.register_buffer(name, torch.tensor(getattr(columns, name), dtype=torch.int64))

    def forward(self, codes: Tensor, numbers: Tensor) -> Tensor:
        """Logits, or standardised values, (rows, outputs) in float64."""
        codes = codes.long()
        terms = []
        if self.plain:
            terms.append(self._sums_of_numbers(codes, numbers))
        if len(self.categories):
            terms.append(self._sums_of_levels(codes))
        sums = sum(terms[1:], terms[0])
        linear = sums[:, : self.outputs]
        diagonal = sums[:, self.outputs : 2 * self.outputs]
        return self.bias + linear + diagonal + (sums * sums) @ self.signs

    def _sums_of_numbers(self, codes: Tensor, numbers: Tensor) -> Tensor:
        values = numbers.minimum(self.latest_numbers).double()
        if len(self.gaps):
            values = torch.cat([values, (codes[:, self.gaps] == MISSING).double()], dim=1)
        for entries, count in self.lists:
            levels = codes[:, entries].masked_fill(codes[:, entries] >= count, RARE)
            holds = values.new_zeros(codes.shape[0], count).scatter(1, levels, torch.ones_like(levels).double())
            values = torch.cat([values, holds[:, RARE:]], dim=1)
        table = self.table[: self.plain]
        places = torch.arange(len(self.signs), device=codes.device)
        takes_squares = (places >= self.outputs) & (places < 2 * self.outputs)
        squares = (values * values) @ table[:, self.outputs : 2 * self.outputs]
        return torch.where(takes_squares, squares[:, places % self.outputs], values @ table)

    def _sums_of_levels(self, codes: Tensor) -> Tensor:
        levels = codes[:, self.categories]
        levels = levels.masked_fill(levels >= self.levels, RARE)
        return self.table[self.starts + levels].sum(dim=1)


class TrainedGroupFhim(TableModel):
    """The chosen fit of a run's path."""

    def __init__(self, run: Path, device: torch.device) -> None:
        self.model = Model.load(run / MODEL_FILE, Schema.load(run))
        super().__init__(run, Scorer(self.model), device)

    def explain(self, request: ExplainRequest) -> ModelExplanation:
        from cluster.families.group_fhim.explanation import explain

        refuse_log_options(request.options, "names")
        request.warn_of_all_but("error_rate", "resamples", "group_by", "dataset")
        return explain(self.run, self.model, request)
