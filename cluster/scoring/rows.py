"""Rows as a model takes them, the loop that scores them, and the columns that their predictions become."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from cluster.options import PredictOptions
from data_pipeline.dataset.drift import Drift, profiles_of
from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.loader import BatchLoader, send
from data_pipeline.dataset.order import VALIDATION_ROWS
from data_pipeline.dataset.schema import Schema, Target
from data_pipeline.errors import InputError
from data_pipeline.options import Options, ReadOptions, flag
from data_pipeline.progress import log, progress_bar
from t2g.heads import Heads
from t2g.metrics.definitions import WEIGHTS, extras_of
from t2g.model.network import RowModel, score_rows

if TYPE_CHECKING:
    from data_pipeline.encoding.stream import SourcePart
    from t2g.metrics.scores import HeadScores

Files: TypeAlias = "Sequence[str] | SourcePart"
VALUES_AT_ONCE = 1 << 21


def label_column(values: np.ndarray, target: Target) -> pa.Array:
    """Values of the target, or indices of classes as the user's labels. Labels that are plain integers stay so."""
    column = pa.array(values, from_pandas=True)
    return pa.array(target.labels).take(column.cast(pa.int64())) if target.classes else column


def refuse_log_options(options: Options, *names: str) -> None:
    for name in names:
        if getattr(options, name):
            raise InputError(f"{flag(name)} is for a run of fism or nais, and this run is on a table.")


def kept_names(options: PredictOptions, added: Sequence[str]) -> list[str]:
    """The columns of the source that are written before those `added`."""
    refuse_log_options(options, "top", "history")
    taken = set(options.keep).intersection(added)
    if taken:
        raise InputError(f"--keep {min(taken)!r} is also the name of an output column. Rename it in the source.")
    return list(dict.fromkeys(options.keep))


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


@dataclass(frozen=True)
class EncodedRows:
    """Any number of rows, as a model takes them."""

    codes: np.ndarray | Tensor
    numbers: np.ndarray | Tensor
    labels: Tensor | None = None
    weights: Tensor | None = None
    groups: Tensor | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    """Arrays with a value for each row, to be written beside the predictions."""
    cells: Any = None
    """The `RecordBatch` that new rows were read from."""


def batch_rows(schema: Schema) -> int:
    """How many rows are scored at once: fewer for a table with many columns or classes."""
    return max(1, VALUES_AT_ONCE // max(len(schema.feature_of), schema.target.outputs, 32))


class EmptyRows:
    """Counts the rows that have no value at all."""

    def __init__(self) -> None:
        self.count = 0

    def findings(self) -> int:
        return self.count

    def merge(self, findings: int) -> None:
        self.count += findings

    def report(self) -> None:
        if self.count:
            log.warning(f"{self.count:,} row(s) are empty. Each has a prediction too, so that rows stay in step.")


def new_rows(run: Path, sources: Files, reading: ReadOptions, keep: Sequence[str]) -> Iterator[EncodedRows]:
    """Every row of the files, with the columns in `keep`. A missing file or column is refused at once."""
    from data_pipeline.encoding.encoder import Encoder
    from data_pipeline.encoding.stream import conclude, encode_source

    batches = encode_source(Encoder.load(run), sources, reading, "predict", copy=keep)

    def rows() -> Iterator[EncodedRows]:
        empty_rows = EmptyRows()
        for batch in batches:
            empty_rows.count += int(batch.cells.blank().sum())
            yield EncodedRows(batch.codes, batch.numbers, columns=batch.copies, cells=batch.cells)
        conclude(sources, empty_rows)

    return rows()


def validation_rows(dataset: Dataset) -> Iterator[EncodedRows]:
    """The rows that training validates on, with their weights and groups."""
    for batch in BatchLoader(dataset, "valid", batch_rows(dataset.schema), most_rows=VALIDATION_ROWS):
        yield EncodedRows(batch.codes, batch.numbers, batch.target, batch.weight.prod(dim=1), batch.group)


def test_rows(dataset: Dataset, *, warn_of_drift: bool = False) -> Iterator[EncodedRows]:
    """The test split, with any weights and groups, and with the columns `row` and `target`."""
    schema = dataset.schema
    drift = Drift(schema, profiles_of(schema, dataset.vocabulary())) if warn_of_drift else None
    with progress_bar("test", dataset.rows["test"], unit=" rows", unit_scale=True) as bar:
        for batch in BatchLoader(dataset, "test", batch_rows(schema)):
            if drift:
                drift.add(batch.codes.numpy(), batch.numbers.numpy())
            columns: dict[str, Any] = {"row": batch.row.numpy()}
            for target, labels in zip(schema.targets, batch.target.view(batch.size, -1).numpy().T, strict=True):
                columns[f"target_{target.name}" if schema.further else "target"] = label_column(labels, target)
            weights = batch.weight.prod(dim=1) if WEIGHTS in extras_of(schema.target) else None
            yield EncodedRows(batch.codes, batch.numbers, batch.target, weights, batch.group, columns)
            bar.update(batch.size)
    if drift:
        drift.report()


def labelled_rows(
    folder: Path, run: Path, sources: Files, reading: ReadOptions, group_by: str | None = None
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
    for batch in encode_source(encoder, sources, reading, "evaluate", keep=keep, optional=optional, with_labels=True):
        assert batch.target is not None
        overlap.add(batch.cells, batch.target)
        rows = EncodedRows(batch.codes, batch.numbers, torch.tensor(batch.target))
        if weight and weight in batch.cells.columns:
            rows = replace(rows, weights=torch.tensor(encode_weights(batch.cells, weight, None, reading)))
        if group and group in batch.cells.columns:
            rows = replace(rows, groups=torch.tensor(encode_groups(batch.cells, group, missing, warnings)))
        yield rows
    conclude(sources, warnings, overlap)


class ScoredRows(NamedTuple):
    """One batch of a model's outputs, with the `columns` of the same rows."""

    outputs: Tensor
    columns: dict[str, Any]


def score_stream(
    model: RowModel, stream: Iterable[EncodedRows], batch_size: int, metrics: "HeadScores | None" = None
) -> Iterator[ScoredRows]:
    """The model's outputs for all rows, in order and in batches. If `metrics` is given, each batch is added to it."""
    for rows in stream:
        for start in range(0, len(rows.codes), batch_size):
            batch = slice(start, start + batch_size)
            outputs = score_rows(model, rows.codes[batch], rows.numbers[batch])
            if metrics is not None:
                assert rows.labels is not None
                device = outputs.device
                extras = (None if each is None else send(each[batch], device) for each in (rows.weights, rows.groups))
                metrics.update(outputs, send(rows.labels[batch], device), *extras)
            yield ScoredRows(outputs, {name: values[batch] for name, values in rows.columns.items()})
