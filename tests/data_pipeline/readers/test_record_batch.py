"""Dictionary encoding changes no cell."""

import polars as pl
import pytest

from data_pipeline.readers.record_batch import dictionary_encode


@pytest.mark.parametrize("values", [["a", None, "", "a", None], [None, None], [1.5, None, 1.5], ["a", "b", "a"]])
def test_a_column_that_holds_each_value_once_gives_back_the_same_cells(values):
    column = pl.Series(values, dtype=pl.Float64 if 1.5 in values else pl.String)
    entries, places = dictionary_encode(column.to_arrow(compat_level=pl.CompatLevel.newest()))
    assert len(entries) == len(set(values)) and pl.Series(entries).gather(places).to_list() == values
