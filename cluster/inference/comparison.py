"""`t2g compare`: runs side by side on the same rows, with an interval for each difference."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from cluster.families.registry import ignored_by
from cluster.inference.scoring_runs import load_scored, load_shipped
from cluster.options import CompareOptions
from cluster.run_folder import RunRecord
from cluster.runs.configuration import Configuration
from cluster.runs.opening import find_dataset
from cluster.scoring.trained import Resampled
from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.schema import Schema, Target
from data_pipeline.errors import InputError
from data_pipeline.options import ReadOptions
from data_pipeline.progress import warn
from data_pipeline.storage.atomic import FRAMES
from t2g.metrics.intervals import MIN_BLOCKS, margin

OTHER_ROWS = "Name labelled rows that none of the runs has trained on, with --on."


def compare(runs: Sequence[Path], reading: ReadOptions, options: CompareOptions) -> dict[str, Any]:
    """Compare each later run with the first. One run at a time is in memory."""
    if len(runs) < 2:
        raise InputError("name two runs or more, each as an argument of its own. The others are set against the first.")
    records = [RunRecord.load(run) for run in runs]
    targets = [Schema.load(run).target for run in runs]
    _refuse_other_targets(runs, targets)
    sources = [options.on or _dataset(run, record, options) for run, record in zip(runs, records, strict=True)]
    groups = {target.group for target in targets}
    if not (options.group_by or options.on) and len(groups) == 1 and targets[0].task == "binary":
        options = replace(options, group_by=groups.pop())
    is_weighted = len({target.weight for target in targets}) == 1
    if not is_weighted:
        warn("the runs do not share a --weight column, so each row counts once in every score.")

    load = load_shipped if options.on else load_scored
    resampled: list[Resampled] = []
    for run, source in zip(runs, sources, strict=True):
        resampled.append(load(run, options.device).resample(source, reading, options, is_weighted))
        if resampled[-1].digest != resampled[0].digest:
            raise InputError(f"{run} and {runs[0]} are not tested on the same rows. {OTHER_ROWS}")
    first = resampled[0]
    if len(first.without_block) < MIN_BLOCKS:
        warn("there are too few rows, or too few groups, for an interval.", options.group_by)
    return {
        "runs": list(map(str, runs)),
        "rows": first.rows,
        "split": sources[0].split if isinstance(sources[0], Dataset) else None,
        "confidence": options.confidence,
        "options": _differing([_settings(run, record, options) for run, record in zip(runs, records, strict=True)]),
        "scores": [{"rows": each.rows} | each.scores for each in resampled],
        "differences": [
            {"run": str(run), "metric": metric} | difference(first, other, metric, options.confidence)
            for run, other in zip(runs[1:], resampled[1:], strict=True)
            for metric in first.scores
        ],
    }


def difference(first: Resampled, other: Resampled, metric: str, confidence: float) -> dict[str, float | None]:
    """A metric's difference, with a paired delete-a-group jackknife interval: both runs leave out the same blocks."""

    def change(before: dict[str, Any], after: dict[str, Any]) -> float:
        return np.nan if None in (before[metric], after[metric]) else after[metric] - before[metric]

    estimate = change(first.scores, other.scores)
    changes = np.array([change(*pair) for pair in zip(first.without_block, other.without_block, strict=True)])
    half = margin(changes, confidence)
    values = {"difference": estimate, "low": estimate - half, "high": estimate + half}
    return {name: float(value) if np.isfinite(value) else None for name, value in values.items()}


def _refuse_other_targets(runs: Sequence[Path], targets: list[Target]) -> None:
    def described(target: Target) -> str:
        classes = f", classes {', '.join(target.classes[:8])}" if target.classes else ""
        return f"{target.name!r} ({target.task}{classes})"

    first = targets[0]
    for run, target in zip(runs, targets, strict=True):
        if (target.name, target.task, target.classes) != (first.name, first.task, first.classes):
            raise InputError(
                f"{run} predicts {described(target)} and {runs[0]} {described(first)}, so their scores do not compare."
            )


def _dataset(run: Path, record: RunRecord, options: CompareOptions) -> Dataset:
    dataset = find_dataset(run, record, None, options, "with 't2g resume --dataset', or name labelled rows with --on")
    if not dataset.rows["test"]:
        raise InputError(f"{dataset.folder} has no test rows. {OTHER_ROWS}")
    return dataset


def _settings(run: Path, record: RunRecord, options: CompareOptions) -> dict[str, Any]:
    """The options that had an effect on a run. Those of its preparation are the dataset's, if that is still there."""
    config = Configuration.load(run)
    preparing = {"source": config.sources} | asdict(config.preparing)
    with suppress(InputError):
        stored = find_dataset(run, record, None, options, "").options
        preparing = {name: stored.get(name, value) for name, value in preparing.items()}
    for name in ("source", "valid", "test"):
        preparing[name] = list(map(_source_name, preparing[name]))
    preparing["split_seed"] = preparing.pop("seed")
    ignored = ignored_by(config.model.model)
    values = preparing | asdict(config.model) | asdict(config.training)
    return {name: list(own) if isinstance(own, tuple) else own for name, own in values.items() if name not in ignored}


def _source_name(source: str) -> str:
    """A source's name. A data frame goes by its content's name, since each run has its own copy."""
    path = PurePath(source)
    return f"data frame {path.stem}" if path.parent.name == FRAMES else source


def _differing(settings: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """Each option that differs between the runs that have it, with its value in each run, or None."""
    differing = {}
    for name in dict.fromkeys(name for each in settings for name in each):
        values = [each[name] for each in settings if name in each]
        if any(value != values[0] for value in values):
            differing[name] = [each.get(name) for each in settings]
    return differing
