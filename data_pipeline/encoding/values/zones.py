"""Time zones: the offsets that a column's text holds, and the way between UTC and a zone's own clocks."""

from bisect import bisect_left
from collections import Counter
from datetime import datetime, tzinfo
from functools import cache
from itertools import pairwise
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from data_pipeline.dataset.schema import DAY
from data_pipeline.encoding.values.times import EPOCH, YEAR
from data_pipeline.readers.record_batch import RecordBatch

OFFSET = r"(?::\d\d|[-T_ ]\d{6})(?:\.\d+)? ?(Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)(?:\[[\w/+-]+\]| UTC)?$"
UTC_NAMES = (None, "UTC", "+00:00")
TABLED_YEARS = (1900, 2200)
"""Outside these years a zone keeps the offset that it has at their ends."""


class Offsets(NamedTuple):
    """A zone's offsets from UTC. Both arrays are in seconds."""

    changes: np.ndarray
    """The moments at which the clocks change, since 1970."""
    offsets: np.ndarray
    """Before the first change, and after each."""


@cache
def offsets_of(zone: str) -> Offsets:
    """zone: a name such as Europe/Paris, or an offset such as +05:30. Arrow's own tables end in 2037."""
    clocks: tzinfo | None = datetime.strptime(zone, "%z").tzinfo if zone[0] in "+-" else ZoneInfo(zone)

    def offset(moment: int) -> float:
        ahead = datetime.fromtimestamp(moment, clocks).utcoffset()
        return ahead.total_seconds() if ahead else 0.0

    def first_change(start: int, stop: int) -> int:
        return start + bisect_left(range(start, stop), True, key=lambda moment: offset(moment) != offset(start))

    first, last = (int((year - 1970) * YEAR) for year in TABLED_YEARS)
    weeks = pairwise(range(first, last, 7 * DAY))
    changes = [first_change(start, stop) for start, stop in weeks if offset(start) != offset(stop)]
    return Offsets(np.array(changes, float), np.array([offset(moment) for moment in (first, *changes)]))


def to_local(seconds: pl.Series, zone: str) -> pl.Series:
    """Seconds since 1970 on the clocks of a zone, from those of UTC."""
    changes, offsets = offsets_of(zone)
    return seconds + pl.Series(offsets[np.searchsorted(changes, seconds.to_numpy(), side="right")])


def from_local(seconds: pl.Series, zone: str) -> pl.Series:
    """The inverse. An hour that came twice, or never, is taken by the offset before the change."""
    changes, offsets = offsets_of(zone)
    local_changes = changes + np.maximum(offsets[:-1], offsets[1:])
    return seconds - pl.Series(offsets[np.searchsorted(local_changes, seconds.to_numpy(), side="right")])


def count_offsets(batch: RecordBatch, name: str) -> Counter[str]:
    """The rows of a column of dates that have each offset, which is spelt as +05:30."""
    offsets = pl.DataFrame({"offset": batch.columns[name].str.extract(OFFSET), "rows": batch.counts(name)})
    rows = Counter[str]()
    for offset, count in offsets.drop_nulls().group_by("offset").sum().iter_rows():
        digits = offset.replace(":", "").ljust(5, "0") if offset[0] in "+-" else "+0000"
        rows[f"{digits[:3]}:{digits[3:]}"] += count
    return rows


def lacks_zone(cells: pl.Series, notation: str | None) -> pl.Series:
    """Whether each cell is a local time. A count since 1970 is the same moment everywhere."""
    text = cells.cast(pl.String)
    is_count = text.cast(pl.Float64, strict=False).is_not_null() & (notation == EPOCH)
    return (~text.str.contains(OFFSET) & ~is_count).fill_null(False)
