"""`t2g explain`: ask a run's model what interacts, and write the report."""

import errno
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import pyarrow as pa

from cluster.families.registry import family_of_run
from cluster.inference.scoring_runs import load_scored
from cluster.launch.node import tune_malloc
from cluster.options import ExplainOptions
from cluster.run_folder import COMMUNITIES_FILE, INTERACTIONS_FILE, NEIGHBOURS_FILE, REPORT_FILE, RunRecord
from cluster.runs.opening import find_dataset
from cluster.scoring.trained import ExplainRequest, ModelExplanation, TrainedModel
from data_pipeline.dataset.schema import Schema
from data_pipeline.errors import InputError
from data_pipeline.options import ReadOptions
from data_pipeline.progress import warn
from data_pipeline.readers.writing import write_tables
from data_pipeline.storage.archives import MODEL_FILE, stored_model_name
from data_pipeline.storage.atomic import copy_all_or_none

FILE_KEYS = {REPORT_FILE: "report", COMMUNITIES_FILE: "communities", NEIGHBOURS_FILE: "neighbours"}
"""The keys under which the result gives the paths of files."""


def explain(
    run: Path, options: ExplainOptions, reading: ReadOptions | None = None, others: Sequence[Path] = ()
) -> dict[str, Any]:
    """Explain a run. Its files arrive together at the end, so a failure leaves none. The others' folders get none."""

    def ask(model: TrainedModel, staging: Path, results: Sequence[dict[str, Any]] = ()) -> ModelExplanation:
        finder = partial(find_dataset, model.run, RunRecord.load(model.run), options.dataset, options, "with --dataset")
        return model.explain(ExplainRequest(options, reading or ReadOptions(), staging, finder, results))

    tune_malloc()
    model = load_scored(run, options.device)
    _require_alike(run, others)
    with TemporaryDirectory(prefix="t2g-") as temporary, TemporaryDirectory(prefix="t2g-") as discarded:
        other_results = [ask(load_scored(other, options.device), Path(discarded)).result for other in others]
        staging = Path(temporary)
        result, page = ask(model, staging, other_results)
        (staging / REPORT_FILE).write_text(page, encoding="utf-8")
        if result["pairs"]:
            write_tables(staging / INTERACTIONS_FILE, [pa.Table.from_pylist(result["pairs"])])
        files = sorted(staging.iterdir())
        folder = _publish(files, run)
    paths = {FILE_KEYS[file.name]: str(folder / file.name) for file in files if file.name in FILE_KEYS}
    return result | paths | {"model": stored_model_name(run / MODEL_FILE)}


def _require_alike(run: Path, others: Sequence[Path]) -> None:
    if not others:
        return
    if len({each.resolve() for each in (run, *others)}) <= len(others):
        raise InputError("a run is named twice. Stability takes the runs of different seeds or folds.")
    schema = Schema.load(run)
    if schema.is_log:
        raise InputError(f"{run} is a model of items, whose pairs are not tested. Explain one run at a time.")
    for other in others:
        RunRecord.load(other)  # which refuses a folder that is not a run
        own = Schema.load(other)
        if (own.target.name, set(own.columns)) != (schema.target.name, set(schema.columns)):
            raise InputError(f"{other} has other columns or another target than {run}, so their pairs differ.")
        if family_of_run(other) is not family_of_run(run):
            raise InputError(f"{other} and {run} are models of different families, so their pairs differ.")


def _publish(files: list[Path], run: Path) -> Path:
    """Copy the files into the run folder, or into a new one if that is read-only, and return the folder."""
    try:
        copy_all_or_none(files, run)
        return run
    except OSError as error:
        if not isinstance(error, PermissionError) and error.errno != errno.EROFS:
            raise
    folder = Path(mkdtemp(prefix="t2g-report-"))
    copy_all_or_none(files, folder)
    warn(f"{run} is read-only, so the report and its files are in {folder}.")
    return folder
