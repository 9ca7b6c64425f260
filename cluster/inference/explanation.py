"""`t2g explain`: ask a run's model what interacts, and write the report."""

import errno
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import pyarrow as pa

from cluster.core.options import ExplainOptions
from cluster.core.run_folder import (
    COMMUNITIES_FILE,
    INTERACTIONS_FILE,
    MODEL_FILE,
    NEIGHBOURS_FILE,
    REPORT_FILE,
    RunRecord,
)
from cluster.inference.loading import load_best
from cluster.runs.opening import find_dataset
from cluster.scoring.trained import ExplainRequest
from data_pipeline.core.options import ReadOptions
from data_pipeline.core.warning import warn
from data_pipeline.readers.writing import write_tables
from data_pipeline.storage.archives import stored_model_name
from data_pipeline.storage.atomic import copy_all_or_none

FILE_KEYS = {REPORT_FILE: "report", COMMUNITIES_FILE: "communities", NEIGHBOURS_FILE: "neighbours"}
"""The keys under which the result gives the paths of files."""


def explain(run: Path, options: ExplainOptions, reading: ReadOptions | None = None) -> dict[str, Any]:
    """The files reach the run folder together at the end, so a failure leaves none."""
    model = load_best(run, options.device)
    dataset_finder = partial(find_dataset, run, RunRecord.load(run), options.dataset, options, "with --dataset")
    with TemporaryDirectory(prefix="t2g-") as temporary:
        staging = Path(temporary)
        result, page = model.explain(ExplainRequest(options, reading or ReadOptions(), staging, dataset_finder))
        (staging / REPORT_FILE).write_text(page, encoding="utf-8")
        if result["pairs"]:
            write_tables(staging / INTERACTIONS_FILE, [pa.Table.from_pylist(result["pairs"])])
        files = sorted(staging.iterdir())
        folder = _publish(files, run)
    paths = {FILE_KEYS[file.name]: str(folder / file.name) for file in files if file.name in FILE_KEYS}
    return result | paths | {"model": stored_model_name(run / MODEL_FILE)}


def _publish(files: list[Path], run: Path) -> Path:
    """Returns the folder that took the files: the run's, or a new one if that is read-only."""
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
