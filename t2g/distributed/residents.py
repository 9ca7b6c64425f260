"""Which rows of a sharded table every worker keeps a copy of."""

import numpy as np

from data_pipeline.dataset.schema import Schema

SMALL_COLUMN = 64


def common_rows(schema: Schema, counts: np.ndarray, rows: int, own_rows: int) -> np.ndarray:
    """The small columns, and the rows that a worker expects in each step. For those an all-reduce moves fewer bytes.

    schema: with the crosses. counts: as `Dataset.code_counts`, among so many training `rows`.
    """
    least = rows / own_rows
    resident = []
    start = 0
    for feature in schema.features:
        own_counts = counts[start : start + feature.codes]
        is_common = (own_counts >= least) | (feature.codes <= SMALL_COLUMN)
        # Codes that values share have no counts. Buckets are about equally common, so each of many is rare.
        end = feature.codes - feature.length
        if feature.buckets > max(SMALL_COLUMN, own_rows):
            is_common[end - feature.buckets : end] = False
        resident.append(start + np.flatnonzero(is_common))
        start += feature.codes
    return np.concatenate(resident)
