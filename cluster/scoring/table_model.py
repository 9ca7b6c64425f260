"""A trained model of a table, which gets evaluation, prediction, a jackknife and export from one torch module."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from hashlib import sha256
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import pyarrow as pa
import torch
from torch import Tensor, nn

from cluster.options import EvaluateOptions, PredictOptions
from cluster.run_folder import TEST_PREDICTIONS_FILE, RunRecord
from cluster.scoring import rows
from cluster.scoring.trained import Resampled, TrainedModel, refuse_log_options
from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.loader import send
from data_pipeline.dataset.schema import Schema, Target
from data_pipeline.errors import InputError
from data_pipeline.options import ReadOptions
from data_pipeline.progress import warn
from data_pipeline.readers.writing import write_tables
from t2g.explain.reference import read_reference, reference_of, write_reference
from t2g.explain.shapley import Shapley
from t2g.heads import Heads
from t2g.metrics.definitions import GROUPS, METRICS, WEIGHTS
from t2g.metrics.totals import BINS
from t2g.model.network import RowModel, score_rows
from t2g.tasks import RowLoss

if TYPE_CHECKING:
    from t2g.metrics.scores import HeadScores

Scored = tuple[Tensor, Mapping[str, Any]]
"""One batch of a model's outputs, with the `columns` of the same rows."""
EXTRA_COLUMNS = {WEIGHTS: "weight", GROUPS: "group"}


def resample(batches: Iterable[Scored], target: Target, extras: Collection[str]) -> Resampled:
    """Jackknife the batches of one target, on the CPU. Only the columns of these extras count."""
    from t2g.metrics.scores import BlockScores

    blocks = BlockScores(target, extras=extras, block_bins=BINS, sync_on_compute=False)
    digests = {"label": sha256(), "row": sha256()}
    for outputs, columns in batches:
        for name in digests.keys() & columns.keys():
            digests[name].update(columns[name].numpy().tobytes())
        of_extras = (columns[name] if extra in extras else None for extra, name in EXTRA_COLUMNS.items())
        blocks.update(outputs, columns["label"], *of_extras)
    scores, *without_block = blocks.jackknife(extras)
    count = int(blocks.rows)
    blocks.reset()  # which removes any temporary files
    return Resampled(scores, without_block, count, "".join(each.hexdigest() for each in digests.values()))


class _Exported(nn.Module):
    """Adapts a model to model.onnx, whose inputs are both (rows, entries) and whose output is the prediction."""

    def __init__(self, model: "TableModel") -> None:
        super().__init__()
        self.scorer = model.exportable()
        self.heads = model.heads
        self.numeric = torch.tensor(model.schema.numeric, dtype=torch.int64)

    def forward(self, codes: Tensor, numbers: Tensor) -> Tensor:
        return self.heads.predictions(self.scorer(codes, numbers.index_select(1, self.numeric)))


