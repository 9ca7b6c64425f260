"""The fast parser reads what a plain split of the text does."""

import numpy as np
import pytest

from data_pipeline.readers import short_fields


@pytest.mark.parametrize("seed", range(4))
def test_short_fields_read_as_integers_are_the_fields_of_a_plain_split(seed):
    random, letters, count = np.random.default_rng(seed), [*"0a -:\x0b", *"é" * (seed % 2)], 3000
    rows = [["".join(random.choice(letters, random.integers(size))) for size in (2, 5, 20, 9, 3)] for _ in range(count)]
    data = "".join(";".join(row) + "\n" for row in rows).encode()
    found, columns = short_fields.short_columns(data, ";", count, 5), list(zip(*rows, strict=True))
    assert list(found) == [i for i, column in enumerate(columns) if max(len(x.encode()) for x in column) <= 8]
    for i, (values, places) in found.items():
        assert values.is_unique().all() and values.gather(places).to_list() == [x or None for x in columns[i]]
    for more, lines in ((b"1;2;3;4\n1;2;3;4;5;6\n", 2), (b"\n", 1), (b"1;2;3;4;5", 1), (b"", 1), (b"", -1)):
        assert short_fields.short_columns(data + more, ";", count + lines, 5) is None
