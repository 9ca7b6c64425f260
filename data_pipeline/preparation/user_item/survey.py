"""The first pass over a log: find its users and items, and give them their codes."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa

from data_pipeline.core.errors import InputError
from data_pipeline.core.options import PrepareOptions
from data_pipeline.core.randomness import permutation
from data_pipeline.encoding.labels import report_left_out
from data_pipeline.encoding.values.survey import ColumnSurvey, ParseTally
from data_pipeline.preparation.checks.file_styles import FileStyles, unified
from data_pipeline.preparation.user_item.events import Log
from data_pipeline.preparation.user_item.ids import Ids
from data_pipeline.readers.record_batch import RecordBatch

MOST_IDS = {"users": 20_000_000, "items": 1_000_000}


@dataclass(frozen=True)
class LogSurvey:
    """A log's ids in the order of their codes: the users at random, and the items commonest first."""

    users: pa.ChunkedArray
    items: pa.ChunkedArray
    user_ids: Ids
    item_ids: Ids
    user_events: np.ndarray
    """How many events each user has."""
    times: ParseTally
    """How the time column reads, if there is one."""


def survey_log(events: Log, options: PrepareOptions) -> LogSurvey:
    user_column, item_column = events.names[:2]
    user_counter = _IdCounter(user_column, "users", events.table.name)
    item_counter = _IdCounter(item_column, "items", events.table.name)
    times = ColumnSurvey(events.time_column or "", options.missing)
    left_out = Counter[str]()
    for batch in events.events("survey", options.missing, left_out):
        user_counter.add(batch)
        item_counter.add(batch)
        if events.time_column:
            times.add(batch)
    report_left_out(left_out)

    item_counts = item_counter.totals().sort("count", "value", descending=[True, False])
    if item_counts.height < 2:
        raise InputError(f"{events.table.name} has fewer than two items, so there is nothing to rank.")
    user_counts = user_counter.totals().sort("value")
    user_counts = user_counts[permutation(user_counts.height, options.seed, "users")]

    users = _as_arrow(user_counts["value"])
    items = _as_arrow(item_counts["value"])
    survey = LogSurvey(users, items, Ids(users), Ids(items), user_counts["count"].to_numpy(), times.as_times)
    survey.user_ids.warn_of_double_spellings(user_column)
    survey.item_ids.warn_of_double_spellings(item_column)
    return survey


def _as_arrow(ids: pl.Series) -> pa.ChunkedArray:
    return pa.chunked_array([ids.to_arrow().cast(pa.large_string())])


class _IdCounter:
    """The events of each user, or of each item."""

    def __init__(self, column: str, what: str, source: str) -> None:
        self.column = column
        self.what = what
        self.source = source
        self.styles = FileStyles(column)
        self.counts = pl.Schema({"value": pl.String, "count": pl.Int64}).to_frame()

    def add(self, batch: RecordBatch) -> None:
        self.styles.add(batch)
        counts = batch.text(self.column).alias("value").value_counts().cast({"count": pl.Int64})
        self.counts = pl.concat([self.counts, counts]).group_by("value").sum()
        most = MOST_IDS[self.what]
        if self.counts.height > most:
            raise InputError(f"{self.source} has more than {most:,} {self.what}, which is the limit.")

    def totals(self) -> pl.DataFrame:
        """`value` and `count`. An id that one file writes as 117 and another as 117.0 is one."""
        if self.styles.difference() != "fraction":
            return self.counts
        return self.counts.with_columns(unified(self.counts["value"], "fraction")).group_by("value").sum()