class TableModel(TrainedModel):
    """Scores rows with `module(codes, numbers)`.

    The module takes codes (rows, features) and numbers (rows, numeric features). It returns logits, or values in
    deviations from the target's mean, as (rows, outputs) in float64. Its tensor `bias` tells its device.
    """

    def __init__(self, run: Path, module: nn.Module, device: torch.device) -> None:
        super().__init__(run)
        self.module = module.to(device)
        self.device = torch.device(device)
        self.heads = Heads(self.schema)
        self.row_losses: RowLoss | None = None
        """The loss that the model was trained on, if it is not the task's own."""

    def validation_scores(self, dataset: Dataset) -> dict[str, Any]:
        return self._measure(self._score(rows.stored_rows(dataset, "valid")), self._new_metrics())

    def write_test_predictions(self, dataset: Dataset) -> dict[str, Any]:
        metrics = self._new_metrics(validation=self._validation())

        def tables() -> Iterator[pa.Table]:
            for outputs, columns in self._score(rows.stored_rows(dataset, "test")):
                self._update(metrics, outputs, columns)
                table = {"row": columns["row"].numpy()}
                by_target = columns["label"].view(len(outputs), -1).numpy().T
                for target, labels in zip(dataset.schema.targets, by_target, strict=True):
                    name = f"target_{target.name}" if dataset.schema.further else "target"
                    table[name] = rows.label_column(labels, target)
                yield pa.table(table | rows.prediction_columns(outputs, self.heads))

        write_tables(self.run / TEST_PREDICTIONS_FILE, tables(), replace=True)
        return self._measure((), metrics)

    def evaluate(
        self, source: Dataset | Sequence[str], reading: ReadOptions, options: EvaluateOptions
    ) -> dict[str, Any]:
        return self.evaluate_outputs(self.labelled_outputs(source, reading, options))

    def labelled_outputs(
        self, source: "Dataset | rows.Files", reading: ReadOptions, options: EvaluateOptions
    ) -> Iterator[Scored]:
        """The first half of `evaluate`, which workers can share: each row's outputs, label, weight and group."""
        refuse_log_options(options, "negatives")
        target = self.schema.target
        if options.group_by and target.task != "binary":
            raise InputError(f"--group-by gives an AUC, which needs two classes. {target.name!r} is {target.task}.")
        if not isinstance(source, Dataset):
            return self._score(rows.labelled_rows(self.run, self.home, source, reading, options.group_by))
        stream = rows.stored_rows(source, "test", warn_of_drift=True)
        if options.group_by and options.group_by != target.group:
            from cluster.scoring.regrouping import regrouped

            stream = regrouped(stream, source, options.group_by)
        return self._score(stream)

    def evaluate_outputs(self, batches: Iterator[Scored]) -> dict[str, Any]:
        """The second half of `evaluate`, which scores the outputs."""
        batches, extras = _with_extras(batches)
        scores = self._measure(batches, self._new_metrics(extras=extras, validation=self._validation()))
        if undefined := [name for name in METRICS if name in scores and scores[name] is None]:
            cause = "each group's rows" if undefined == ["group_auc"] else "the rows that count"
            warn(f"{cause} all have the same target, so these are not defined: {', '.join(undefined)}.")
        return scores

    def resample(
        self, source: Dataset | Sequence[str], reading: ReadOptions, options: EvaluateOptions, weighted: bool
    ) -> Resampled:
        batches, extras = _with_extras(self.labelled_outputs(source, reading, options))
        wanted = {WEIGHTS: weighted, GROUPS: options.group_by}
        of_first_target = (self._of_first_target(*batch) for batch in batches)
        return resample(of_first_target, self.schema.target, set(filter(wanted.get, extras)))

    def _of_first_target(self, outputs: Tensor, columns: Mapping[str, Any]) -> Scored:
        first = self.heads.all[0]
        labels = first.labels(columns["label"], self.heads.has_several_targets)
        has_label = ~labels.isnan()
        own = {name: values[has_label] for name, values in {**columns, "label": labels}.items()}
        return outputs[:, first.columns].cpu()[has_label], own

    def predict(self, sources: Sequence[str], out: Path, reading: ReadOptions, options: PredictOptions) -> int:
        return write_tables(out, self.predictions(sources, reading, options))

    def predictions(self, sources: rows.Files, reading: ReadOptions, options: PredictOptions) -> Iterator[pa.Table]:
        refuse_log_options(options, "top", "history")
        reasons = rows.reason_names(self.schema, options.reasons) if options.reasons else []
        added = [*rows.prediction_columns(torch.zeros(0, self.heads.outputs), self.heads), *reasons]
        keep = list(dict.fromkeys(options.keep))
        taken = set(keep).intersection(added)
        if taken:
            raise InputError(f"--keep {min(taken)!r} is also the name of an output column. Rename it in the source.")
        stream = rows.new_rows(self.run, sources, reading, keep)
        if reasons:
            model, schema = self.of_target(self.schema.target_position(options.of_target))
            stream = rows.with_reasons(stream, Shapley(model, schema, self.reference), schema, reasons)
        return (
            pa.table({**columns, **rows.prediction_columns(outputs, self.heads)}).select([*keep, *added])
            for outputs, columns in self._score(stream)
        )

    def of_target(self, position: int) -> tuple[RowModel, Schema]:
        """The model and the schema of one target alone."""
        return cast(RowModel, self.module), self.schema

    def write_extra_files(self, dataset: Dataset) -> None:
        write_reference(self.run, dataset)

    def load_reference(self, find_dataset: Callable[[], Dataset]) -> None:
        self.reference = read_reference(self.run) or reference_of(find_dataset())

    def export(self, folder: Path) -> None:
        from cluster.scoring.onnx_pipeline import write_export

        validation = self._validation()
        by_target = validation.get("targets") or {self.schema.target.name: validation}
        thresholds = {name: own["thresholds"] for name, own in by_target.items() if own.get("thresholds")}
        outputs = [name for head in self.heads for name in self.heads.names(head)]
        write_export(self.run, _Exported(self), folder, {"outputs": outputs, "thresholds": thresholds})

    def exportable(self) -> nn.Module:
        """The module, in a form that ONNX can hold."""
        return self.module

    def _score(self, stream: Iterable[rows.EncodedRows]) -> Iterator[Scored]:
        """The model's outputs for all rows, in order and in batches."""
        for some in stream:
            for batch in some.batches(rows.batch_rows(self.schema)):
                yield score_rows(cast(RowModel, self.module), batch.codes, batch.numbers), batch.columns

    def _validation(self) -> dict[str, Any]:
        """The best model's validation scores, with the thresholds that were chosen for a rare class."""
        return RunRecord.load(self.home).valid or {}

    def _new_metrics(self, **settings: Any) -> "HeadScores":
        from t2g.metrics.scores import HeadScores

        return HeadScores(self.heads, loss=self.row_losses, sync_on_compute=False, **settings).to(self.device)

    def _update(self, metrics: "HeadScores", outputs: Tensor, columns: Mapping[str, Any]) -> None:
        extras = (send(columns[name], self.device) if name in columns else None for name in EXTRA_COLUMNS.values())
        metrics.update(outputs, send(columns["label"], self.device), *extras)

    def _measure(self, batches: Iterable[Scored], metrics: "HeadScores") -> dict[str, Any]:
        """Add the batches to the metrics, and return the scores as JSON holds them."""
        from t2g.metrics.scores import plain_scores

        for batch in batches:
            self._update(metrics, *batch)
        scores = plain_scores(metrics.compute())
        metrics.reset()  # which removes any temporary files
        return scores


def _with_extras(batches: Iterator[Scored]) -> tuple[Iterator[Scored], set[str]]:
    """The batches, of which there is at least one, and the extras that their rows have."""
    outputs, columns = next(batches)
    return chain([(outputs, columns)], batches), {extra for extra, name in EXTRA_COLUMNS.items() if name in columns}
