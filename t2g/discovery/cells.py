"""The cells of a cross that are common enough for codes of their own."""

from collections.abc import Iterator, Sequence

import numpy as np

from data_pipeline.dataset.folder import Dataset, Rows
from data_pipeline.dataset.schema import FIRST_VALUE, Schema
from t2g.crosses import View, keys_of_cells

COUNTED_ROWS = 4_000_000
"""Of a larger table, the first shards are counted. They are a random sample."""
MIN_COUNT = 2
MAX_CELLS = 500_000


def cell_keys(schema: Schema, views: Sequence[View], rows: Rows) -> np.ndarray:
    """(rows,) int64."""
    return keys_of_cells(schema, views, rows.codes, rows.numbers)


def common_cells(dataset: Dataset, crosses: Sequence[Sequence[View]]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each cross, its cells' keys in ascending order, and how many training rows each one has."""
    for views in crosses:
        keys = np.concatenate([cell_keys(dataset.schema, views, rows) for rows in _counted_shards(dataset)])
        cells, counts = np.unique(keys, return_counts=True)
        common = np.flatnonzero(counts >= MIN_COUNT)
        kept = np.sort(common[np.argsort(-counts[common], kind="stable")[:MAX_CELLS]])
        yield cells[kept], (counts[kept] * dataset.rows["train"] / len(keys)).astype(np.float32)


def code_counts(cell_counts: Sequence[np.ndarray]) -> np.ndarray:
    """From each cross's counts, what `Dataset.code_counts` is for the features."""
    padded = [np.pad(counts, (FIRST_VALUE, 0), constant_values=np.inf) for counts in cell_counts]
    return np.concatenate([np.empty(0), *padded]).astype(np.float32)


def _counted_shards(dataset: Dataset) -> Iterator[Rows]:
    counted = 0
    for index, shard in enumerate(dataset.shards["train"]):
        if counted < COUNTED_ROWS:
            yield dataset.map("train", index)
        counted += shard.rows
