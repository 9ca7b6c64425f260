"""Intervals of scores, by the delete-a-group jackknife: how a score moves without each random block of rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import expit, logit, stdtrit

CONFIDENCE = 0.95
MIN_BLOCKS = 5
SHARES = ("auc", "accuracy", "coverage", "hr@10", "ndcg@10")
"""The endings of the metrics that lie between 0 and 1. Their intervals are taken on the scale of log-odds."""
SIZES = ("logloss", "rmse", "mae", "deviance", "entropy", "calibration")
"""Those of the metrics that are positive and skewed, which take the scale of logarithms."""


def margin(without_block: Sequence[float] | np.ndarray, confidence: float) -> float:
    """Half of the interval's width, or NaN if there are too few blocks."""
    degrees = len(without_block) - 1
    if len(without_block) < MIN_BLOCKS:
        return np.nan
    return float(stdtrit(degrees, (1 + confidence) / 2) * np.sqrt(degrees * np.var(without_block)))


def score_intervals(scores: Mapping[str, Any], without_block: Sequence[Mapping[str, Any]]) -> dict[str, list[float]]:
    """The low and the high end for each metric that has an interval."""
    intervals = {}
    for name in without_block[0] if without_block else ():
        values = np.array([each[name] for each in (scores, *without_block)], float)
        scale: Any = (np.positive, np.positive)
        if name.endswith(SHARES):
            scale = (logit, expit)
        elif name.endswith(SIZES):
            scale = (np.log, np.exp)
        stretch, restore = scale
        with np.errstate(all="ignore"):
            ends = stretch(values[0]) + margin(stretch(values[1:]), CONFIDENCE) * np.array([-1, 1])
        if np.isfinite(ends).all():
            intervals[name] = restore(ends).tolist()
    return intervals
