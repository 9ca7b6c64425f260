"""Under `--negative-rate`, each validation sets the model's intercept from rows that were not sampled.

The loss's shift keeps the mean prediction right among the sampled rows. Among all rows that holds only for a model
whose logits have the right spread, and one that has stopped early, or has overfitted, can be off by a third.
"""

import numpy as np
import torch
from scipy.optimize import brentq
from scipy.special import expit

from data_pipeline.dataset.folder import Dataset, Rows
from data_pipeline.dataset.order import VALIDATION_ROWS
from t2g.nn.network import Network
from t2g.scoring import score_rows

POSITIVE_ROWS = 5000
"""So many give the mean label to about 1%."""
RECALIBRATED_AT_ONCE = 8192
PRIOR_DEVIATION = 0.3
"""Of the shift, so that a handful of positive rows moves the model little."""
LARGEST_SHIFT = 100


def calibration_rows(dataset: Dataset, seed: int) -> Rows:
    """Every worker scores all of these validation rows, so that all shift alike without a word between them.

    The last pass has none, and takes its own rows, most of which its sample has left out.
    """
    negatives, positives = dataset.schema.target.counts
    count = min(VALIDATION_ROWS, POSITIVE_ROWS * (negatives + positives) // max(1, positives))
    return dataset.sample("valid" if dataset.rows["valid"] else "train", count, seed)


@torch.no_grad()
def recalibrate(network: Network, rows: Rows) -> None:
    """Move the bias to where the rows' log loss is least."""
    batches = (slice(start, start + RECALIBRATED_AT_ONCE) for start in range(0, len(rows.codes), RECALIBRATED_AT_ONCE))
    outputs = torch.cat([score_rows(network, rows.codes[some], rows.numbers[some]) for some in batches])
    logits = outputs[:, 0].cpu().numpy()
    weights = rows.weight.prod(axis=1, dtype=np.float64)
    if not (weights.any() and np.isfinite(logits).all()):
        return
    weights /= weights.mean()

    def slope(shift: float) -> float:
        return (weights * (expit(logits + shift) - rows.target)).sum() + shift / PRIOR_DEVIATION**2

    own_share = 1 - float(network.additive.share) if network.additive else 1
    if slope(-LARGEST_SHIFT) < 0 < slope(LARGEST_SHIFT):
        network.bias.add_(brentq(slope, -LARGEST_SHIFT, LARGEST_SHIFT) / own_share)
