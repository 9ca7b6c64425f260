"""What validation sets and no gradient trains: the blend's share, the intercept, and shrinkage toward the base rate.

The loss's shift keeps the mean prediction right among the sampled rows. Among all rows that holds only for a model
whose logits have the right spread, and one that has stopped early, or has overfitted, can be off by a third.
"""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.optimize import brentq
from torch import Tensor

from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.loader import Batch, BatchLoader, send
from data_pipeline.dataset.order import VALIDATION_ROWS
from data_pipeline.dataset.records import Rows
from data_pipeline.progress import warn
from t2g.heads import Head
from t2g.model.network import Network, RowModel, score_rows
from t2g.tasks import LogRegression, Quantiles, RowLoss, Shrinkage, Task

SHARES = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
"""The additive blend's possible shares. The network always has a say, so that its graph means something."""
BLENDING_ROWS = 4096
QUANTILE_ROWS = 20_000
POSITIVE_ROWS = 5000
"""So many positive rows give the mean label to about 1%."""
RECALIBRATED_AT_ONCE = 8192
PRIOR_DEVIATION = 0.3
"""The prior deviation of the shift, so that a handful of positive rows moves the model little."""
LARGEST_SHIFT = 100
TRUSTS = (0.0, 0.01, 0.03, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
BASE_RATE_SHARDS = 16
ROWS_AT_ONCE = 4096


class Calibration:
    """The rows that calibrate a network. Every worker scores all of them, so all choose alike with no exchange."""

    def __init__(self, network: Network, dataset: Dataset, has_sampled_negatives: bool, has_aggregates: bool) -> None:
        """The last pass has no validation rows. It sets the bias on its own, most of which its sample has left out."""
        seed = network.options.seed
        validates = bool(dataset.rows["valid"])
        self.blending_rows = dataset.sample("valid", BLENDING_ROWS, seed) if network.additive and validates else None
        heads = [head for head in network.heads if isinstance(head.task, Quantiles) and validates]
        self.by_head = [(head, dataset.for_target(head.target).sample("valid", QUANTILE_ROWS, seed)) for head in heads]
        # The aggregates' last states know the labels of the last pass's own rows.
        sets_bias = has_sampled_negatives and (validates or not has_aggregates)
        # But that hardly moves the mean of amounts, which the states' larger counts do.
        if isinstance(network.task, LogRegression) and not validates:
            sets_bias = dataset.split["kind"] != "time"
        self.bias_rows = None
        if sets_bias:
            negatives, positives = dataset.schema.target.counts or (VALIDATION_ROWS, 0)
            count = min(VALIDATION_ROWS, POSITIVE_ROWS * (negatives + positives) // max(1, positives))
            self.bias_rows = dataset.sample("valid" if validates else "train", count, seed)

    def apply(self, network: Network) -> None:
        if network.additive and self.blending_rows:
            if self.bias_rows:  # the network alone, so that its offset does not count against it
                network.additive.share.zero_()
                recalibrate(network, self.bias_rows)
            choose_share(network, self.blending_rows)
        if self.bias_rows:
            recalibrate(network, self.bias_rows)
        for head, rows in self.by_head:
            shift_quantiles(network, head, rows)


@torch.no_grad()
def choose_share(network: Network, rows: Rows) -> None:
    """Set the share that has the least loss on the rows."""
    assert network.additive
    device = network.bias.device
    numbers = send(rows.numbers, device)
    own, additive = network.own_and_additive(send(rows.codes, device), numbers, network.own_outputs)
    first, row_losses = _first_target(network)
    labels = send(rows.target, device)
    weights = send(rows.weight, device).prod(dim=1)
    losses = []
    for share in SHARES:
        network.additive.share.fill_(share)
        losses.append((row_losses(first.blended(own, additive, numbers), labels) * weights).sum())
    network.additive.share.fill_(SHARES[int(torch.stack(losses).argmin())])


@torch.no_grad()
def recalibrate(network: Network, rows: Rows) -> None:
    """Move the bias to where the rows' loss is least."""
    batches = (slice(start, start + RECALIBRATED_AT_ONCE) for start in range(0, len(rows.codes), RECALIBRATED_AT_ONCE))
    outputs = torch.cat([score_rows(network, rows.codes[some], rows.numbers[some]) for some in batches])
    logits = outputs[:, :1].cpu().numpy()
    weights = rows.weight.prod(axis=1, dtype=np.float64)
    if not (weights.any() and np.isfinite(logits).all()):
        return
    weights /= weights.mean()

    def slope(shift: float) -> float:
        return weights @ network.task.derivatives(logits + shift, rows.target)[0][:, 0] + shift / PRIOR_DEVIATION**2

    own_share = 1 - float(network.additive.share) if network.additive else 1
    if slope(-LARGEST_SHIFT) < 0 < slope(LARGEST_SHIFT):
        network.bias[0] += brentq(slope, -LARGEST_SHIFT, LARGEST_SHIFT) / own_share


@torch.no_grad()
def shift_quantiles(network: Network, head: Head, rows: Rows) -> None:
    """Shift each quantile until its share of the rows' labels lies below it, as in split conformal prediction."""
    assert network.shifts is not None and isinstance(head.task, Quantiles)
    network.shifts[head.columns] = 0
    outputs = score_rows(network, rows.codes, rows.numbers)[:, head.columns].cpu().numpy()
    errors = head.task.standardise(rows.target)[:, None] - outputs
    if len(errors):
        shifts = [
            np.quantile(own, level, method="weibull") for own, level in zip(errors.T, head.task.levels, strict=True)
        ]
        network.shifts[head.columns] = network.shifts.new_tensor(shifts)


def shrinkage_of(network: Network, dataset: Dataset, best: float) -> Shrinkage | None:
    """A network's `needed_shrinkage`. The base rate knows nothing of offsets or of further targets."""
    if network.offsets is not None or network.schema.further:
        return None
    first, row_losses = _first_target(network)
    return needed_shrinkage(first, first.task, row_losses, dataset, best)


def _first_target(network: Network) -> tuple[Network, RowLoss]:
    first = network.for_target()
    return first, network.row_losses if first is network else first.task.losses


def needed_shrinkage(model: RowModel, target: Task, loss: RowLoss, dataset: Dataset, best: float) -> Shrinkage | None:
    """The shrinkage toward the base rate, or None if the model's validation loss, `best`, is no worse than that."""
    # Mapped pages count as the process's memory, so one shard is open at a time.
    shards = (dataset.records("train", i) for i in range(min(BASE_RATE_SHARDS, len(dataset.shards["train"]))))
    copies = [(records["target"].astype(np.float64), records["weight"].prod(axis=1)) for records in shards]
    train_labels, train_weights = map(np.concatenate, zip(*copies, strict=True))
    base = target.best_constant(train_labels, train_weights / target.mean_weight)

    def batches() -> Iterator[Batch]:
        return iter(BatchLoader(dataset, "valid", ROWS_AT_ONCE, most_rows=VALIDATION_ROWS))

    def total(outputs: Tensor, batch: Batch) -> float:
        """Sum the loss without the rows of a class that never trained, which say nothing of the model."""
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
