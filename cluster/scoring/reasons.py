"""`predict --reasons`: the columns that moved each row's score most, with their values."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cluster.scoring.rows import EncodedRows
from data_pipeline.dataset.schema import Schema
from data_pipeline.errors import InputError
from data_pipeline.progress import warn
from t2g.explain.reference import MAX_COLUMNS
from t2g.explain.shapley import RowInputs, Shapley
from t2g.model.network import RowModel
from t2g.tasks import task_of

BASE_VALUE = "base_value"


def reason_names(schema: Schema, count: int) -> list[str]:
    """The output columns for so many reasons."""
    columns = len(schema.columns)
    if columns > MAX_COLUMNS:
        raise InputError(f"--reasons takes a model of {MAX_COLUMNS:,} columns at most, and this one has {columns:,}.")
    if count > columns:
        warn(f"the model has {columns} column(s), so --reasons {count} gives {columns}.")
    ranks = range(1, min(count, columns) + 1)
    return [*(f"{name}_{rank}" for rank in ranks for name in ("reason", "contribution", "value")), BASE_VALUE]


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
            cells = [rows.cells.row_text(name).to_arrow() for name in self.column_names.to_pylist()]
            for start in range(0, len(rows.codes), self.shapley.rows_at_once):
                some = slice(start, start + self.shapley.rows_at_once)
                inputs = RowInputs(np.asarray(rows.codes[some]), np.asarray(rows.numbers[some]))
                kept = {name: values[some] for name, values in rows.columns.items()}
                yield EncodedRows(*inputs, columns=kept | self._columns(inputs, [each[some] for each in cells]))

    def _columns(self, rows: RowInputs, cells: list[pa.Array]) -> dict[str, Any]:
        contributions, base = self.task.raw_scores(self.shapley.contributions(rows), self.shapley.base)
        order = np.argsort(-np.abs(contributions), axis=1, kind="stable")[:, : len(self.names) // 3]
        largest = np.take_along_axis(contributions, order, axis=1)
        columns = []
        for positions, values in zip(order.T, largest.T, strict=True):
            columns += [self.column_names.take(positions), values, pc.choose(positions, *cells)]
        return dict(zip(self.names, [*columns, base], strict=True))
