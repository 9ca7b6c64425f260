"""Counts are exact, however they are spilled."""

from collections import Counter

import numpy as np
import polars as pl
import pytest

from data_pipeline.preparation import counting


@pytest.mark.parametrize("seed", range(3))
def test_counts_spilled_to_disk_equal_a_counter(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(counting, "HELD_ENTRIES", 300)
    random, truth = np.random.default_rng(seed), [Counter(), Counter()]
    counter = counting.ValueCounter(tmp_path, "counts", tasks=5)
    for turn in range(10):
        values = random.zipf(1.2, 500).astype(str)
        counter.add(turn % 2, *map(pl.Series, np.unique(values, return_counts=True)))
        truth[turn % 2].update(values)
    expected = [
        (feature, value, count)
        for feature in (0, 1)
        for value, count in sorted(truth[feature].items(), key=lambda item: (-item[1], item[0]))[:40]
        if count >= 3
    ]
    spilled = counter.finish()
    partitions = [[where for key, where in spilled if key == wanted] for wanted in range(5)]
    assert max(map(len, partitions)) > 1
    totals = (counting.total_partition(tmp_path, partition, 3) for partition in partitions)
    assert counting.commonest(totals, 40).rows() == expected
