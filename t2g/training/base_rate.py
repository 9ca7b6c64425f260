"""A model that validates worse than the base rate is drawn toward that, until it is worse no longer."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from data_pipeline.core.warning import warn
from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.order import VALIDATION_ROWS
from data_pipeline.loading.loader import Batch, BatchLoader
from t2g.scoring import RowModel, score_rows
from t2g.tasks import RowLoss, Shrinkage, Task

TRUSTS = (0.0, 0.01, 0.03, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
BASE_RATE_SHARDS = 16
ROWS_AT_ONCE = 4096


def base_outputs(dataset: Dataset, target: Task) -> Tensor:
    """The constant outputs that fit the training rows best, by their weights."""
    shards = [dataset.map("train", i) for i in range(min(BASE_RATE_SHARDS, len(dataset.shards["train"])))]
    labels = np.concatenate([rows.target for rows in shards])
    weights = np.concatenate([rows.weight.prod(axis=1) for rows in shards]) / target.mean_weight
    return target.best_constant(labels, weights)


def needed_shrinkage(model: RowModel, target: Task, loss: RowLoss, dataset: Dataset, best: float) -> Shrinkage | None:
    """None if the model, whose validation loss is `best`, is no worse than the base rate."""
    base = base_outputs(dataset, target)

    def batches() -> Iterator[Batch]:
        return iter(BatchLoader(dataset, "valid", ROWS_AT_ONCE, most_rows=VALIDATION_ROWS))

    def total(outputs: Tensor, batch: Batch) -> float:
        """Rows of a class that never trained say nothing of the model."""
        weights = batch.weight.prod(dim=1).double()
        if target.classes:
            weights *= torch.tensor(target.counts)[batch.target.long()] > 0
        return float(loss(outputs.expand(batch.size, -1), batch.target) @ weights)

    weight = sum(float(batch.weight.prod(dim=1).sum()) for batch in batches())
    if best * weight <= sum(total(base, batch) for batch in batches()):
        return None
    losses = np.zeros(len(TRUSTS))
    for batch in batches():
        outputs = score_rows(model, batch.codes, batch.numbers).cpu()
        losses += [total(base.lerp(outputs, trust), batch) for trust in TRUSTS]
    if losses[-1] <= losses[0]:
        return None
    trust = TRUSTS[int(losses.argmin())]
    outcome = f"its outputs are drawn {1 - trust:.0%} of the way to that" if trust else "it predicts that for every row"
    warn(f"the model was worse on the validation rows than the base rate, so {outcome}.", target.name)
    return Shrinkage(trust, ((1 - trust) * base).tolist())
