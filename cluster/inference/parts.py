"""One worker's share of a `predict` or an `evaluate`: it scores parts of the source, each into a file of its own."""

import hashlib
import json
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa

from cluster.core.options import EvaluateOptions, PredictOptions
from cluster.core.outcomes import JobFailed, JobStopped
from cluster.families.registry import family_of
from cluster.launchers.plan import ScoringPlan, WorkerInfo
from cluster.runs.opening import find_dataset_for_reasons
from cluster.scoring.table_model import TableModel
from data_pipeline.core.errors import InputError
from data_pipeline.core.options import ReadOptions
from data_pipeline.core.progress import no_bars, progress_bar
from data_pipeline.encoding.stream import SourcePart
from data_pipeline.readers.table import FileSplit, Table
from data_pipeline.readers.text import CutInQuotes
from data_pipeline.storage.atomic import replacing
from data_pipeline.storage.locations import names_in, open_bytes
from t2g.devices.opening import open_device
from t2g.own_models import naming

WORK_FILE = "work"


@dataclass(frozen=True)
class Scoring:
    """What is to be done with each part of a source."""

    run: Path
    model: str
    reading: ReadOptions
    options: PredictOptions | EvaluateOptions
    table: Table

    def tables(self, model: TableModel, part: SourcePart) -> Iterator[pa.Table]:
        if isinstance(self.options, PredictOptions):
            return model.predictions(part, self.reading, self.options)
        return model.labelled_outputs(part, self.reading, self.options)


def write_work(folder: Path, scoring: Scoring, parts: Sequence[Sequence[FileSplit]]) -> str:
    """Returns the file's checksum. Workers get that from their launcher, and unpickle no other content."""
    content = pickle.dumps((scoring, parts))
    with replacing(folder / WORK_FILE) as partial:
        partial.write_bytes(content)
    return hashlib.sha256(content).hexdigest()


def _read_work(plan: ScoringPlan) -> tuple[Scoring, Sequence[Sequence[FileSplit]]]:
    content = (plan.folder / WORK_FILE).read_bytes()
    if hashlib.sha256(content).hexdigest() != plan.checksum:
        raise JobFailed(f"{plan.folder / WORK_FILE} has changed since this job wrote it.")
    return pickle.loads(content)


def score_parts(plan: ScoringPlan, worker: WorkerInfo, signals: list[int]) -> None:
    """Workers take the parts in turn. After a restart they pass over those that are done."""
    scoring, parts = _read_work(plan)
    done = set(names_in(plan.folder))
    own = range(worker.rank, len(parts), plan.world_size)
    with naming([scoring.model]), progress_bar("score", len(own), unit=" parts", disable=worker.rank > 0) as bar:
        model = family_of(scoring.model).load_shipped(scoring.run, open_device(plan.device, worker.local_rank))
        assert isinstance(model, TableModel)
        options = scoring.options
        if isinstance(options, PredictOptions) and options.reasons:
            model.load_reference(lambda: find_dataset_for_reasons(scoring.run, options.dataset))
        for number in own:
            if f"{number}.json" not in done:
                with no_bars():
                    _score_part(scoring, model, parts[number], plan.folder, number, signals)
            bar.update()


def _score_part(
    scoring: Scoring, model: TableModel, splits: Sequence[FileSplit], folder: Path, number: int, signals: list[int]
) -> None:
    part = SourcePart(scoring.table, splits)
    result: dict[str, Any]
    try:
        has_rows = _write_rows(folder / f"{number}.arrow", scoring.tables(model, part), signals)
        result = {"has_rows": has_rows, "findings": [tally.findings() for tally in part.tallies]}
    except CutInQuotes:
        result = {"cut_in_quotes": True}
    except InputError as error:
        within = splits[0].within
        if not within or not within.start:
            raise
        result = {"error": str(error)}  # which is none, if the split before has ended inside a value
    with replacing(folder / f"{number}.json") as partial:
        partial.write_text(json.dumps(result))


def _write_rows(path: Path, tables: Iterator[pa.Table], signals: list[int]) -> bool:
    first = next(tables, None)
    if first is None:
        return False
    with replacing(path) as partial, partial.open("wb") as file, pa.ipc.new_stream(file, first.schema) as writer:
        for table in chain([first], tables):
            if signals:
                raise JobStopped(signals[0])
            writer.write_table(table)
    return True


def read_result(folder: Path, number: int) -> dict[str, Any]:
    return json.loads((folder / f"{number}.json").read_bytes())


def read_rows(folder: Path, number: int) -> Iterator[pa.Table]:
    with open_bytes(folder / f"{number}.arrow") as file:
        for batch in pa.ipc.open_stream(file):
            yield pa.Table.from_batches([batch])
