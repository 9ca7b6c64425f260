"""From source files to a dataset folder. Each step takes what the steps before it have found."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import pyarrow as pa

from data_pipeline.dataset.folder import REFIT_FOLDER, is_dataset, write_manifest, write_warnings
from data_pipeline.dataset.schema import Schema, refit_splits
from data_pipeline.encoding.seen_rows import save_seen_rows
from data_pipeline.errors import InputError
from data_pipeline.options import PrepareOptions
from data_pipeline.preparation.inputs import Job, load_encoder, open_inputs
from data_pipeline.preparation.journal import Journal, Share, Spread, begin, in_processes, in_threads, preparing_in
from data_pipeline.preparation.splitters import TEST, TRAIN, UNUSED, VALID
from data_pipeline.preparation.steps.encode import review_dataset, write_shards
from data_pipeline.preparation.steps.fit_encoder import fit_encoder
from data_pipeline.preparation.steps.split_plan import PlannedInput, plan_split
from data_pipeline.preparation.steps.survey import Survey, survey_table
from data_pipeline.preparation.user_item.events import open_log
from data_pipeline.progress import collected_warnings, no_bars
from data_pipeline.readers.source_file import COMPRESSIONS, OF_LINES, SourceFile
from data_pipeline.readers.sources import as_sources
from data_pipeline.storage.locations import absolute, location, remove

MIN_CELLS_FOR_PROCESSES = 30_000_000
"""A smaller table would not repay their start."""


def prepare(
    sources: str | Path | Sequence[str | Path],
    out: str | Path,
    options: PrepareOptions,
    spread: Spread = in_threads,
    share: Share | None = None,
) -> None:
    """Write the dataset folder `out` from files, folders or globs. After an interruption, the same call resumes.

    spread: runs the tasks of a step. Where they run does not change the dataset.
    """
    with collected_warnings() as warnings:
        if options.user:
            from data_pipeline.preparation.user_item.log_dataset import prepare_log  # which loads SciPy

            prepare_log(as_sources(sources), location(out), options)
        else:
            prepare_table(as_sources(sources), location(out), options, spread, share)
    write_warnings(location(out), warnings)


def prepare_table(
    sources: Sequence[str | Path], out: Path, options: PrepareOptions, spread: Spread, share: Share | None
) -> None:
    job, tables = open_inputs(sources, out, options)
    is_large = sum(_rough_cells(file.source) for file in tables[TRAIN].files) >= MIN_CELLS_FOR_PROCESSES
    with preparing_in(out), _on_all_cores() if is_large and spread is in_threads else nullcontext(spread) as spread:
        if share and is_large:
            spread = share(spread, partial(_joining, sources, job))
        journal = Journal(begin(job.out, job.identity), spread)
        survey = survey_table(job, journal, tables)
        split, planned = plan_split(job, journal, survey, tables[TRAIN])
        fit_encoder(job, journal, survey, planned)
        if not options.fold and not is_dataset(job.out / REFIT_FOLDER):
            _prepare_refit(job, spread, survey, planned)
        shards, encoded = write_shards(job, journal, planned)
        stored_options = {"source": list(map(absolute, sources)), **asdict(options)}
        save_seen_rows(job.out, encoded.seen, encoded.warnings.encoded_rows, options.init, refit_splits(stored_options))
        versions = [version._asdict() for table in tables.values() for version in table.versions]
        write_manifest(job.out, shards, stored_options, tables=versions, split=split)
        review_dataset(job, encoded)
    load_encoder.cache_clear()


def _rough_cells(file: SourceFile) -> float:
    is_plain = file.kind in OF_LINES and file.path.suffix.lower() not in COMPRESSIONS
    return file.size / (6 if is_plain else 0.6)


def _on_all_cores() -> AbstractContextManager[Spread]:
    return in_processes() if pa.cpu_count() > 1 else nullcontext(in_threads)


def _joining(sources: Sequence[str | Path], job: Job) -> AbstractContextManager[Spread]:
    seen_here, _ = open_inputs(sources, job.out, job.options)
    if seen_here.identity != job.identity:
        raise InputError("this node sees other files under the sources' names.")
    return _on_all_cores()


def _prepare_refit(main: Job, spread: Spread, survey: Survey, planned: list[PlannedInput]) -> None:
    """The dataset of the last pass. It continues the main one's encoder, and trains on that one's held-out rows."""
    options = replace(main.options, init=str(main.out), forget_after=None)
    job = replace(main, options=options, out=main.out / REFIT_FOLDER, is_refit=True)
    becomes = (UNUSED, TRAIN, UNUSED if options.test else TRAIN, UNUSED)
    draft = Schema.load(main.out)
    held_out = [
        replace(each, job=job, draft=draft, becomes=becomes, split_rows=(rows, 0, 0))
        for each in planned
        if (rows := each.split_rows[VALID] + (0 if options.test else each.split_rows[TEST]))
    ]
    journal = Journal(begin(job.out, job.identity), spread)
    with no_bars():
        fit_encoder(job, journal, survey, held_out)
        shards, _ = write_shards(job, journal, held_out)
    write_manifest(job.out, shards, {})
    remove(job.scratch)


def check_sources(sources: Sequence[str], out: Path, options: PrepareOptions) -> list[str]:
    """Raise those errors of `prepare` that the files' first lines show. Returns the columns to predict from."""
    if options.user:
        return open_log(sources, options).names
    job, _ = open_inputs(sources, out, options)
    return job.roles.features
