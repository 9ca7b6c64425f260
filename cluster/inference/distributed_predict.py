"""`predict` and `evaluate` on several workers: each scores parts of the source, which are then joined in order."""

import hashlib
import json
import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import chain, groupby
from pathlib import Path
from secrets import token_hex
from typing import Any

import pyarrow as pa
import torch

from cluster.families.registry import family_of
from cluster.inference.scoring_runs import Workers
from cluster.launch.plan import ScoringPlan, WorkerInfo
from cluster.options import EvaluateOptions, JobOptions, PredictOptions
from cluster.outcomes import JobFailed, JobStopped
from cluster.runs.opening import find_dataset_for_reasons
from cluster.scoring.table_model import Scored, TableModel
from data_pipeline.dataset.folder import as_array
from data_pipeline.encoding.encoder import Encoder
from data_pipeline.encoding.stream import SourcePart, cut_into_parts
from data_pipeline.errors import InputError
from data_pipeline.options import ReadOptions
from data_pipeline.progress import log, no_bars, progress_bar, warn
from data_pipeline.readers.table import FileSplit, Table
from data_pipeline.readers.text import CutInQuotes
from data_pipeline.storage.archives import MODEL_FILE, stored_model_name
from data_pipeline.storage.atomic import make_folder, replacing
from data_pipeline.storage.locations import absolute, ask_each, location, names_in, open_bytes, remove
from t2g.own_models import naming
from t2g.torch_devices import open_device

WORK_FILE = "work"
LARGEST_SPLIT_BYTES = 64_000_000
SMALLEST_SPLIT_BYTES = 32_000
PARTS_FOR_EACH_WORKER = 4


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
        batches = model.labelled_outputs(part, self.reading, self.options)
        return (_as_table({**columns, "outputs": outputs}) for outputs, columns in batches)


def _as_table(tensors: dict[str, torch.Tensor]) -> pa.Table:
    columns = {}
    for name, values in tensors.items():
        flat = pa.array(values.cpu().numpy().ravel())
        columns[name] = flat if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(flat, values.shape[1])
    return pa.table(columns)


def as_outputs(tables: Iterable[pa.Table]) -> Iterator[Scored]:
    """The scored rows of `evaluate`, from their tables."""
    for table in tables:
        columns = {name: torch.tensor(as_array(table[name].combine_chunks())) for name in table.column_names}
        yield columns["outputs"], columns


def score_parts(plan: ScoringPlan, worker: WorkerInfo, signals: list[int]) -> None:
    """Workers take the parts in turn. After a restart they pass over those that are done."""
    work = (plan.folder / WORK_FILE).read_bytes()
    # The checksum comes from the launcher, so a worker unpickles nothing but what its own job wrote.
    if hashlib.sha256(work).hexdigest() != plan.checksum:
        raise JobFailed(f"{plan.folder / WORK_FILE} has changed since this job wrote it.")
    scoring, parts = pickle.loads(work)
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
                    _score_part(scoring, model, parts[number], plan.folder / str(number), signals)
            bar.update()


def _score_part(scoring: Scoring, model: TableModel, splits: list[FileSplit], path: Path, signals: list[int]) -> None:
    """Write a part's rows, if it has any, to `path`.arrow, and then its findings or its error to `path`.json."""
    part = SourcePart(scoring.table, splits)
    result: dict[str, Any]
    try:
        has_rows = _write_rows(path.with_suffix(".arrow"), scoring.tables(model, part), signals)
        result = {"has_rows": has_rows, "findings": [tally.findings() for tally in part.tallies]}
    except CutInQuotes:
        result = {"cut_in_quotes": True}
    except InputError as error:
        within = splits[0].within
        if not within or not within.start:
            raise
        result = {"error": str(error)}  # which is none, if the split before has ended inside a value
    with replacing(path.with_suffix(".json")) as partial:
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


def spread_tables(
    model: TableModel,
    sources: Sequence[str],
    reading: ReadOptions,
    options: PredictOptions | EvaluateOptions,
    workers: Workers,
) -> Iterator[pa.Table]:
    """The scored rows in order, from one pass by a launcher's workers. This process only joins what they write."""
    table = Table(list(map(absolute, sources)), reading, Encoder.load(model.run).expected)
    name = stored_model_name(model.run / MODEL_FILE)
    scoring = Scoring(location(absolute(model.home)), name, reading, options, table)
    whole = SourcePart(table)  # it has no rows, and its tallies add up those of all parts
    list(scoring.tables(model, whole))  # which refuses the faults that the files' first lines show

    launcher, count, place = workers
    layout = launcher.layout(JobOptions(device=options.device, workers=count))
    even_bytes = sum(file.source.size for file in table.files) // (PARTS_FOR_EACH_WORKER * layout.world_size)
    parts = cut_into_parts(table, min(LARGEST_SPLIT_BYTES, max(SMALLEST_SPLIT_BYTES, even_bytes)), launcher.spread)
    work = pickle.dumps((scoring, parts))
    plan = ScoringPlan(
        **asdict(layout),
        run=absolute(place),
        job=token_hex(8),
        wait_seconds=launcher.options.wait_seconds,
        heartbeat_timeout=launcher.options.heartbeat_timeout,
        checksum=hashlib.sha256(work).hexdigest(),
    )
    make_folder(plan.folder)
    try:
        with replacing(plan.folder / WORK_FILE) as partial:
            partial.write_bytes(work)
        log.info(f"scoring {len(parts):,} part(s) with {layout.world_size} {layout.device.upper()} worker(s).")
        launcher.run(plan).raise_for_status()
        tables = _joined(scoring, model, plan.folder, parts, whole)
        first = next(tables, None)
        if first is None:
            raise InputError(f"{table.name} has no rows{' with a label' * isinstance(options, EvaluateOptions)}.")
        yield from chain([first], tables)
    finally:
        remove(plan.folder)


def _joined(
    scoring: Scoring, model: TableModel, folder: Path, parts: list[list[FileSplit]], whole: SourcePart
) -> Iterator[pa.Table]:
    """Yield the parts' rows in order, and then report their findings through the tallies of `whole`."""
    names_in(folder)  # a listing makes NFS look again
    results = ask_each(lambda i: json.loads((folder / f"{i}.json").read_bytes()), range(len(parts)), folder)
    findings = []
    for file, group in groupby(range(len(parts)), key=lambda number: parts[number][0].file):
        numbers = list(group)
        faults = [results[number] for number in numbers if "findings" not in results[number]]
        if faults and "error" in faults[0]:
            raise InputError(faults[0]["error"])
        if faults:
            warn(f"{file.path} has line breaks within quotes, so one process has to score it.")
            part = SourcePart(scoring.table, [FileSplit.whole(file)])
            yield from scoring.tables(model, part)
            findings.append([tally.findings() for tally in part.tallies])
            continue
        for number in numbers:
            findings.append(results[number]["findings"])
            if results[number]["has_rows"]:
                with open_bytes(folder / f"{number}.arrow") as stream:
                    yield from (pa.Table.from_batches([batch]) for batch in pa.ipc.open_stream(stream))
    for tally, *of_parts in zip(whole.tallies, *findings, strict=True):
        for found in of_parts:
            tally.merge(found)
        tally.report()
