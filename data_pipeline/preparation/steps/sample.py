"""Draw the sample of the main source's rows by which the split is chosen."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from data_pipeline.core.randomness import uniform
from data_pipeline.dataset.schema import Schema
from data_pipeline.encoding.labels import encode_target
from data_pipeline.encoding.seen_rows import cell_hashes, sample_size
from data_pipeline.preparation.event_time import TimeColumn
from data_pipeline.preparation.inputs import Job
from data_pipeline.preparation.journal import Advance, Journal
from data_pipeline.preparation.kept_batches import KeptInput
from data_pipeline.preparation.steps.survey import Survey
from data_pipeline.storage.spills import SpillWriter, read_spilled


@dataclass(frozen=True)
class RowSample:
    """Random rows, in the order of the table."""

    targets: np.ndarray
    cells: dict[str, np.ndarray]
    """The `cell_hashes` of each column that the model takes."""
    times: list[tuple[TimeColumn, np.ndarray]]
    measured: set[str]
    """The columns that hold fractions, and so are no ids."""


def sample_rows(job: Job, journal: Journal, survey: Survey, times: Sequence[TimeColumn]) -> RowSample:
    columns = survey.draft.columns
    share = sample_size(len(columns)) / sum(kept.labelled_rows for kept in survey.main)
    tasks = [partial(_sample_task, job, kept, survey.draft, times, share) for kept in survey.main]
    results = list(journal.run("sample", tasks))
    table = pa.concat_tables(read_spilled(job.scratch, (where for each in results for _, where in each["spilled"])))
    targets, *others = (column.to_numpy() for column in table.columns)
    return RowSample(
        targets,
        cells=dict(zip(columns, others, strict=False)),
        times=list(zip(times, others[len(columns) :], strict=True)),
        measured={name for each in results for name in each["measured"]},
    )


def _sample_task(
    job: Job, kept: KeptInput, draft: Schema, times: Sequence[TimeColumn], share: float, advance: Advance
) -> dict[str, Any]:
    tables = []
    measured = set()
    position = kept.first_position
    for whole in kept.read(advance):
        is_sampled = uniform(position + np.arange(len(whole)), job.options.seed, "rows") < share
        position += len(whole)
        if not is_sampled.any():
            continue
        batch = whole.filter(is_sampled)
        columns = [encode_target(batch, draft.target, draft.missing, job.options)]
        columns += [cell_hashes(batch, name) for name in draft.columns]
        columns += [time.read(batch, job.options) for time in times]
        tables.append(pa.table(columns, names=list(map(str, range(len(columns))))))
        starts = {name: batch.columns[name].head(100).cast(pl.String) for name in draft.columns}
        measured |= {name for name, text in starts.items() if text.str.contains(r"^-?\d*[.,]\d*[1-9]").any()}
    writer = SpillWriter(job.scratch, f"rows-to-split-{kept.number}")
    writer.write(enumerate(tables))
    return {"spilled": writer.written, "measured": sorted(measured)}
