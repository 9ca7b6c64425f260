"""Values are found in a vocabulary as a dict would find them."""

import numpy as np
import polars as pl
import pytest

from data_pipeline.encoding.values.vocabulary import Lookup


def test_a_lookup_tells_apart_texts_that_share_a_hash(monkeypatch):
    monkeypatch.setattr(
        "data_pipeline.encoding.values.vocabulary._keys",
        lambda x: x.str.len_bytes().fill_null(1).to_numpy().astype("u8"),
    )
    found = Lookup(pl.Series(["b", "a", "ccc", "c"]))(pl.Series(["c", None, "a", "d", "ccc", "dddd", "b", "c"]))
    assert found.tolist() == [3, -1, 1, -1, 2, -1, 0, 3]


@pytest.mark.parametrize("size", [0, 1, 2, 1000])
def test_a_lookup_finds_what_a_dict_does(size):
    known, values = np.random.default_rng(size).permutation(2 * size)[:size] * 1.0, [-0.0, None, *range(-5, 3000)]
    places = {value: i for i, value in enumerate(known)}
    assert Lookup(pl.Series(known))(pl.Series(values, dtype=pl.Float64)).tolist() == [places.get(x, -1) for x in values]
