"""Cut the files into file splits, and read every row once: count the rows, and decide what each column holds.

The record batches are kept on disk for the later steps, so that a source is parsed once.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from secrets import token_hex
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from data_pipeline.dataset.prefetch import prefetched
from data_pipeline.dataset.schema import CALENDAR_FORMS, HIVE_MISSING, Feature, Schema
from data_pipeline.encoding.kinds.kind_registry import UNSURVEYED_OPTIONS, infer_features
from data_pipeline.encoding.labels import encode_labels, labelled, report_left_out
from data_pipeline.encoding.target_survey import TargetSurvey
from data_pipeline.encoding.values.column_survey import ColumnSurvey, share_conventions
from data_pipeline.encoding.values.observations import Observations
from data_pipeline.encoding.values.vocabulary import Difference, FileStyles
from data_pipeline.errors import InputError, UnreadableColumn
from data_pipeline.options import ReadOptions
from data_pipeline.preparation.inputs import Job, Tables, positional_names
from data_pipeline.preparation.journal import Advance, Journal
from data_pipeline.preparation.roles import MAX_COLUMNS
from data_pipeline.preparation.splitters import TRAIN
from data_pipeline.preparation.warm_start import continued_features, continued_target
from data_pipeline.progress import log
from data_pipeline.readers.file_splits import cut_files, group_splits
from data_pipeline.readers.record_batch import CellWarnings, RecordBatch, narrow_arrow
from data_pipeline.readers.source_file import SourceFile
from data_pipeline.readers.table import FileSplit, Table, read_joining
from data_pipeline.readers.text import CutInQuotes
from data_pipeline.storage.locations import remove
from data_pipeline.storage.spills import ByteRange, read_spilled, spill

MIN_BYTES_OF_A_CELL = 4
"""A task that reads more cells than a file split of such ones holds, as of a compressed file, leaves several parts."""
KeptBatch = tuple[int, int, ByteRange, ByteRange]
"""A batch's rows, the index of its first file, where its entries lie, and where its values for each row lie."""
TaskInput = tuple[int, list[FileSplit]]
"""What one task reads: its table's key, and a file split of a large file or several small files."""


