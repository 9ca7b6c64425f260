"""The fast parser reads what a plain split of the text does, and what Polars does."""

import numpy as np
import polars as pl
import pytest

from data_pipeline.readers.plain_fields import parse_plain


@pytest.mark.parametrize("seed", range(40))
def test_fields_read_as_keys_are_those_of_a_plain_split_and_of_polars(seed):
    random = np.random.default_rng(seed)
    letters = [*"0a -:\x0b", *"é\U0010ffff" * (seed % 2)]
    sizes = random.choice([1, 2, 5, 9, 10, 14, 90], random.integers(2, 7))
    count = 3000 if seed < 4 else int(random.integers(4, 40))
    rows = [["".join(random.choice(letters, random.integers(size))) for size in sizes] for _ in range(count)]
    data = "".join(";".join(row) + "\n" for row in rows).encode()
    by_polars = pl.read_csv(data, has_header=False, separator=";", infer_schema=False)

    block = parse_plain(data, ";", np.arange(count), len(sizes))
    for i, fields in enumerate(zip(*rows, strict=True)):
        entries = block.columns[str(i)]
        entries.to_arrow(compat_level=pl.CompatLevel.newest()).validate(full=True)
        if max(len(field.encode()) for field in fields) <= 8:
            assert entries.is_unique().all()
            entries = entries.gather(block.indices[str(i)])
        assert entries.to_list() == [field or None for field in fields]
        assert entries.equals(by_polars[:, i])


@pytest.mark.parametrize(
    ("more", "lines"),
    [(b"1;2\n1;2;3;4\n", 2), (b"\n", 1), (b"1;2;3", 1), (b"1", 0), (b"", 1), (b"", -1), (b'1;"2";3\n', 1)],
)
def test_a_block_with_a_ragged_or_quoted_row_is_left_to_another_parser(more, lines):
    assert parse_plain(b"1;2;3\n" * 30 + more, ";", np.arange(30 + lines), 3) is None
