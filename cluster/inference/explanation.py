"""`t2g explain`: rank and test a run's pairs of columns on its held-out rows, and write the report."""

import errno
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import numpy as np
import pyarrow as pa

from cluster.core.options import ExplainOptions, refuse_item_options
from cluster.core.run_folder import COMMUNITIES_FILE, INTERACTIONS_FILE, NEIGHBOURS_FILE, REPORT_FILE, RunRecord
from cluster.families.group_fhim import explanation as group_explanation
from cluster.families.items import explanation as item_explanation
from cluster.families.networks.page import render
from cluster.inference.scoring import load_best
from cluster.runs.opening import find_dataset
from data_pipeline.core.options import ReadOptions, flag
from data_pipeline.core.warning import warn
from data_pipeline.dataset.folder import Dataset
from data_pipeline.readers.writing import write_tables
from data_pipeline.storage.atomic import copy_all_or_none
from fhim.groups.gmt import write_gmt
from t2g.interactions.communities import communities
from t2g.interactions.probe import Probe
from t2g.interactions.ranking import rank_pairs
from t2g.items.network import ItemNetwork
from t2g.nn.network import Network

SAMPLE_CELLS = 8_000_000
MOST_ROWS = 200_000
FILE_KEYS = {REPORT_FILE: "report", COMMUNITIES_FILE: "communities", NEIGHBOURS_FILE: "neighbours"}
"""The keys under which the result gives the paths of files."""


def explain(run: Path, options: ExplainOptions, reading: ReadOptions | None = None) -> dict[str, Any]:
    """Its files reach the run folder together at the end, so a failure leaves none."""
    with TemporaryDirectory(prefix="t2g-") as name:
        staged = Path(name)
        result, page = _explain_model(run, staged, options, reading or ReadOptions())
        (staged / REPORT_FILE).write_text(page, encoding="utf-8")
        if result["pairs"]:
            write_tables(staged / INTERACTIONS_FILE, [pa.Table.from_pylist(result["pairs"])])
        files = sorted(staged.iterdir())
        folder = _publish(files, run)
    return result | {FILE_KEYS[file.name]: str(folder / file.name) for file in files if file.name in FILE_KEYS}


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


def _explain_model(
    run: Path, staged: Path, options: ExplainOptions, reading: ReadOptions
) -> tuple[dict[str, Any], str]:
    """The result and the report's page. Other files go into `staged`."""
    model = load_best(run, options)
    if isinstance(model, ItemNetwork):
        _warn_of_ignored(options, "error_rate", "resamples", "dataset")
        return item_explanation.explain(run, model, reading, options, staged)
    refuse_item_options(options, "names")
    dataset = find_dataset(run, RunRecord.load(run), options.dataset, options, "with --dataset")
    _warn_of_ignored(options, "neighbours")
    if isinstance(model, Network):
        _warn_of_ignored(options, "resamples")
        return _explain_network(run, staged, Probe(model), dataset, options)
    return group_explanation.explain(run, dataset, options)


def _warn_of_ignored(options: ExplainOptions, *names: str) -> None:
    for name in names:
        if getattr(options, name) != getattr(ExplainOptions, name):
            warn(f"{flag(name)} has no effect on this run's model.")


def _explain_network(
    run: Path, staged: Path, probe: Probe, dataset: Dataset, options: ExplainOptions
) -> tuple[dict[str, Any], str]:
    count = min(MOST_ROWS, SAMPLE_CELLS // len(dataset.schema.features))
    measuring, split = dataset.sample("valid", count, options.seed), "test" if dataset.rows["test"] else "valid"
    if split == "test":
        confirming = dataset.sample("test", count, options.seed)
    else:
        halves = np.array_split(np.arange(len(measuring.row)), 2)
        measuring, confirming = measuring.take(halves[0]), measuring.take(halves[len(measuring.row) > 1])
    ranking = rank_pairs(probe, measuring, confirming, options.error_rate)
    result: dict[str, Any] = {"pairs": ranking.pairs, "error_rate": options.error_rate, "split": split}
    result["columns"] = [{"name": name, "importance": value} for name, value in ranking.importance.items()]
    if ranking.graph is not None:
        found = enumerate(communities(ranking.graph, options.seed), 1)
        named = ((f"community{i}", [probe.columns[place] for place in places]) for i, places in found)
        write_gmt(staged / COMMUNITIES_FILE, dict(named), "closely linked in the learned graph")
    return result, render(run, probe, ranking, result, confirming, dataset.vocabulary()["value"])
