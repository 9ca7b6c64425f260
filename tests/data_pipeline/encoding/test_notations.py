"""The quick readings of numbers and times agree with Python's."""

from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest

from data_pipeline.encoding.values.notations import DATES, NUMBERS


@pytest.mark.parametrize("seed", range(3))
def test_typed_times_are_read_to_the_millisecond(seed):
    random = np.random.default_rng(seed)
    start = datetime(1900, 1, 1)
    moments = [start + timedelta(microseconds=int(count)) for count in random.integers(5 * 10**15, size=300)]
    nine_digits = [moment.isoformat(random.choice([" ", "T"]), "microseconds") + "999" for moment in moments]
    texts = [text[: random.choice([10, 19, 21, 23, 26, 29])] for text in nine_digits]
    since_1970 = [datetime.fromisoformat(text).replace(tzinfo=UTC) - datetime.fromtimestamp(0, UTC) for text in texts]
    seconds, _ = DATES.parse(pl.Series([None, *texts]))
    assert (seconds * 1000).round().to_list() == [None, *(each // timedelta(milliseconds=1) for each in since_1970)]


def test_an_impossible_date_leaves_the_others_readable():
    seconds, _ = DATES.parse(pl.Series(["1970-01-02 00:00:01", "2023-02-30 00:00:00"]))
    assert seconds.to_list() == [86_401, None]


@pytest.mark.parametrize(
    ("text", "with_comma"), [("1.25", None), ("1.2500", None), ("1.250", 1250), ("1.250e1", 12500)]
)
def test_a_point_separates_thousands_only_before_three_digits(text, with_comma):
    first, second = NUMBERS.parse(pl.Series([text, "7", None, "1e3"]))
    assert first.to_list() == [float(text), 7, None, 1000]
    assert second.to_list() == [with_comma, 7, None, 1000]
