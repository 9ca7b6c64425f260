"""Rows as a model takes them, and the columns that their predictions and reasons become."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from data_pipeline.dataset.drift import Drift, profiles_of
from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.loader import BatchLoader
from data_pipeline.dataset.order import VALIDATION_ROWS
from data_pipeline.dataset.schema import Schema, Target
from data_pipeline.errors import InputError
from data_pipeline.options import ReadOptions
from data_pipeline.progress import progress_bar, warn
from t2g.explain.reference import MAX_COLUMNS
from t2g.explain.shapley import RowInputs, Shapley
from t2g.heads import Heads
from t2g.metrics.definitions import WEIGHTS, extras_of
from t2g.tasks import task_of

if TYPE_CHECKING:
    from data_pipeline.encoding.stream import SourcePart

Files: TypeAlias = "Sequence[str] | SourcePart"
VALUES_AT_ONCE = 1 << 21


class EncodedRows(NamedTuple):
    """Any number of rows, as a model takes them."""

    codes: np.ndarray | Tensor
    numbers: np.ndarray | Tensor
    columns: Mapping[str, Any]
    """Arrays with a value for each row. Labelled rows have the tensor `label`, and any of `row`, `weight`, `group`."""
    cells: Any = None
    """The `RecordBatch` that new rows were read from."""

    def batches(self, size: int) -> Iterator["EncodedRows"]:
        for start in range(0, len(self.codes), size):
            some = slice(start, start + size)
            columns = {name: values[some] for name, values in self.columns.items()}
            yield EncodedRows(self.codes[some], self.numbers[some], columns)


def batch_rows(schema: Schema) -> int:
    """How many rows are scored at once: fewer for a table with many columns or classes."""
    return max(1, VALUES_AT_ONCE // max(len(schema.feature_of), schema.target.outputs, 32))


def new_rows(run: Path, sources: Files, reading: ReadOptions, keep: Sequence[str]) -> Iterator[EncodedRows]:
    """Every row of the files, with the columns in `keep`. A missing file or column is refused at once."""
    from data_pipeline.encoding.encoder import Encoder
    from data_pipeline.encoding.stream import EmptyRows, conclude, encode_source

    batches = encode_source(Encoder.load(run), sources, reading, "predict", copy=keep)

    def rows() -> Iterator[EncodedRows]:
        empty_rows = EmptyRows()
        for batch in batches:
            empty_rows.count += int(batch.cells.blank().sum())
            yield EncodedRows(batch.codes, batch.numbers, batch.copies, batch.cells)
        conclude(sources, empty_rows)

    return rows()


def stored_rows(dataset: Dataset, split: str, *, warn_of_drift: bool = False) -> Iterator[EncodedRows]:
    """The test rows, or for "valid" the rows that training validates on."""
    schema = dataset.schema
    is_test = split == "test"
    drift = Drift(schema, profiles_of(schema, dataset.vocabulary())) if warn_of_drift else None
    with progress_bar(split, dataset.rows[split], unit=" rows", unit_scale=True, disable=not is_test) as bar:
        for batch in BatchLoader(dataset, split, batch_rows(schema), most_rows=None if is_test else VALIDATION_ROWS):
            if drift:
                drift.add(batch.codes.numpy(), batch.numbers.numpy())
            columns = {"row": batch.row, "label": batch.target}
            if WEIGHTS in extras_of(schema.target):
                columns["weight"] = batch.weight.prod(dim=1)
            if batch.group is not None:
                columns["group"] = batch.group
            yield EncodedRows(batch.codes, batch.numbers, columns)
            bar.update(batch.size)
    if drift:
        drift.report()


def labelled_rows(
    folder: Path, run: Path, sources: Files, reading: ReadOptions, group_by: str | None
) -> Iterator[EncodedRows]:
    """The rows of files that hold the target. They have weights and groups if the files have training's columns.

    folder: that of the model, within or of the run.
    """
    from data_pipeline.encoding.encoder import Encoder
    from data_pipeline.encoding.labels import encode_groups, encode_weights
    from data_pipeline.encoding.seen_rows import Overlap
    from data_pipeline.encoding.stream import conclude, encode_source
    from data_pipeline.readers.record_batch import CellWarnings

    encoder = Encoder.load(folder)
    weight = encoder.schema.target.weight
    group = group_by or encoder.schema.target.group
    missing = (*encoder.schema.missing, *reading.missing)
    keep = [group_by] if group_by else []
    optional = list(filter(None, [weight, group]))
    warnings = CellWarnings()
    overlap = Overlap(run, encoder.schema.columns)
    batch = None
    for batch in encode_source(encoder, sources, reading, "evaluate", keep=keep, optional=optional, with_labels=True):
        assert batch.target is not None
        overlap.add(batch.cells, batch.target)
        columns = {"label": torch.tensor(batch.target)}
        if weight and weight in batch.cells.columns:
            columns["weight"] = torch.tensor(encode_weights(batch.cells, weight, None, reading))
        if group and group in batch.cells.columns:
            columns["group"] = torch.tensor(encode_groups(batch.cells, group, missing, warnings))
        yield EncodedRows(batch.codes, batch.numbers, columns)
    conclude(sources, warnings, overlap)
    if batch is None and isinstance(sources, Sequence):
        raise InputError(f"{' '.join(sources)} has no rows with a label.")


def label_column(values: np.ndarray, target: Target) -> pa.Array:
    """Values of the target, or indices of classes as the user's labels. Labels that are plain integers stay so."""
    column = pa.array(values, from_pandas=True)
    return pa.array(target.labels).take(column.cast(pa.int64())) if target.classes else column


