"""Dictionary encoding changes no cell."""

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

from data_pipeline.readers.formats.columnar import batches_in_memory
from data_pipeline.readers.record_batch import dictionary_encode


@pytest.mark.parametrize("values", [["a", None, "", "a", None], [None, None], [1.5, None, 1.5], ["a", "b", "a"]])
def test_a_column_that_holds_each_value_once_gives_back_the_same_cells(values):
    column = pl.Series(values, dtype=pl.Float64 if 1.5 in values else pl.String)
    entries, places = dictionary_encode(column.to_arrow(compat_level=pl.CompatLevel.newest()))
    assert len(entries) == len(set(values)) and pl.Series(entries).gather(places).to_list() == values


@pytest.mark.parametrize(
    ("kind", "cells"),
    [
        *((kind, {" a": "a", "a": "a", "": None}) for kind in (pa.string(), pa.large_string(), pa.string_view())),
        (pa.int8(), {-3: "-3", 0: "0"}),
        (pa.uint64(), {2**64 - 1: "18446744073709551615"}),
        (pa.date32(), {0: "1970-01-01", 31: "1970-02-01"}),
        (pa.timestamp("ms"), {1500: "1970-01-01 00:00:01.500"}),
    ],
)
def test_a_typed_column_whose_values_repeat_has_each_as_text_once(kind, cells):
    choices = [*cells, None]
    values = [choices[i] for i in np.random.default_rng(0).integers(len(choices), size=5000)]
    (batch,) = batches_in_memory([pa.chunked_array([values[:100], values[100:]], kind)], ["x"])
    assert len(batch.columns["x"]) == len(choices)
    assert batch.row_text("x").to_list() == [cells.get(value) for value in values]
