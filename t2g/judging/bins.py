"""Bins of logits, in which rows are counted for the metrics that depend on their order."""

import torch
from torch import Tensor

BINS = 1 << 18
BIN_LIMIT = 8.0
"""Bins divide asinh(logit) evenly from -8 to 8. They are 6e-5 wide near 0, and distinct up to logits of 1,490."""


def logit_bins(logits: Tensor) -> Tensor:
    places = (logits.nan_to_num().asinh() / BIN_LIMIT + 1) * (BINS / 2)
    return places.clamp(0, BINS - 1).long()


def lowest_logits(bins: Tensor) -> Tensor:
    """Where each of these bins begins."""
    return torch.sinh((bins.double() / (BINS / 2) - 1) * BIN_LIMIT)
