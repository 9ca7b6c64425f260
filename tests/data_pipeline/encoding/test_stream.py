"""New rows get the codes that they had in preparation, from a file and from memory."""

import numpy as np
import pyarrow.csv as pcsv
import pytest

from data_pipeline import InputError
from data_pipeline.encoding.encoder import Encoder
from data_pipeline.encoding.stream import encode_columns, encode_source
from data_pipeline.options import ReadOptions
from tests.tables import all_rows


@pytest.fixture(scope="module")
def encoder(mixed_dataset):
    return Encoder.load(mixed_dataset.folder)


def test_a_file_and_columns_in_memory_are_encoded_as_the_dataset_was(mixed_csv, mixed_dataset, encoder):
    expected = all_rows(mixed_dataset)
    (batch,) = encode_source(encoder, [mixed_csv], ReadOptions(), "", keep=["tier"], with_labels=True)
    np.testing.assert_array_equal(batch.target, expected.target)
    assert set(batch.cells.row_text("tier")) == {"low", "mid", "top"}
    in_memory = encode_columns(encoder, pcsv.read_csv(mixed_csv).select(encoder.schema.columns).columns)
    for codes, numbers in ((batch.codes, batch.numbers), in_memory):
        np.testing.assert_array_equal(codes, expected.codes)
        np.testing.assert_array_equal(numbers, expected.numbers)


def test_a_missing_column_is_an_error_before_any_row_is_asked_for(mixed_csv, encoder):
    with pytest.raises(InputError, match="no column 'tire'"):
        encode_source(encoder, [mixed_csv], ReadOptions(), "", keep=["tire"])


@pytest.mark.parametrize("cores", [1, 16])
def test_batches_that_are_encoded_at_once_keep_their_order(mixed_csv, mixed_dataset, encoder, monkeypatch, cores):
    monkeypatch.setattr("pyarrow.cpu_count", lambda: cores)
    monkeypatch.setattr("data_pipeline.readers.text.BLOCK_CHARACTERS", 2000)
    batches = list(encode_source(encoder, [mixed_csv], ReadOptions(), "", with_labels=True))
    expected = all_rows(mixed_dataset)
    assert len(batches) > 8
    for name in ("codes", "numbers", "target"):
        np.testing.assert_array_equal(np.concatenate([getattr(x, name) for x in batches]), getattr(expected, name))
