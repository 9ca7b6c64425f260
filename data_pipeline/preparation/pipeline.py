"""From source files to a dataset folder. Each step takes what the steps before it have found."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from data_pipeline.core.options import PrepareOptions
from data_pipeline.core.warning import collected_warnings
from data_pipeline.dataset.folder import write_manifest
from data_pipeline.dataset.warning_file import write_warnings
from data_pipeline.preparation.continuation import former_encoder
from data_pipeline.preparation.inputs import Job, open_inputs
from data_pipeline.preparation.journal import Journal, Spread, in_threads
from data_pipeline.preparation.steps.encode import encode_rows, load_encoder
from data_pipeline.preparation.steps.fit import fit_encoder
from data_pipeline.preparation.steps.review import review_dataset
from data_pipeline.preparation.steps.shuffle import shuffle_into_shards
from data_pipeline.preparation.steps.split import plan_split
from data_pipeline.preparation.steps.survey import survey_table
from data_pipeline.preparation.user_item.events import open_log
from data_pipeline.preparation.user_item.pipeline import prepare_log
from data_pipeline.preparation.workspace import begin, preparing_in
from data_pipeline.readers.sources import as_sources
from data_pipeline.storage.locations import absolute, location


def prepare(
    sources: str | Path | Sequence[str | Path], out: str | Path, options: PrepareOptions, spread: Spread = in_threads
) -> None:
    """Write the dataset folder `out` from files, folders or globs. After an interruption, the same call resumes.

    spread: runs the tasks of a step. Where they run does not change the dataset.
    """
    with collected_warnings() as warnings:
        if options.user:
            prepare_log(as_sources(sources), location(out), options)
        else:
            prepare_table(as_sources(sources), location(out), options, spread)
    write_warnings(location(out), warnings)


def prepare_table(sources: Sequence[str | Path], out: Path, options: PrepareOptions, spread: Spread) -> None:
    inputs = open_inputs(sources, options)
    job = Job(options, inputs.roles, inputs.main.name, location(absolute(out)), inputs.identity)
    with preparing_in(out):
        journal = Journal(begin(job.out, job.identity), spread)
        survey = survey_table(job, journal, inputs)
        planned = plan_split(job, journal, survey)
        fitted = fit_encoder(job, journal, survey, planned)
        encoded = encode_rows(job, journal, planned, fitted.split_rows)
        shards = shuffle_into_shards(job, journal, encoded.spilled)
        stored_options = {"source": list(map(absolute, sources)), **asdict(options)}
        write_manifest(job.out, shards, stored_options, tables=[each._asdict() for each in inputs.versions])
        review_dataset(job, fitted, encoded)
    load_encoder.cache_clear()
    former_encoder.cache_clear()


def check_sources(sources: Sequence[str], out: Path, options: PrepareOptions) -> list[str]:
    """Raise those errors of `prepare` that the files' first lines show. Returns the columns to predict from."""
    if options.user:
        return open_log(sources, options).names
    return open_inputs(sources, options).roles.features
