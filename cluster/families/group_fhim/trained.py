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
    """`Form.scores` in torch, from a table of each column's linear weights and factors."""

    bias: Tensor
    latest_numbers: Tensor
    gaps: Tensor
    categories: Tensor
    levels: Tensor
    starts: Tensor
    table: Tensor
    squares: Tensor
    signs: Tensor

    def __init__(self, model: Model) -> None:
        super().__init__()
        columns = model.columns
        form = model.form()
        self.schema = columns.schema
        self.plain = columns.plain
        self.lists = [(entries, columns.list_levels[i]) for i, entries in columns.schema.lists.items()]
        self.outputs = model.fit.outputs
        # The weights of the columns' squares take the diagonal out, as in equation 4.7. A level is its own square.
        table = np.column_stack([form.linear, form.factors])
        squares = np.column_stack([-np.square(form.factors) @ form.signs, 0 * form.factors])
        table[self.plain :] += squares[self.plain :]
        bias = np.append(form.constant, np.zeros(model.fit.rank))
        signs = np.vstack([np.zeros((self.outputs, self.outputs)), form.signs.reshape(-1, self.outputs)])
        for name, values in {"bias": bias, "table": table, "squares": squares[: self.plain], "signs": signs}.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float64))
        self.register_buffer("latest_numbers", torch.from_numpy(columns.latest_numbers))
        for name in ("gaps", "categories", "levels", "starts"):
            self.register_buffer(name, torch.tensor(getattr(columns, name), dtype=torch.int64))

    def forward(self, codes: Tensor, numbers: Tensor) -> Tensor:
        """Logits, or standardised values, (rows, outputs) in float64."""
        codes = codes.long()
        sums = self.bias
        if self.plain:
            values = self._plain_columns(codes, numbers)
            sums = sums + values @ self.table[: self.plain] + (values * values) @ self.squares
        if len(self.categories):
            levels = codes[:, self.categories]
            sums = sums + self.table[self.starts + levels.masked_fill(levels >= self.levels, RARE)].sum(dim=1)
        return sums[:, : self.outputs] + (sums * sums) @ self.signs

    def _plain_columns(self, codes: Tensor, numbers: Tensor) -> Tensor:
        values = numbers.minimum(self.latest_numbers).double()
        if len(self.gaps):
            values = torch.cat([values, (codes[:, self.gaps] == MISSING).double()], dim=1)
        for entries, count in self.lists:
            levels = codes[:, entries].masked_fill(codes[:, entries] >= count, RARE)
            holds = values.new_zeros(codes.shape[0], count).scatter(1, levels, torch.ones_like(levels).double())
            values = torch.cat([values, holds[:, RARE:]], dim=1)
        return values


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
