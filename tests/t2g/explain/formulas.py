"""Models given as formulas of five numbers, so that the right answers are known."""

from types import SimpleNamespace

import numpy as np
import torch

from data_pipeline.dataset.records import Rows
from data_pipeline.dataset.schema import FIRST_VALUE, Feature, Scale, Schema, Target
from t2g.explain.pair_ranking import rank_pairs
from t2g.explain.probe import Probe

TARGETS = {"regression": Target("y", "regression"), "binary": Target("y", "binary", ("0", "1"), (1, 1))}
BINS = 32


class Formula(SimpleNamespace):
    def __call__(self, codes, numbers):
        return torch.from_numpy(self.function(numbers.numpy().T.astype(float))[:, None])


def labels_of(signal, task, noise, random):
    if task == "regression":
        return signal + noise * random.normal(size=len(signal))
    return (signal > random.logistic(size=len(signal))).astype(float)


def ranking_of(model, x, y, task="regression", groups=None, crossed=()):
    """x: (columns, rows). The first half of the rows measure, and the second confirm."""
    features = tuple(Feature(name, name, "number", buckets=BINS, scale=Scale()) for name in "abcde"[: len(x)])
    network = Formula(
        function=model,
        schema=Schema(features, TARGETS[task]),
        bias=torch.zeros(1),
        nodes=len(x),
        width=8,
        options=SimpleNamespace(settle_steps=0),
        crossed=crossed,
        feature_graph=lambda: None,
    )
    codes = [FIRST_VALUE + np.searchsorted(np.quantile(own, np.arange(1, BINS) / BINS), own) for own in x]
    rows = Rows(np.column_stack(codes), x.T.astype(np.float32), y, np.arange(len(y)), x.T[:, :0])
    measuring, confirming = np.split(rows.row, 2)
    groups = groups.take(confirming) if groups else None
    return rank_pairs(Probe(network), rows.take(measuring), rows.take(confirming), 0.01, groups)


def those(ranking, key="confirmed"):
    return {pair["left"] + pair["right"] for pair in ranking.pairs if pair[key]}
