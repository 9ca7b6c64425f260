"""Values are found in a vocabulary as a dict would find them."""

import numpy as np
import polars as pl
import pytest

from data_pipeline.encoding.values.vocabulary import Lookup


def test_a_lookup_tells_apart_texts_that_share_their_first_hash(monkeypatch):
    monkeypatch.setattr(
        "data_pipeline.encoding.values.vocabulary._hashes",
        lambda x: (x.str.len_bytes().fill_null(1).to_numpy().astype("u8"), x.hash().to_numpy()),
    )
    found = Lookup(pl.Series(["b", "a", "ccc", "c"]))(pl.Series(["c", None, "a", "d", "ccc", "dddd", "b", "c"]))
    assert found.tolist() == [3, -1, 1, -1, 2, -1, 0, 3]


@pytest.mark.parametrize("size", [0, 1, 2, 1000])
def test_a_lookup_finds_what_a_dict_does(size):
    known, values = np.random.default_rng(size).permutation(2 * size)[:size] * 1.0, [-0.0, None, *range(-5, 3000)]
    places = {value: i for i, value in enumerate(known)}
    assert Lookup(pl.Series(known))(pl.Series(values, dtype=pl.Float64)).tolist() == [places.get(x, -1) for x in values]


@pytest.mark.parametrize("seed", range(3))
def test_a_lookup_finds_the_texts_that_a_dict_does(seed):
    random = np.random.default_rng(seed)
    texts = ["".join(random.choice([*"ab\0é"], random.integers(20))) for _ in range(3000)]
    places = {text: i for i, text in enumerate(dict.fromkeys(texts[::2]))}
    found = Lookup(pl.Series(list(places)))(pl.Series([None, *texts]))
    assert found.tolist() == [-1, *(places.get(text, -1) for text in texts)]
