"""`t2g evaluate`: a run's scores on its test split, or on other labelled rows."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cluster.core.options import EvaluateOptions
from cluster.core.run_folder import CONFIG_FILE, RunRecord
from cluster.inference.loading import Workers, load_for, load_scored
from cluster.runs.configuration import Configuration
from cluster.runs.opening import find_dataset
from cluster.scoring.table_model import TableModel
from data_pipeline.core.errors import InputError
from data_pipeline.core.options import ReadOptions
from data_pipeline.core.warning import warn
from data_pipeline.dataset.folder import Dataset, is_dataset
from data_pipeline.dataset.schema import Target
from data_pipeline.storage.locations import location
from t2g.metrics import METRICS, WEIGHTS


def evaluate(
    run: Path, sources: Sequence[str], reading: ReadOptions, options: EvaluateOptions, workers: Workers | None = None
) -> dict[str, Any]:
    """sources: labelled files, or the new place of the run's dataset, or nothing."""
    names_a_dataset = len(sources) == 1 and is_dataset(location(sources[0]))
    if names_a_dataset or not sources:
        if workers:
            warn("only files are spread over workers, so one process scores the dataset's test rows.")
        model = load_scored(run, options.device)
        dataset = _dataset_with_test_rows(run, sources, options)
        return model.evaluate(dataset, reading, options) | {"split": dataset.split}
    model, workers = load_for(run, options.device, workers)
    if workers:
        from cluster.inference.spreading import SpreadScoring  # only reading files needs Polars

        assert isinstance(model, TableModel)
        scores = model.evaluate_outputs(SpreadScoring(model, sources, reading, options).tables(workers), options)
    else:
        scores = model.evaluate(sources, reading, options)
    target = model.schema.target
    if not any(METRICS[name].needs == WEIGHTS for name in scores.keys() & METRICS.keys()):
        _warn_of_weights(run, target)
    if target.group and target.task == "binary" and "group_auc" not in scores:
        warn(f"these rows lack the column {target.group!r}, so they have no group_auc.", target.group)
    return scores | {"split": RunRecord.load(run).split, "source": list(sources)}


def _dataset_with_test_rows(run: Path, sources: Sequence[str], options: EvaluateOptions) -> Dataset:
    given = sources[0] if sources else None
    dataset = find_dataset(run, RunRecord.load(run), given, options, "or a labelled file")
    if not dataset.rows["test"]:
        raise InputError(f"{dataset.folder} has no test rows. Name a labelled file.")
    return dataset


def _warn_of_weights(run: Path, target: Target) -> None:
    """Schema version 1 does not name the weight column. The run's configuration may, or the mean weight shows it."""
    column = target.weight
    if column is None and (run / CONFIG_FILE).exists():
        column = Configuration.load(run).preparing.weight
    if column or target.mean_weight != 1:
        weights = f"the weight column {column!r}" if column else "the weight column"
        warn(f"{weights} counted in training, but was not found in these rows: each row counts once.", column)
