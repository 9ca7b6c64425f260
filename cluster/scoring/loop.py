"""The one loop that scores a table's rows: for validation, the test split, `evaluate` and `predict`."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch import Tensor

from data_pipeline.dataset.schema import Schema
from data_pipeline.loading.transfer import send
from t2g.scoring import RowModel, score_rows

if TYPE_CHECKING:
    from t2g.judging.scores import Scores

VALUES_AT_ONCE = 1 << 21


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


class ScoredRows(NamedTuple):
    """One batch of a model's outputs, with the `columns` of the same rows."""

    outputs: Tensor
    columns: dict[str, Any]


def batch_rows(schema: Schema) -> int:
    """How many rows are scored at once: fewer for a table with many columns or classes."""
    return max(1, VALUES_AT_ONCE // max(len(schema.feature_of), schema.target.outputs, 32))


def score_stream(
    model: RowModel, stream: Iterable[EncodedRows], batch_size: int, metrics: "Scores | None" = None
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
