"""The one loop that scores a table's rows: for validation, the test split, `evaluate` and `predict`."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from cluster.scoring.rows import EncodedRows
from data_pipeline.loading.transfer import send
from t2g.scoring import RowModel, score_rows

if TYPE_CHECKING:
    from t2g.judging.scores import Scores


class ScoredRows(NamedTuple):
    """One batch of a model's outputs, with the `columns` of the same rows."""

    outputs: Tensor
    columns: dict[str, Any]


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
