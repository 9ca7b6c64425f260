"""A trained model of a table, which gets evaluation, prediction, a jackknife and export from one torch module."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from hashlib import sha256
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from cluster.options import EvaluateOptions, PredictOptions
from cluster.run_folder import TEST_PREDICTIONS_FILE, RunRecord
from cluster.scoring import reasons
from cluster.scoring.onnx_export import OnnxInputs, write_export
from cluster.scoring.rows import (
    EncodedRows,
    Files,
    ScoredRows,
    batch_rows,
    kept_names,
    labelled_rows,
    new_rows,
    prediction_columns,
    refuse_log_options,
    score_stream,
    test_rows,
    validation_rows,
)
from cluster.scoring.trained import Resampled, TrainedModel
from data_pipeline.dataset.folder import Dataset, as_array
from data_pipeline.dataset.schema import Schema, Target
from data_pipeline.errors import InputError
from data_pipeline.options import ReadOptions
from data_pipeline.progress import warn
from data_pipeline.readers.writing import write_tables
from t2g.explain.reference import read_reference, reference_of, write_reference
from t2g.heads import Heads
from t2g.metrics.definitions import GROUPS, METRICS, WEIGHTS
from t2g.metrics.group_auc import GroupAuc
from t2g.model.network import RowModel
from t2g.tasks import RowLoss

if TYPE_CHECKING:
    from t2g.metrics.scores import HeadScores


def resample(batches: Iterable[ScoredRows], target: Target, extras: Collection[str]) -> Resampled:
    """Jackknife batches with the column `label`, and any of `row`, `weight` and `group`. A group is in one block."""
    from t2g.metrics.scores import BlockScores

    blocks = BlockScores(target, extras)
    digests = {"label": sha256(), "row": sha256()}
    with closing(GroupAuc()) as group_auc:
        for outputs, columns in batches:
            labels = columns["label"]
            weights = columns["weight"].double() if WEIGHTS in extras else torch.ones_like(labels)
            groups = columns["group"] if GROUPS in extras else None
            for name in digests.keys() & columns.keys():
                digests[name].update(np.asarray(columns[name]).tobytes())
            if groups is not None:
                group_auc.add(groups.numpy(), outputs[:, 0].cpu().numpy(), labels.numpy(), weights.numpy())
            blocks.update(outputs, labels, weights, groups)
        scores, *without_block = blocks.jackknife(group_auc)
    return Resampled(scores, without_block, blocks.rows, "".join(each.hexdigest() for each in digests.values()))


class TableModel(TrainedModel):
    """Scores rows with `module(codes, numbers)`.

    The module takes codes (rows, features) and numbers (rows, numeric features). It returns logits, or values in
    deviations from the target's mean, as (rows, outputs) in float64. Its tensor `bias` tells its device.
    """

    def __init__(self, run: Path, module: nn.Module, device: torch.device) -> None:
        super().__init__(run)
        self.module = module.to(device)
        self.device = device
        self.heads = Heads(self.schema)
        self.row_losses: RowLoss | None = None
        """The loss that the model was trained on, if it is not the task's own."""

    def validation_scores(self, dataset: Dataset) -> dict[str, Any]:
        return self._measure(validation_rows(dataset), self._new_metrics())

    def write_test_predictions(self, dataset: Dataset) -> dict[str, Any]:
        metrics = self._new_metrics(validation=self._validation())
        tables = self._prediction_tables(test_rows(dataset), metrics)
        write_tables(self.run / TEST_PREDICTIONS_FILE, tables, replace=True)
        return _as_json(metrics)

    def evaluate(
        self, source: Dataset | Sequence[str], reading: ReadOptions, options: EvaluateOptions
    ) -> dict[str, Any]:
        rows, extras = self._labelled_rows(source, reading, options)
        scores = self._measure(rows, self._new_metrics(extras=extras, validation=self._validation()))
        _warn_of_undefined(scores, self.schema.target, options.group_by)
        return scores

    def labelled_outputs(self, sources: Files, reading: ReadOptions, options: EvaluateOptions) -> Iterator[pa.Table]:
        """The first half of `evaluate`, which workers can share: each row's outputs, label, weight and group."""
        self._check_evaluation(options)
        rows = map(_with_columns, labelled_rows(self.run, self.home, sources, reading, options.group_by))
        for outputs, columns in self._score(rows, None):
            yield pa.table({name: _as_column(values) for name, values in (columns | {"outputs": outputs}).items()})

    def evaluate_outputs(self, tables: Iterable[pa.Table], options: EvaluateOptions) -> dict[str, Any]:
        """The second half of `evaluate`, which scores the outputs. There is at least one table."""
        metrics = None
        for batch in chain.from_iterable(table.to_batches() for table in tables):
            columns = {name: torch.tensor(as_array(batch[name]), device=self.device) for name in batch.schema.names}
            if metrics is None:
                extras = {extra for extra, name in ((WEIGHTS, "weight"), (GROUPS, "group")) if name in columns}
                metrics = self._new_metrics(extras=extras, validation=self._validation())
            metrics.update(columns["outputs"], columns["label"], columns.get("weight"), columns.get("group"))
        assert metrics is not None
        scores = _as_json(metrics)
        _warn_of_undefined(scores, self.schema.target, options.group_by)
        return scores

    def resample(
        self, source: Dataset | Sequence[str], reading: ReadOptions, options: EvaluateOptions, weighted: bool
    ) -> Resampled:

        rows, extras = self._labelled_rows(source, reading, options)
        wanted = {WEIGHTS: weighted, GROUPS: options.group_by}
        extras = {extra for extra in extras if wanted[extra]}
        scored = (_of_first_target(each, self.heads) for each in self._score(map(_with_columns, rows), None))
        return resample(scored, self.schema.target, extras)

    def predict(self, sources: Sequence[str], out: Path, reading: ReadOptions, options: PredictOptions) -> int:
        return write_tables(out, self.predictions(sources, reading, options))

    def predictions(self, sources: Files, reading: ReadOptions, options: PredictOptions) -> Iterator[pa.Table]:
        reason_columns = reasons.reason_names(self.schema, options.reasons) if options.reasons else []
        added = [*prediction_columns(torch.zeros(0, self.heads.outputs), self.heads), *reason_columns]
        keep = kept_names(options, added)
        rows = new_rows(self.run, sources, reading, keep)
        if reason_columns:
            model, schema = self.of_target(self.schema.target_position(options.of_target))
            rows = reasons.Reasons(model, schema, self.reference, reason_columns).add(rows)
        return (table.select([*keep, *added]) for table in self._prediction_tables(rows))

    def write_reference(self, dataset: Dataset) -> None:
        write_reference(self.run, dataset)

    def load_reference(self, find_dataset: Callable[[], Dataset]) -> None:
        self.reference = read_reference(self.run) or reference_of(find_dataset())

    def export(self, folder: Path) -> None:
        write_export(self.run, self.onnx_module(), folder, self._decision_facts())

    def _decision_facts(self) -> dict[str, Any]:
        """The columns of the ONNX file's output, and the thresholds for each target that has some."""
        validation = self._validation()
        by_target = validation.get("targets") or {self.schema.target.name: validation}
        thresholds = {name: own["thresholds"] for name, own in by_target.items() if own.get("thresholds")}
        return {"outputs": [name for head in self.heads for name in self.heads.names(head)], "thresholds": thresholds}

    def onnx_module(self) -> nn.Module:
        """The module that becomes model.onnx. It has the inputs and the output that `OnnxInputs` describes."""
        return OnnxInputs(self.module, self.schema)

    def _score(self, rows: Iterable[EncodedRows], metrics: "HeadScores | None") -> Iterator[ScoredRows]:
        return score_stream(cast(RowModel, self.module), rows, batch_rows(self.schema), metrics)

    def _labelled_rows(
        self, source: Dataset | Sequence[str], reading: ReadOptions, options: EvaluateOptions
    ) -> tuple[Iterator[EncodedRows], set[str]]:
        """The rows to judge the model on, and the extras that they have."""
        self._check_evaluation(options)
        target = self.schema.target
        if not isinstance(source, Dataset):
            rows = labelled_rows(self.run, self.home, source, reading, options.group_by)
        elif options.group_by in (None, target.group):
            rows = test_rows(source, warn_of_drift=True)
        else:
            from cluster.scoring.regrouping import regrouped

            rows = regrouped(test_rows(source, warn_of_drift=True), source, str(options.group_by))
        first = next(rows, None)
        if first is None:
            assert not isinstance(source, Dataset)
            raise InputError(f"{' '.join(source)} has no rows with a label.")
        extras = {WEIGHTS: first.weights, GROUPS: first.groups}
        return chain([first], rows), {extra for extra, values in extras.items() if values is not None}

    def _check_evaluation(self, options: EvaluateOptions) -> None:
        refuse_log_options(options, "negatives")
        target = self.schema.target
        if options.group_by and target.task != "binary":
            raise InputError(f"--group-by gives an AUC, which needs two classes. {target.name!r} is {target.task}.")

    def _validation(self) -> dict[str, Any]:
        """The best model's validation scores, with the thresholds that were chosen for a rare class."""
        return RunRecord.load(self.home).valid or {}

    def of_target(self, position: int) -> tuple[RowModel, Schema]:
        """The model and the schema of one target alone."""
        return cast(RowModel, self.module), self.schema

    def _measure(self, rows: Iterable[EncodedRows], metrics: "HeadScores") -> dict[str, Any]:
        for _ in self._score(rows, metrics):
            pass
        return _as_json(metrics)

    def _prediction_tables(
        self, rows: Iterable[EncodedRows], metrics: "HeadScores | None" = None
    ) -> Iterator[pa.Table]:
        for scored in self._score(rows, metrics):
            yield pa.table(scored.columns | prediction_columns(scored.outputs, self.heads))

    def _new_metrics(self, **settings: Any) -> "HeadScores":
        from t2g.metrics.scores import HeadScores

        return HeadScores(self.heads, loss=self.row_losses, sync_on_compute=False, **settings).to(self.device)


