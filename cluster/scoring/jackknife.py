"""A table's scores with each random block of its rows left out in turn, which is what a jackknife takes."""

from collections.abc import Collection, Iterable
from contextlib import closing
from functools import reduce
from hashlib import sha256
from operator import add

import numpy as np
import torch

from cluster.scoring.rows import ScoredRows
from cluster.scoring.trained import Resampled
from data_pipeline.dataset.schema import Target
from data_pipeline.randomness import bits
from t2g.metrics.definitions import GROUPS, WEIGHTS, compute_metrics
from t2g.metrics.group_auc import BLOCKS, GroupAuc, block_of
from t2g.metrics.scores import Scores, plain_scores
from t2g.metrics.totals import Totals


def resample(batches: Iterable[ScoredRows], target: Target, extras: Collection[str]) -> Resampled:
    """batches: with the columns `label`, and any of `row`, `weight` and `group`. A group stays within one block."""
    blocks = [Scores(target, extras=set(extras) - {GROUPS}, sync_on_compute=False) for _ in range(BLOCKS)]
    digests = {"label": sha256(), "row": sha256()}
    rows = 0
    with closing(GroupAuc()) as group_auc:
        for outputs, columns in batches:
            outputs = outputs.cpu()
            labels = columns["label"]
            weights = columns["weight"].double() if WEIGHTS in extras else torch.ones_like(labels)
            keys = columns["group"].numpy() if GROUPS in extras else bits(rows + np.arange(len(labels)), "block")
            rows += len(labels)
            for name in digests.keys() & columns.keys():
                digests[name].update(np.asarray(columns[name]).tobytes())
            if GROUPS in extras:
                group_auc.add(keys, outputs[:, 0].numpy(), labels.numpy(), weights.numpy())
            row_blocks = torch.from_numpy(block_of(keys))
            for number, block in enumerate(blocks):
                is_own = row_blocks == number
                block.update(outputs[is_own], labels[is_own], weights[is_own])
        of_groups = torch.from_numpy(group_auc.totals())

    totals = [block.totals(own) for block, own in zip(blocks, of_groups, strict=True) if block.rows]
    once, weighted = (reduce(add, each) for each in zip(*totals, strict=True))

    def scores(once: Totals, weighted: Totals) -> dict[str, float | None]:
        return plain_scores(compute_metrics(target.task, once, weighted, extras))

    without_block = [scores(once - own_once, weighted - own_weighted) for own_once, own_weighted in totals]
    return Resampled(
        scores(once, weighted), without_block, rows, "".join(each.hexdigest() for each in digests.values())
    )
