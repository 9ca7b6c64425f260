"""Exact counts of values, in memory that does not grow with the rows."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import polars as pl

from data_pipeline.storage.spills import ByteRange, SpillWriter, read_spilled

HELD_ENTRIES = 1 << 21
PARTITIONS = 64
COLUMNS = pl.Schema({"feature": pl.Int32, "value": pl.String, "count": pl.Int64})


class ValueCounter:
    """Spills counts to disk by the hash of the value, so that each partition can be totalled alone."""

    def __init__(self, folder: Path, name: str) -> None:
        self.writer = SpillWriter(folder, name, "lz4")
        self.held = [COLUMNS.to_frame()]
        self.entries = 0

    def add(self, feature: int, values: pl.Series, counts: np.ndarray) -> None:
        """Count some values of a feature. They are text, and may repeat."""
        self.held.append(
            pl.DataFrame({"feature": np.full(len(counts), feature, np.int32), "value": values, "count": counts})
        )
        self.entries += len(counts)
        if self.entries > HELD_ENTRIES:
            self._spill()

    def finish(self) -> list[tuple[int, ByteRange]]:
        """Each partition's number, with a byte range that holds some of its counts."""
        self._spill()
        return self.writer.written

    def _spill(self) -> None:
        keyed = pl.concat(self.held).with_columns(partition=pl.col("value").hash() % PARTITIONS)
        partitions = keyed.partition_by("partition", as_dict=True, include_key=False)
        # As views, each partition's strings would carry the buffers of all.
        self.writer.write(
            (key, frame.to_arrow(compat_level=pl.CompatLevel.oldest())) for (key,), frame in partitions.items()
        )
        self.held = [COLUMNS.to_frame()]
        self.entries = 0


def total_partition(folder: Path, ranges: Iterable[ByteRange], least: int) -> pl.DataFrame:
    """The values of one partition that were seen `least` times."""
    frames = [COLUMNS.to_frame()]
    entries = 0
    for table in read_spilled(folder, ranges):
        frames.append(pl.DataFrame(table))
        entries += table.num_rows
        if entries > HELD_ENTRIES:
            frames = [_total(frames)]
            entries = 0
    return _total(frames).filter(pl.col("count") >= least)


def commonest(totals: Iterable[pl.DataFrame], most: int) -> pl.DataFrame:
    """Keep each feature's `most` commonest values, commonest first."""
    kept = COLUMNS.to_frame()
    pruned = 0
    for frame in totals:
        kept = pl.concat([kept, frame])
        if kept.height > pruned + HELD_ENTRIES:
            kept = _pruned(kept, most)
            pruned = kept.height
    return _pruned(kept, most)


def _total(frames: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(frames).group_by("feature", "value").agg(pl.col("count").sum())


def _pruned(counts: pl.DataFrame, most: int) -> pl.DataFrame:
    ranked = counts.sort("feature", "count", "value", descending=[False, True, False])
    return ranked.filter(pl.int_range(pl.len()).over("feature") < most)
