"""A trained model of a table, which gets evaluation, prediction and export from one torch module."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import pyarrow as pa
import torch
from torch import nn

from cluster.core.options import EvaluateOptions, PredictOptions
from cluster.core.run_folder import TEST_PREDICTIONS_FILE
from cluster.scoring import reasons
from cluster.scoring.columns import prediction_columns, prediction_names
from cluster.scoring.loop import EncodedRows, ScoredRows, batch_rows, score_stream
from cluster.scoring.onnx_export import OnnxInputs, write_export
from cluster.scoring.sources import labelled_rows, new_rows, test_rows, validation_rows
from cluster.scoring.trained import TrainedModel
from data_pipeline.core.errors import InputError
from data_pipeline.core.options import Options, ReadOptions, flag
from data_pipeline.core.warning import warn
from data_pipeline.dataset.folder import Dataset
from data_pipeline.readers.writing import write_tables
from t2g.scoring import RowModel

if TYPE_CHECKING:
    from t2g.training.metrics import Scores


def refuse_log_options(options: Options, *names: str) -> None:
    for name in names:
        if getattr(options, name):
            raise InputError(f"{flag(name)} is for a run of fism or nais, and this run is on a table.")


class TableModel(TrainedModel):
    """Scores rows with `module(codes, numbers)`.

    The module takes codes (rows, features) and numbers (rows, numeric features). It returns logits, or values in
    deviations from the target's mean, as (rows, outputs) in float64. Its tensor `bias` tells its device.
    """

    def __init__(self, run: Path, module: nn.Module, device: torch.device) -> None:
        super().__init__(run)
        self.module = module.to(device)
        self.device = device

    def validation_scores(self, dataset: Dataset) -> dict[str, Any]:
        metrics = self._measure(validation_rows(dataset))
        return _as_json(metrics)

    def write_test_predictions(self, dataset: Dataset) -> dict[str, Any]:
        metrics = self._new_metrics()
        tables = self._prediction_tables(test_rows(dataset), metrics)
        write_tables(self.run / TEST_PREDICTIONS_FILE, tables, replace=True)
        return _as_json(metrics)

    def evaluate(
        self, source: Dataset | Sequence[str], reading: ReadOptions, options: EvaluateOptions
    ) -> dict[str, Any]:
        refuse_log_options(options, "negatives")
        if isinstance(source, Dataset):
            metrics = self._measure(test_rows(source, warn_of_drift=True))
        else:
            metrics = self._measure(labelled_rows(self.run, source, reading))
            if not metrics.update_called:
                raise InputError(f"{' '.join(source)} has no rows with a label.")
        scores = _as_json(metrics)
        if None in scores.values():
            warn("these rows all have the same target, so one of the scores is not defined.", self.schema.target.name)
        return scores

    def predict(self, sources: Sequence[str], out: Path, reading: ReadOptions, options: PredictOptions) -> int:
        refuse_log_options(options, "top", "history")
        keep = list(dict.fromkeys(options.keep))
        reason_columns = reasons.reason_names(self.schema, options.reasons) if options.reasons else []
        added = [*prediction_names(self.schema.target), *reason_columns]
        taken = set(keep).intersection(added)
        if taken:
            raise InputError(f"--keep {min(taken)!r} is also the name of an output column. Rename it in the source.")
        rows = new_rows(self.run, sources, reading, keep)
        if reason_columns:
            rows = reasons.Reasons(cast(RowModel, self.module), self.schema, self.reference, reason_columns).add(rows)
        return write_tables(out, (table.select([*keep, *added]) for table in self._prediction_tables(rows)))

    def write_reference(self, dataset: Dataset) -> None:
        reasons.write_reference(self.run, dataset)

    def load_reference(self, find_dataset: Callable[[], Dataset]) -> None:
        self.reference = reasons.read_reference(self.run) or reasons.reference_of(find_dataset())

    def export(self, folder: Path) -> None:
        write_export(self.run, self.onnx_module(), folder)

    def onnx_module(self) -> nn.Module:
        """The module that becomes model.onnx. It has the inputs and the output that `OnnxInputs` describes."""
        return OnnxInputs(self.module, self.schema)

    def _score(self, rows: Iterable[EncodedRows], metrics: "Scores | None") -> Iterator[ScoredRows]:
        return score_stream(cast(RowModel, self.module), rows, batch_rows(self.schema), metrics)

    def _measure(self, rows: Iterable[EncodedRows]) -> "Scores":
        metrics = self._new_metrics()
        for _ in self._score(rows, metrics):
            pass
        return metrics

    def _prediction_tables(self, rows: Iterable[EncodedRows], metrics: "Scores | None" = None) -> Iterator[pa.Table]:
        for scored in self._score(rows, metrics):
            yield pa.table(scored.columns | prediction_columns(scored.outputs, self.schema.target))

    def _new_metrics(self) -> "Scores":
        from t2g.training.metrics import Scores  # torchmetrics takes seconds to load, and `predict` does not need it

        return Scores(self.schema.target, sync_on_compute=False).to(self.device)


def _as_json(metrics: "Scores") -> dict[str, Any]:
    from t2g.training.metrics import plain_scores

    return plain_scores(metrics.compute())
