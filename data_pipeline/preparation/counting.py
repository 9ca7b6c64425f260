"""Exact counts of values, in memory that does not grow with the rows."""

from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa

from data_pipeline.readers.record_batch import narrow_arrow
from data_pipeline.storage.spills import ByteRange, SpillWriter, read_spilled

HELD_ENTRIES = 1 << 21
MAX_PARTITIONS = 64
COLUMNS = pl.Schema({"feature": pl.Int32, "value": pl.String, "count": pl.Int64})


class ValueCounter:
    """Spills counts to disk by the hash of the value, so that each partition can be totalled alone."""

    def __init__(self, folder: Path, name: str, tasks: int) -> None:
        """With a partition for each of the `tasks` that count, a partition is about as large as one task's counts."""
        self.writer = SpillWriter(folder, name)
        self.partitions = min(tasks, MAX_PARTITIONS)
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
        held = pl.concat(self.held, rechunk=True)
        keys = (held["value"].hash().to_numpy() % self.partitions).astype(np.uint8)  # which sorts by radix
        table = as_spilled(held[np.argsort(keys, kind="stable")])
        sizes = np.bincount(keys, minlength=self.partitions).tolist()
        self.writer.write(enumerate(map(table.slice, accumulate(sizes, initial=0), sizes)))
        self.held = [COLUMNS.to_frame()]
        self.entries = 0


def as_spilled(counts: pl.DataFrame) -> pa.Table:
    """Counts in the narrowest types that hold them."""
    return pa.table({column.name: narrow_arrow(column.shrink_dtype()) for column in counts})


def read_counts(folder: Path, ranges: Iterable[ByteRange]) -> Iterator[pl.DataFrame]:
    for table in read_spilled(folder, ranges):
        yield pl.DataFrame({name: pl.Series(table[name]).cast(kind) for name, kind in COLUMNS.items()})


def total_partition(folder: Path, ranges: Iterable[ByteRange], least: int) -> pl.DataFrame:
    """The values of one partition that were seen `least` times."""
    return _total(_gathered(read_counts(folder, ranges), lambda counts: _total(counts, 1)), least)


def commonest(totals: Iterable[pl.DataFrame], most: int) -> pl.DataFrame:
    """Keep each feature's `most` commonest values, commonest first."""
    return _pruned(_gathered(totals, lambda counts: _pruned(counts, most)), most)


def _gathered(frames: Iterable[pl.DataFrame], shrink: Callable[[pl.DataFrame], pl.DataFrame]) -> pl.DataFrame:
    """Join the frames, and shrink them whenever they have grown by HELD_ENTRIES."""
    held = COLUMNS.to_frame()
    shrunk_height = 0
    for frame in frames:
        held = held.vstack(frame)
        if held.height > shrunk_height + HELD_ENTRIES:
            held = shrink(held)
            shrunk_height = held.height
    return held.rechunk()


def _total(counts: pl.DataFrame, least: int) -> pl.DataFrame:
    """Most values are rare. A sum by hash is never too low, so it rules those out before the slower exact sum."""
    slots = (counts["value"].hash(1).to_numpy() >> (64 - counts.height.bit_length())).view(np.int64)
    may_pass = np.bincount(slots, counts["count"].to_numpy()).take(slots) >= least
    totals = counts.filter(may_pass).lazy().group_by("feature", "value").sum()
    return totals.filter(pl.col("count") >= least).collect(engine="streaming")


def _pruned(counts: pl.DataFrame, most: int) -> pl.DataFrame:
    ranked = counts.sort("feature", "count", "value", descending=[False, True, False])
    return ranked.filter(pl.int_range(pl.len()).over("feature") < most)