def _as_column(values: torch.Tensor) -> pa.Array:
    flat = pa.array(values.cpu().numpy().ravel())
    return flat if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(flat, values.shape[1])


def _of_first_target(scored: ScoredRows, heads: Heads) -> ScoredRows:
    first = heads.all[0]
    columns = scored.columns | {"label": first.labels(scored.columns["label"], heads.has_several_targets)}
    has_label = ~columns["label"].isnan().numpy()
    own = {name: values[has_label] for name, values in columns.items()}
    return ScoredRows(scored.outputs[:, first.columns].cpu()[has_label], own)


def _with_columns(rows: EncodedRows) -> EncodedRows:
    """Move the rows' numbers, labels, weights and groups into the columns that come out beside their outputs."""
    columns = {"row": rows.columns.get("row"), "label": rows.labels, "weight": rows.weights, "group": rows.groups}
    return replace(rows, columns={name: values for name, values in columns.items() if values is not None})


def _as_json(metrics: "HeadScores") -> dict[str, Any]:
    from t2g.metrics.scores import plain_scores

    scores = plain_scores(metrics.compute())
    metrics.reset()  # which removes any temporary files
    return scores


def _warn_of_undefined(scores: dict[str, Any], target: Target, group_by: str | None) -> None:
    undefined = [name for name in METRICS if name in scores and scores[name] is None]
    if undefined == ["group_auc"]:
        column = group_by or target.group
        warn(f"no value of {column!r} has both classes among these rows, so group_auc is not defined.", column)
    elif undefined:
        rows = "these rows" if not METRICS[undefined[0]].is_weighted else "those of these rows that have a weight"
        warn(f"{rows} all have the same target, so some scores are not defined: {', '.join(undefined)}.", target.name)