@dataclass(frozen=True)
class KeptInput:
    """The labelled rows that one task of the survey has read, or a part of them."""

    folder: Path
    number: int
    table: int
    """The table's key in `Tables`."""
    files: Sequence[SourceFile]
    bytes: int
    """The bytes in the source, for progress bars."""
    first_row: int
    """The number in its table of the first row that the task has read."""
    first_position: int
    """How many labelled rows of its table precede these."""
    batches: Sequence[KeptBatch]

    @property
    def labelled_rows(self) -> int:
        return sum(rows for rows, *_ in self.batches)

    def read(
        self, draft: Schema, options: ReadOptions, advance: Advance
    ) -> Iterator[tuple[RecordBatch, np.ndarray, np.ndarray]]:
        """Each record batch, with its rows' targets and their positions among the table's labelled rows."""
        position = self.first_position
        for _, file_index, entries_range, by_row_range in self.batches:
            entries, by_row = read_spilled(self.folder, [entries_range, by_row_range])
            lists = zip(entries.column_names, entries.columns, strict=True)
            columns = {name: pl.Series(column.chunk(0).values) for name, column in lists}
            file_of_row, lines, rows, *index_arrays = map(np.asarray, by_row.columns)
            indices = dict(zip(by_row.column_names[3:], index_arrays, strict=True))
            files = self.files[file_index : file_index + int(file_of_row[-1]) + 1]
            batch = RecordBatch(files, columns, lines, rows.astype(np.int64) + self.first_row, indices, file_of_row)
            yield batch, encode_labels(batch, draft, draft.missing, options), position + np.arange(len(batch))
            position += len(batch)
            advance(self.bytes // len(self.batches))

    def remove(self) -> None:
        for *_, (file_name, _, _) in self.batches:
            remove(self.folder / file_name)


@dataclass(frozen=True)
class Survey:
    """What the table holds."""

    draft: Schema
    """The features and the target, without statistics."""
    kept: list[KeptInput]
    columns: dict[str, ColumnSurvey]
    differences: dict[str, Difference]
    """How the files of the main source differ in their spelling of each column."""

    @property
    def main(self) -> list[KeptInput]:
        """The rows that are to be split."""
        return [kept for kept in self.kept if kept.table == TRAIN]


def survey_table(job: Job, journal: Journal, tables: Tables) -> Survey:
    """Survey every row. If a file turns out to be cut inside a quoted value, start again with that file whole."""
    read_whole: set[str] = set()
    while True:
        task_inputs = [each for key in tables for each in _cut_into_tasks(job, journal, key, tables[key], read_whole)]
        activity = f"survey {len(read_whole) + 1}" if read_whole else "survey"
        try:
            return _survey(job, journal, activity, tables, task_inputs)
        except CutInQuotes as error:
            log.info(f"{error} has values that span lines, so it is read as one file split.")
            read_whole.add(str(error))
        except UnreadableColumn as error:
            raise InputError(f"{error} Or leave it out with --ignore.") from None


def _cut_into_tasks(job: Job, journal: Journal, key: int, table: Table, read_whole: set[str]) -> list[TaskInput]:
    """What each task reads, in the order of the rows. The files whose paths are in `read_whole` are not cut."""
    split_bytes = int(job.options.split_megabytes * 1e6)
    # These tasks do not depend on `read_whole`, so a second call finds their results in the journal.
    cuts = cut_files(table.files, split_bytes, partial(journal.run, f"scan-{key}"))
    file_splits = []
    for file, splits in zip(table.files, cuts, strict=True):
        file_splits += [FileSplit.whole(file)] if str(file.path) in read_whole else splits
    return [(key, group) for group in group_splits(file_splits, split_bytes)]


def _survey(job: Job, journal: Journal, activity: str, tables: Tables, task_inputs: list[TaskInput]) -> Survey:
    several_files = len(tables[TRAIN].files) > 1
    reads_ahead = len(task_inputs) == 1  # otherwise the tasks themselves fill the cores
    tasks = [partial(_survey_task, job, task_input, several_files, reads_ahead) for task_input in task_inputs]
    sizes = [sum(split.bytes for split in splits) for _, splits in task_inputs]
    results = journal.run(activity, tasks, sizes)

    seen = _TableSurvey(job, several_files)
    kept: list[KeptInput] = []
    left_out = Counter[int]()
    labelled_rows = Counter[int]()
    for (key, splits), size, (parts, findings) in zip(task_inputs, sizes, results, strict=True):
        seen.merge(findings)
        files = [split.file.source for split in splits]
        first_row = labelled_rows[key] + left_out[key]
        for part in parts:
            own = KeptInput(job.scratch, len(kept), key, files, size // len(parts), first_row, labelled_rows[key], part)
            kept.append(own)
            labelled_rows[key] += own.labelled_rows
        left_out[key] += sum(findings["left_out"].values())

    for key, table in tables.items():
        if not labelled_rows[key]:
            wanted = " with a label and a weight above 0" if job.roles.weight else " with a label"
            raise InputError(f"{table.name} has no rows{wanted if left_out[key] else ''}.")
    report_left_out(seen.left_out)
    seen.warnings.report()

    share_conventions([*seen.columns.values(), *(target.column for target in seen.targets.values())])
    differences = {name: styles.difference() for name, styles in seen.styles.items()}
    return Survey(_draft_schema(job, tables[TRAIN], seen, differences), kept, seen.columns, differences)


def _draft_schema(job: Job, main: Table, seen: "_TableSurvey", differences: dict[str, Difference]) -> Schema:
    options = job.options
    # Another program may write the -1 that stands for missing as -1.0.
    as_floats = [f"{text}.0" for text in options.missing if re.fullmatch(r"-?\d+", text)]
    missing = (*options.missing, *as_floats, HIVE_MISSING)
    zones = main.zones

    def inferred(name: str) -> list[Feature]:
        survey = seen.columns.get(name) or ColumnSurvey(name, options.missing)
        survey.zone = zones.get(name)
        survey.forced_by = job.roles.forced.get(name)
        return [replace(feature, item=job.roles.items.get(name)) for feature in infer_features(survey, options)]

    former = job.former.schema if job.former else None
    if former:
        features = continued_features(former, job.roles, inferred)
        spellings = seen.targets[former.target.name].spellings
        # A new class would move the outputs of the targets after it.
        targets = list(former.targets) if former.further else [continued_target(former.target, spellings)]
        missing = tuple(dict.fromkeys([*former.missing, *missing]))
    else:
        features = [feature for name in job.roles.features for feature in inferred(name)]
        targets = []
        for each in seen.targets.values():
            own_options = replace(options, positive=None) if targets else options
            targets.append(each.decide(job.source_name, own_options, differences.get(each.name) == "flag"))
    if sum(feature.form not in CALENDAR_FORMS for feature in features) > MAX_COLUMNS:
        raise InputError(f"with its vectors, {job.source_name} has more than {MAX_COLUMNS:,} columns. Use --ignore.")
    target, *further = (replace(each, weight=job.roles.weight, group=job.roles.group) for each in targets)
    positional = positional_names(main) or (former.positional if former else ())
    return Schema(tuple(features), target, positional, missing, further=tuple(further))


def _survey_task(
    job: Job, task_input: TaskInput, several_files: bool, reads_ahead: bool, advance: Advance
) -> tuple[list[list[KeptBatch]], dict[str, Any]]:
    """The record batches in parts, and the findings. Each later step has a task for each part."""
    key, splits = task_input
    files = [split.file.source for split in splits]
    roles = job.roles
    seen = _TableSurvey(job, several_files)
    rows_read = read_joining(splits, roles.columns, advance, seen.warnings)
    with_labels = labelled(rows_read, roles.targets, roles.weight, job.options.missing, job.options, seen.left_out)
    batches = (batch.dictionary_encoded() for batch in with_labels)
    most_rows = job.options.split_megabytes * 1e6 / MIN_BYTES_OF_A_CELL / len(roles.columns)
    parts: list[list[KeptBatch]] = [[]]
    for batch in prefetched(batches) if reads_ahead else batches:
        if sum(rows for rows, *_ in parts[-1]) > most_rows:
            parts.append([])
        seen.add(batch, is_main=key == TRAIN)
        # A task of a survey that was given up may still be running, so no name is used twice.
        entries, by_row = spill(job.scratch, f"batch-{token_hex(8)}", _as_tables(batch))
        parts[-1].append((len(batch), files.index(batch.files[0]), entries, by_row))
    return parts, seen.findings()


class _TableSurvey(Observations):
    """All that is noted of the rows. Each task fills one, and the results are merged into another."""

    def __init__(self, job: Job, several_files: bool) -> None:
        roles = job.roles
        missing = job.options.missing
        inferred = [name for name in roles.features if roles.forced.get(name) not in UNSURVEYED_OPTIONS]
        self.columns = {
            name: ColumnSurvey(name, missing) for name in [*inferred, *roles.clocks, roles.time, roles.weight] if name
        }
        self.targets = {name: TargetSurvey(name, missing) for name in roles.targets}
        compared = [*roles.features, *roles.targets] if several_files else []
        self.styles = {name: FileStyles(name) for name in compared}
        self.warnings = CellWarnings()
        self.left_out = Counter[str]()

    def add(self, batch: RecordBatch, is_main: bool) -> None:
        for survey in self.columns.values():
            survey.add(batch)
        if is_main:
            for target in self.targets.values():
                target.add(batch)
            for styles in self.styles.values():
                styles.add(batch)


def _as_tables(batch: RecordBatch) -> tuple[pa.Table, pa.Table]:
    # Columns differ in their number of entries, so each is stored as one list, in a table of one row.
    arrays = [narrow_arrow(column) for column in batch.columns.values()]
    lists = [pa.LargeListArray.from_arrays([0, len(array)], array) for array in arrays]
    entries = pa.table(lists, names=list(batch.columns))
    origins = [each.astype(np.min_scalar_type(each.max())) for each in (batch.file_indices(), batch.lines, batch.rows)]
    return entries, pa.table([*origins, *batch.indices.values()], names=["", "", "", *batch.indices])
