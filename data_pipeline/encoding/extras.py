"""What a row may have besides its features and its label: a weight, and a group."""

from hashlib import blake2b

import numpy as np
import polars as pl

from data_pipeline.core.errors import InputError
from data_pipeline.core.options import ReadOptions
from data_pipeline.core.randomness import bits
from data_pipeline.dataset.schema import MISSING_TEXT
from data_pipeline.encoding.values.notations import NUMBERS, read_values
from data_pipeline.encoding.values.respelling import without_zero_fraction
from data_pipeline.readers.cell_warnings import CellWarnings
from data_pipeline.readers.record_batch import RecordBatch

NO_GROUP = "so that row belongs to no group. Fill it in if the row should count in group_auc."


def encode_weights(batch: RecordBatch, name: str, spelling: str | None, options: ReadOptions) -> np.ndarray:
    """(rows,) float32. spelling: the column's decimal mark, if that is known."""
    weights = read_values(batch, name, NUMBERS, spelling, options.missing, options)
    is_unusable = ((weights < 0) | (weights > 1e30)).fill_null(True)
    if is_unusable.any():
        raise InputError(f"{batch.describe_cell(name, is_unusable)}, but a weight is a number from 0 to 1e30.")
    return batch.by_row(name, weights.to_numpy()).astype(np.float32)


def encode_groups(
    batch: RecordBatch, name: str, missing: tuple[str, ...], warnings: CellWarnings | None = None
) -> np.ndarray:
    """(rows,) int64: a hash of each row's value, the same in every file. A row without a value is a group alone."""
    text = without_zero_fraction(batch.text(name))
    is_missing = text.is_in(["", *MISSING_TEXT, *missing]).fill_null(True).to_numpy()
    if warnings is not None:
        warnings.add(batch, name, is_missing, NO_GROUP)
    text = text.fill_null("")
    distinct = text.unique()
    keys = text.replace_strict(distinct, pl.Series(text_keys(distinct.to_list()))).to_numpy()
    alone = bits(batch.rows, "no group").view(np.int64)
    return np.where(batch.by_row(name, is_missing), alone, batch.by_row(name, keys))


def text_keys(texts: list[str]) -> np.ndarray:
    """64-bit hashes, as int64. Polars's own hash changes between versions."""
    return np.frombuffer(b"".join(blake2b(text.encode(), digest_size=8).digest() for text in texts), "<i8")
