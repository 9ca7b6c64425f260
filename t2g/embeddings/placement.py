"""Which store holds a run's embedding table, and which hot rows of a sharded one every worker keeps."""

import numpy as np

from data_pipeline.dataset.schema import Schema

LARGEST_REPLICATED_BYTES = 1 << 30
MAX_REPLICAS = 4
"""More replicas than this move more bytes in a step than a sharded table does. See docs/benchmarks.md."""
SMALL_COLUMN = 64


def choose_embeddings(asked: str, rows: int, width: int, world_size: int, shares_memory: bool) -> tuple[str, str]:
    """Choose 'replicated' or 'sharded', and say why. asked: as `--embeddings`. rows, width: of the table.

    shares_memory: whether the workers are CPU processes of one machine, which read each other's messages in place.
    """
    table_bytes = 4 * rows * (width + 2)
    size = f"its {rows:,} rows take {table_bytes / 1e6:,.0f} MB"
    if world_size == 1:
        return "replicated", "there is one worker"
    if asked != "auto":
        return asked, f"--embeddings says so, and {size}"
    if table_bytes > LARGEST_REPLICATED_BYTES:
        return "sharded", size
    if world_size > MAX_REPLICAS and not shares_memory:
        return "sharded", f"{world_size} workers then exchange less"
    return "replicated", f"{size}, and the workers are few or share their memory"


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
