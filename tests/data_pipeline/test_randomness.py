"""Random numbers as pure functions of integers."""

import numpy as np
import pytest

from data_pipeline.randomness import permute, uniform


@pytest.mark.parametrize("size", [1, 2, 3, 17, 256, 257, 10_007])
def test_permute_is_a_permutation(size):
    assert sorted(permute(np.arange(size), size, 1, "key")) == list(range(size))


def test_uniform_numbers_are_even_and_keys_independent():
    first, second = (uniform(np.arange(100_000), seed) for seed in (0, 1))
    assert np.abs(np.sort(first) - np.linspace(0, 1, len(first))).max() < 0.006
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.015 and abs(np.corrcoef(first[1:], first[:-1])[0, 1]) < 0.015
