"""Deal rows to the splits, and write each split's shards."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from data_pipeline.dataset.folder import SPLITS, Shard
from data_pipeline.dataset.records import RECORDS, as_column, rows_by_key, taken
from data_pipeline.dataset.schema import Schema
from data_pipeline.options import PrepareOptions
from data_pipeline.randomness import permute
from data_pipeline.storage.atomic import replacing
from data_pipeline.storage.cache import checksum
from data_pipeline.storage.spills import SpillWriter

TRAIN = 0
VALID = 1
TEST = 2
UNUSED = 3
"""The rows after the validation period of a backtest's fold, up to the test rows."""
SHARD_BYTES = 1 << 26
SplitRecords = Iterator[tuple[np.ndarray, np.ndarray]]
"""Batches of each row's split and its record."""


def split_shares(options: PrepareOptions) -> np.ndarray:
    """The share of the main source that each split takes: none where it has files of its own."""
    fractions = np.array(options.fractions) * [1, not options.valid, not options.test]
    return fractions / fractions.sum()


def random_splits(
    strata: np.ndarray, stratum_rows: Sequence[int], rows_before: Sequence[int], options: PrepareOptions
) -> np.ndarray:
    """Each row's split. A seeded permutation of each stratum is cut at the shares, so sizes are exact.

    stratum_rows: all rows of each stratum. rows_before: those that precede these.
    """
    shares = split_shares(options)
    held_out = np.floor(np.outer(stratum_rows, shares[VALID:]) + 0.5).astype(np.int64)
    # A split that rounding has left empty gets one row of the largest stratum.
    held_out[np.argmax(stratum_rows)] += (held_out.sum(axis=0) == 0) & (shares[VALID:] > 0)
    test_starts = np.array(stratum_rows) - held_out[:, 1]
    cuts = np.stack([test_starts - held_out[:, 0], test_starts], axis=1)
    splits = np.empty(len(strata), dtype=np.int64)
    for stratum, rows in rows_by_key(strata):
        ordinals = rows_before[stratum] + np.arange(len(rows))
        positions = permute(ordinals, stratum_rows[stratum], options.seed, "split", stratum)
        splits[rows] = np.searchsorted(cuts[stratum], positions, side="right")
        if options.fold:  # all but the test rows are dealt out to the folds in turn, one stratum after the other
            own_fold, folds, draw = options.fold
            is_folded = splits[rows] != TEST
            turns = permute(positions[is_folded], int(test_starts[stratum]), options.seed, "fold", draw, stratum)
            splits[rows[is_folded]] = np.where(
                (int(test_starts[:stratum].sum()) + turns) % folds == own_fold, VALID, TRAIN
            )
    return splits


def cut_moments(sample: np.ndarray, shares: np.ndarray) -> list[float]:
    """The moments at which each part but the first starts. Rows of one moment stay together, in one part.

    Groups and copies are split in this way too, each at a random moment. A part may be empty if moments are too few.
    """
    moments, counts = np.unique(sample, return_counts=True)
    share_before = (np.cumsum(counts) - counts) / len(sample)
    starts = np.append(moments, np.inf)
    end = len(moments)
    cuts: list[float] = []
    for part in range(len(shares) - 1, 0, -1):
        if shares[part] > 0 and end > 1:
            nearest = int(np.abs(share_before - shares[:part].sum()).argmin())
            earliest = int(np.count_nonzero(shares[:part]))  # each part before it needs a moment
            end = min(max(nearest, earliest), end - 1)
        cuts.insert(0, float(starts[end]))
    return cuts


def scatter(
    writer: SpillWriter, batches: SplitRecords, totals: list[int], rows_before: list[int], schema: Schema, seed: int
) -> None:
    """Spill records with their positions in their shards. A shard's key is its number times 3, plus its split.

    totals: the rows of each split. rows_before: those of them that precede these.
    """
    row_bytes = 24 + 8 * bool(schema.target.group) + 4 * (len(schema.feature_of) + len(schema.numeric))
    rows_before = list(rows_before)
    held = defaultdict[int, list[pa.Table]](list)
    held_bytes = 0
    for splits, records in batches:
        for split, rows in rows_by_key(splits):
            in_split = rows_before[split] + np.arange(len(rows))
            rows_before[split] += len(rows)
            if split != TEST:  # test rows keep the order of the source
                in_split = permute(in_split, totals[split], seed, "shuffle", SPLITS[split])
            shard_count = -(-totals[split] * row_bytes // SHARD_BYTES)
            shard_rows = -(-totals[split] // shard_count)
            shards, positions = np.divmod(in_split, shard_rows)
            for shard, own in rows_by_key(shards):
                part = {RECORDS: as_column(taken(records, rows[own])), "position": positions[own].astype(np.int32)}
                held[shard * len(SPLITS) + split].append(pa.table(part))
        held_bytes += records.nbytes
        if held_bytes > SHARD_BYTES // 2:
            writer.write((key, pa.concat_tables(parts)) for key, parts in held.items())
            held.clear()
            held_bytes = 0
    writer.write((key, pa.concat_tables(parts)) for key, parts in held.items())


def write_shard(out: Path, split: str, number: int, table: pa.Table) -> Shard:
    name = f"{split}-{number:05}.arrow"
    with replacing(out / name) as partial:
        with pa.OSFile(os.fsencode(partial), "wb") as file, pa.ipc.new_file(file, table.schema) as writer:
            writer.write_table(table)
        return Shard(name, table.num_rows, partial.stat().st_size, checksum(partial))