def prediction_columns(outputs: Tensor, heads: Heads) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    for head in heads:
        task = head.task
        values = task.predictions(outputs[:, head.columns]).cpu().numpy()
        if task.task == "multiclass":
            columns[heads.name(head, "prediction")] = label_column(values.argmax(axis=1), task)
        columns |= zip(heads.names(head), values.reshape(len(values), task.outputs).T, strict=True)
        if task.task == "binary" and task.named_classes:
            names = (heads.name(head, "probability", label) for label in task.classes)
            columns |= zip(names, (1 - values, values), strict=True)
    return columns


def reason_names(schema: Schema, count: int) -> list[str]:
    """The output columns for so many reasons."""
    columns = len(schema.columns)
    if columns > MAX_COLUMNS:
        raise InputError(f"--reasons takes a model of {MAX_COLUMNS:,} columns at most, and this one has {columns:,}.")
    if count > columns:
        warn(f"the model has {columns} column(s), so --reasons {count} gives {columns}.")
    ranks = range(1, min(count, columns) + 1)
    return [*(f"{name}_{rank}" for rank in ranks for name in ("reason", "contribution", "value")), "base_value"]


def with_reasons(
    stream: Iterable[EncodedRows], shapley: Shapley, schema: Schema, names: list[str]
) -> Iterator[EncodedRows]:
    """Yield the rows a few at a time, with the columns that moved each score most. names: from `reason_names`."""
    task = task_of(schema.target)
    column_names = pa.array(schema.columns)
    for rows in stream:
        cells = pa.table([rows.cells.row_text(name).to_arrow() for name in schema.columns], schema.columns)
        for batch in rows.batches(shapley.rows_at_once):
            inputs = RowInputs(np.asarray(batch.codes), np.asarray(batch.numbers))
            contributions, base = task.raw_scores(shapley.contributions(inputs), shapley.base)
            order = np.argsort(-np.abs(contributions), axis=1, kind="stable")[:, : len(names) // 3]
            largest = np.take_along_axis(contributions, order, axis=1)
            reasons = []
            for positions, values in zip(order.T, largest.T, strict=True):
                reasons += [column_names.take(positions), values, pc.choose(positions, *cells[: len(order)].columns)]
            yield batch._replace(columns={**batch.columns, **dict(zip(names, [*reasons, base], strict=True))})
            cells = cells[len(order) :]
