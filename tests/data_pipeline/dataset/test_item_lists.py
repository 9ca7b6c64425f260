"""The drawing of negative items."""

import numpy as np
import pytest
from scipy.stats import chisquare

from data_pipeline.dataset.catalogue import Lists, draw_negatives


@pytest.mark.parametrize("items", [5, 99, 104, 130])
def test_negatives_are_distinct_unseen_and_equally_likely(items):
    seen = Lists.of_sizes(np.full(3000, 3), np.tile([0, 2, 3], 3000))
    drawn = draw_negatives(seen, items, np.arange(3000), "key").values.reshape(3000, min(99, items - 3))
    counts = np.bincount(drawn.ravel())
    assert (np.diff(np.sort(drawn)) > 0).all() and np.flatnonzero(counts).tolist() == [1, *range(4, items)]
    assert chisquare(counts[counts > 0]).pvalue > 0.01
