"""Tables without the content of their ignored columns, for a run that has to keep its source."""

from collections.abc import Sequence

import numpy as np
import polars as pl
import pyarrow as pa

from data_pipeline.core.options import PrepareOptions
from data_pipeline.encoding.extras import text_keys
from data_pipeline.encoding.values.lists import without_missing
from data_pipeline.encoding.values.notations import DATES, Reading
from data_pipeline.encoding.values.respelling import without_zero_fraction
from data_pipeline.encoding.values.times import EARLIEST_YEAR
from data_pipeline.preparation.event_time import PERIODS, has_time_name
from data_pipeline.preparation.roles import matching_columns
from data_pipeline.readers.formats.cells import as_cells, leaves
from data_pipeline.readers.table import match_name

FIRST_MOMENT = 1_600_000_000
"""In seconds. The moments that stand for an ignored time follow this one."""


def without_ignored(tables: Sequence[pa.Table], options: PrepareOptions) -> list[pa.Table]:
    """An ignored column becomes empty. If it may decide the split, it keeps its order, or which rows are alike."""
    columns = [{leaf.name: leaf.of(table) for leaf in leaves(table.schema)} for table in tables]
    names = list(dict.fromkeys(name for own in columns for name in own))

    def named(*given: str | None) -> set[str | None]:
        return {match_name(name, names) for name in given if name}

    ignored = {name for pattern in options.ignore for name in matching_columns(pattern, names)}
    used = named(options.target, options.weight) | ({names[-1]} if options.target == "last" else set())
    if options.user or not ignored - used:
        return list(tables)
    for name in ignored - used:
        holders = [own for own in columns if name in own]
        parts = [own[name] for own in holders]
        if name in named(options.time_column) or (has_time_name(name) and name not in named(options.group_by)):
            whole = _order_of(_text(parts), options)
        elif name in named(options.group_by):
            whole = _hashes_of(_text(parts), options)
        else:
            whole = pa.nulls(sum(map(len, parts)), pa.string())
        for own, end in zip(holders, np.cumsum(list(map(len, parts))), strict=True):
            own[name] = whole[end - len(own[name]) : end]
    return list(map(pa.table, columns))


def _text(parts: list[pa.ChunkedArray]) -> pl.Series:
    return pl.concat([as_cells(part).cast(pl.String) for part in parts])


def _order_of(text: pl.Series, options: PrepareOptions) -> pa.Array:
    """Dates stay dates, and small numbers small, so that the same column is found to be the log's time."""
    dates = Reading(text, DATES, options.missing)
    convention = DATES.chosen(options) or min(dates.evidence(), default=None)
    times = dates.under(convention).fill_null(Reading(text, PERIODS, options.missing).under(None))
    ranks = times.rank("dense").cast(pl.Int64)
    are_moments = dates.first.count() or dates.second.count() or (times > 100 * EARLIEST_YEAR).all()
    return (pl.from_epoch(ranks + FIRST_MOMENT) if are_moments else ranks).to_arrow()


def _hashes_of(text: pl.Series, options: PrepareOptions) -> pa.Array:
    text = without_zero_fraction(without_missing(text, options.missing))
    return pa.array(text_keys(text.fill_null("").to_list()), mask=text.is_null().to_numpy())
