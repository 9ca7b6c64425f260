"""`predict --reasons`: the columns that moved each row's score most, and the reference that it is compared with."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from cluster.scoring.rows import EncodedRows
from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.schema import Schema
from data_pipeline.errors import InputError
from data_pipeline.progress import warn
from data_pipeline.storage.archives import read_archive, write_archive
from t2g.explain.shapley import RowInputs, Shapley, stratified_rows
from t2g.model.network import RowModel
from t2g.tasks import task_of

REFERENCE_FILE = "reference.npz"
VERSION = 1
REFERENCE_ROWS = 256
SAMPLED_ROWS = 8192
MAX_COLUMNS = 1000
"""The most columns that reasons are given for. The work for a row grows with the cube of the columns."""
BASE_VALUE = "base_value"


def reference_of(dataset: Dataset) -> RowInputs:
    """The reference rows, stratified from the first training rows. Those are random, since shards are shuffled."""
    sample = dataset.map("train", 0, slice(SAMPLED_ROWS))
    return stratified_rows(dataset.schema, RowInputs(sample.codes, sample.numbers), REFERENCE_ROWS)


def write_reference(run: Path, dataset: Dataset) -> None:
    """Store the reference rows in the run folder, so that the run gives reasons without its dataset."""
    if len(dataset.schema.columns) <= MAX_COLUMNS:
        write_archive(run / REFERENCE_FILE, VERSION, {}, reference_of(dataset)._asdict())


def read_reference(run: Path) -> RowInputs | None:
    """The stored reference rows, or None for a run that has not finished, or that an earlier release finished."""
    if not (run / REFERENCE_FILE).exists():
        return None
    with read_archive(run / REFERENCE_FILE, VERSION) as (_, arrays):
        return RowInputs(**arrays)


def reason_names(schema: Schema, count: int) -> list[str]:
    """The output columns for so many reasons."""
    columns = len(schema.columns)
    if columns > MAX_COLUMNS:
        raise InputError(f"--reasons takes a model of {MAX_COLUMNS:,} columns at most, and this one has {columns:,}.")
    if count > columns:
        warn(f"the model has {columns} column(s), so --reasons {count} gives {columns}.")
    ranks = range(1, min(count, columns) + 1)
    return [*(f"{name}_{rank}" for rank in ranks for name in ("reason", "contribution")), BASE_VALUE]


class Reasons:
    """Turns a model's Shapley values into columns of the file of predictions."""

    def __init__(self, model: RowModel, schema: Schema, reference: RowInputs, names: list[str]) -> None:
        """Set up the Shapley values. names: the output columns, from `reason_names`."""
        self.shapley = Shapley(model, schema, reference)
        self.task = task_of(schema.target)
        self.column_names = pa.array(schema.columns)
        self.names = names

    def add(self, stream: Iterable[EncodedRows]) -> Iterator[EncodedRows]:
        """Yield the rows a few at a time, with their reasons added to their `columns`."""
        for rows in stream:
            for start in range(0, len(rows.codes), self.shapley.rows_at_once):
                some = slice(start, start + self.shapley.rows_at_once)
                inputs = RowInputs(np.asarray(rows.codes[some]), np.asarray(rows.numbers[some]))
                kept = {name: values[some] for name, values in rows.columns.items()}
                yield EncodedRows(*inputs, columns=kept | self._columns(inputs))

    def _columns(self, rows: RowInputs) -> dict[str, Any]:
        contributions, base = self.task.raw_scores(self.shapley.contributions(rows), self.shapley.base)
        order = np.argsort(-np.abs(contributions), axis=1, kind="stable")[:, : len(self.names) // 2]
        largest = np.take_along_axis(contributions, order, axis=1)
        columns = []
        for positions, values in zip(order.T, largest.T, strict=True):
            columns += [self.column_names.take(positions), values]
        return dict(zip(self.names, [*columns, base], strict=True))
