"""Draw the sample of rows by which the split is chosen, and find what repeats in it: whole rows, and values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from data_pipeline.dataset.schema import CALENDAR_FORMS, Feature, Schema
from data_pipeline.encoding.labels import as_one_label
from data_pipeline.encoding.seen_rows import cell_hashes, sample_size
from data_pipeline.encoding.values.times import CLOCK
from data_pipeline.preparation.event_time import TimeColumn
from data_pipeline.preparation.inputs import Job
from data_pipeline.preparation.journal import Advance, Journal
from data_pipeline.preparation.steps.survey import KeptInput, Survey
from data_pipeline.randomness import uniform
from data_pipeline.storage.spills import read_spilled, spill

FEW_ROWS = 2.0
"""A table has few distinct rows if their number is under so many roots of the number of rows."""
MAX_CONFLICT_SHARE = 0.2
"""Copies agree in their labels. If this share of the repeated rows do not, the repeats are draws of their own."""
CHANCE_MARGIN = 3.0
MIN_LONE_RATIO = 0.5
"""How often rows without a neighbour are copied, as a share of how often the others are."""
MIN_RECURRENCE = 0.02
MIN_REPEATS = 20


@dataclass(frozen=True)
class RowSample:
    """Random rows, in the order of the table."""

    targets: np.ndarray
    cells: dict[str, np.ndarray]
    """The `cell_hashes` of each column that the model takes."""
    times: list[tuple[TimeColumn, np.ndarray]]
    measured: set[str]
    """The columns that hold fractions, and so are no ids."""
    stratum_rows: np.ndarray
    """(tasks, strata): all rows of the main source, sampled or not."""

    def copied_columns(self, draft: Schema) -> list[str]:
        """The columns in which copies agree, if there are copies. A copy may have been given an id of its own."""
        rows = len(self.targets)
        names = [name for name, own in self.cells.items() if name in self.measured or pl.Series(own).n_unique() < rows]
        if not names:
            return []
        cells = np.stack([self.cells[name] for name in names])
        classes = strata_of(self.targets, has_strata(draft))
        return names if _has_unexplained_copies(cells, self.targets.view(np.uint64), classes) else []

    def for_later_rows(self, draft: Schema, time: TimeColumn, cuts: list[float]) -> Schema:
        """Mark what will not come again. The later half of the validation period shows that, without its labels."""
        times = dict(self.times)[time]
        valid_start, valid_stop, _ = cuts
        is_earlier = times < valid_start
        is_later = (times >= valid_start) & ((times < valid_stop) | (valid_start == valid_stop))
        if is_later.any():
            is_later &= times >= np.median(times[is_later])

        def marked(feature: Feature) -> Feature:
            is_ordering = time.names == (feature.column,) and feature.form == "number"
            if is_ordering or (feature.form == "time" and feature.notation != CLOCK):
                return replace(feature, is_trend=True, recurrence=0.0)
            if feature.form in CALENDAR_FORMS or feature.is_list or not (is_later.any() and is_earlier.any()):
                return feature
            cells = self.cells[feature.column]
            return replace(feature, recurrence=_recurrence(cells[is_earlier], cells[is_later]))

        return replace(draft, features=tuple(map(marked, draft.features)))


def has_strata(draft: Schema) -> bool:
    return bool(draft.target.classes) and not draft.further


def strata_of(targets: np.ndarray, is_stratified: bool) -> np.ndarray:
    return targets.astype(np.int64) if is_stratified else np.zeros(len(targets), np.int64)


def sample_rows(job: Job, journal: Journal, survey: Survey, times: Sequence[TimeColumn]) -> RowSample:
    columns = survey.draft.columns
    share = sample_size(len(columns)) / sum(kept.labelled_rows for kept in survey.main)
    tasks = [partial(_sample_task, job, kept, survey.draft, times, share) for kept in survey.main]
    results = list(journal.run("sample", tasks))
    table = pa.concat_tables(read_spilled(job.scratch, (where for each in results for where in each["spilled"])))
    targets, *others = (column.to_numpy() for column in table.columns)
    return RowSample(
        targets,
        cells=dict(zip(columns, others, strict=False)),
        times=list(zip(times, others[len(columns) :], strict=True)),
        measured={name for each in results for name in each["measured"]},
        stratum_rows=np.array([each["stratum_rows"] for each in results]),
    )


def _sample_task(
    job: Job, kept: KeptInput, draft: Schema, times: Sequence[TimeColumn], share: float, advance: Advance
) -> dict[str, Any]:
    tables = []
    measured = set()
    stratum_rows = np.zeros(len(draft.target.classes) if has_strata(draft) else 1, np.int64)
    for whole, targets, positions in kept.read(draft, job.options, advance):
        np.add.at(stratum_rows, strata_of(targets, has_strata(draft)), 1)
        is_sampled = uniform(positions, job.options.seed, "rows") < share
        if not is_sampled.any():
            continue
        batch = whole.filter(is_sampled)
        columns = [as_one_label(targets[is_sampled])]
        columns += [cell_hashes(batch, name) for name in draft.columns]
        columns += [time.read(batch, job.options) for time in times]
        tables.append(pa.table(columns, names=list(map(str, range(len(columns))))))
        starts = {name: batch.columns[name].head(100).cast(pl.String) for name in draft.columns}
        measured |= {name for name, text in starts.items() if text.str.contains(r"^-?\d*[.,]\d*[1-9]").any()}
    spilled = spill(job.scratch, f"rows-to-split-{kept.number}", tables)
    return {"spilled": spilled, "measured": sorted(measured), "stratum_rows": stratum_rows.tolist()}


def _others_alike(keys: np.ndarray) -> np.ndarray:
    """Count, for each key, the others that equal it."""
    return pl.DataFrame({"key": keys}).select(pl.len().over("key").cast(pl.Int64) - 1).to_series().to_numpy()


def _has_unexplained_copies(cells: np.ndarray, labels: np.ndarray, classes: np.ndarray) -> bool:
    """Whether more rows are copies than chance explains.

    cells: (columns, rows). labels: each row's hash. classes: each row's, or 0 for all.

    Chance gives neighbours, rows that differ in a single cell, along with its copies. So it explains copies that are
    as common as the neighbours imply, or that come mostly among the rows that have neighbours.
    """
    inputs = cells.sum(axis=0)
    _, distinct, counts = np.unique(inputs + labels, return_index=True, return_counts=True)
    is_copied = counts > 1
    if not is_copied.any() or len(distinct) < FEW_ROWS * len(inputs) ** 0.5:
        return False
    inputs = inputs[distinct]
    if np.mean(_others_alike(inputs)[is_copied] > 0) > MAX_CONFLICT_SHARE:
        return False
    neighbours = np.zeros(len(distinct))
    neighbours_per_copy = 0.0
    for column in cells[:, distinct]:
        neighbours += _others_alike(inputs - column)
        neighbours_per_copy += len(column) / (1 + _others_alike(column).mean()) - 1

    def is_unexplained(of_class: np.ndarray) -> bool:
        lone = is_copied[of_class & (neighbours == 0)]
        near = is_copied[of_class & (neighbours > 0)]
        implied = len(lone) * neighbours[of_class].mean() / neighbours_per_copy
        if not lone.sum() > CHANCE_MARGIN * (implied + implied**0.5):
            return False
        return not len(near) or lone.mean() > MIN_LONE_RATIO * near.mean()

    return any(is_unexplained(classes[distinct] == each) for each in np.unique(classes))


def _recurrence(earlier: np.ndarray, later: np.ndarray) -> float:
    """`Feature.recurrence`, from one column's cells in training rows and in later ones."""
    is_repeated = _others_alike(earlier) > 0
    if is_repeated.mean() * len(later) < MIN_REPEATS:
        return 1.0
    share = pl.Series(later).is_in(pl.Series(earlier).implode()).to_numpy().mean() / is_repeated.mean()
    return 0.0 if share < MIN_RECURRENCE else round(min(1.0, float(share)), 2)
