"""Exact counts of values, in memory that does not grow with the rows."""

from collections.abc import Iterator
from pathlib import Path

import polars as pl

HELD_ENTRIES = 1 << 21
PARTITIONS = 64
COLUMNS = pl.Schema({"feature": pl.Int32, "value": pl.String, "count": pl.Int64})


class ValueCounter:
    """Spills counts to disk by the hash of the value, so that each part can be totalled alone."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.held = [COLUMNS.to_frame()]
        self.entries = self.spills = 0

    def add(self, feature: int, values: pl.Series) -> None:
        counts = values.drop_nulls().alias("value").value_counts()
        self.held.append(counts.select(pl.lit(feature).alias("feature"), "value", "count").cast(COLUMNS))
        self.entries += counts.height
        if self.entries > HELD_ENTRIES:
            self._spill()

    def frequent(self, least: int, most: int) -> pl.DataFrame:
        """For each feature, the `most` commonest values among those seen `least` times, commonest first."""
        kept = COLUMNS.to_frame()
        pruned = 0
        for totals in self._totals():
            kept = pl.concat([kept, totals.filter(pl.col("count") >= least)])
            if kept.height > pruned + HELD_ENTRIES:
                kept = _commonest(kept, most)
                pruned = kept.height
        return _commonest(kept, most)

    def _spill(self) -> None:
        parts = pl.concat(self.held).with_columns(part=pl.col("value").hash() % PARTITIONS)
        for (part,), frame in parts.partition_by("part", as_dict=True, include_key=False).items():
            frame.write_ipc(self.folder / f"counts-{part}-{self.spills}.arrow", compression="lz4")
        self.held, self.entries, self.spills = [COLUMNS.to_frame()], 0, self.spills + 1

    def _totals(self) -> Iterator[pl.DataFrame]:
        if not self.spills:
            yield _total(self.held)
            return
        self._spill()
        for part in range(PARTITIONS):
            frames, entries = [COLUMNS.to_frame()], 0
            for path in self.folder.glob(f"counts-{part}-*.arrow"):
                frames.append(pl.read_ipc(path.read_bytes()))
                path.unlink()
                entries += frames[-1].height
                if entries > HELD_ENTRIES:
                    frames, entries = [_total(frames)], 0
            yield _total(frames)


def _total(frames: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(frames).group_by("feature", "value").agg(pl.col("count").sum())


def _commonest(counts: pl.DataFrame, most: int) -> pl.DataFrame:
    ranked = counts.sort("feature", "count", "value", descending=[False, True, False])
    return ranked.filter(pl.int_range(pl.len()).over("feature") < most)
