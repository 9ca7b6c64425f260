"""Open a run folder for a job: begin a new one, or take up an old one with its dataset."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from cluster.core.checkpoints import newest_state
from cluster.core.outcomes import BAD_INPUT, outcome_of
from cluster.core.run_folder import CHECKPOINT_FOLDER, CONFIG_FILE, DATASET_FOLDER, RUN_FILE, RunRecord
from cluster.families.registry import check_data_kind, warn_of_ignored
from cluster.runs.configuration import Configuration
from cluster.runs.status import submitted_job
from data_pipeline.core.errors import InputError
from data_pipeline.core.options import CacheOptions, PrepareOptions, flag
from data_pipeline.core.progress import log
from data_pipeline.dataset.folder import Dataset, is_dataset
from data_pipeline.dataset.schema import ENCODER_FILE, SCHEMA_FILE
from data_pipeline.storage.atomic import copy_file, new_folder, refuse_used
from data_pipeline.storage.locations import absolute, is_url, location, names_in
from data_pipeline.storage.locks import holding, is_held


@dataclass
class Run:
    folder: Path
    record: RunRecord
    config: Configuration
    dataset: Dataset | None = None
    """None until it is prepared."""

    def use(self, dataset: Dataset, gpus: int = 0) -> None:
        """gpus: of the job. They shape only the defaults that are still open."""
        record, place, here = self.record, absolute(dataset.folder), absolute(self.folder)
        self.dataset, self.config = dataset, self.config.for_table(dataset, gpus)
        if record.fingerprint is None:
            self.config.family.set_up_run(self.folder, self.config.model, dataset)
            for name in (SCHEMA_FILE, ENCODER_FILE):
                copy_file(dataset.folder / name, self.folder / name)
        if place != absolute(self.folder / DATASET_FOLDER):
            record.dataset = place
            record.dataset_nearby = None if is_url(place) or is_url(here) else os.path.relpath(place, here)
        record.fingerprint = dataset.fingerprint
        if self.config.family.has_schedule:
            record.steps = self.config.training.steps(dataset.rows["train"])

    def finished_already(self) -> dict[str, Any]:
        advice = " To train it further, raise --epochs or --max-steps." if self.record.steps else ""
        log.info(f"{self.folder} has finished.{advice}")
        return self.record.result(self.folder)

    def save(self) -> None:
        self.config.save(self.folder)
        self.record.save(self.folder)


def _refuse_a_run(folder: Path) -> None:
    if RUN_FILE in names_in(folder) and not is_held(folder):
        raise InputError(f"{folder} is in use: it holds a run. Go on with 't2g resume', or choose another --out.")
    refuse_used(folder)


def refuse_if_queued(folder: Path) -> None:
    job = submitted_job(folder)
    waiting = job and job["slurm_state"] not in (None, "UNKNOWN", "COMPLETING")
    if job and waiting and job["slurm_job"] != os.environ.get("SLURM_JOB_ID"):
        raise InputError(f"{folder} is in use by SLURM job {job['slurm_job']}. Wait for it, or scancel it.")


@contextmanager
def new_run(folder: Path, config: Configuration, gpus: int) -> Iterator[Run]:
    """Input that is refused before there is a dataset leaves nothing behind."""
    dataset = Dataset(config.sources[0], config.training) if config.names_a_dataset() else None
    check_data_kind(config.model.model, dataset.schema.is_log if dataset else bool(config.preparing.user))
    if dataset:
        refuse_other_preparation(dataset, config.preparing)
    elif any(config.named_columns()):
        from data_pipeline.preparation.pipeline import check_sources

        config.family.check_columns(config.model, check_sources(config.sources, folder, config.preparing))
    with new_folder(folder, _refuse_a_run):
        run = Run(folder, RunRecord(dataset=DATASET_FOLDER), config)
        if dataset:
            run.use(dataset, gpus)
        run.save()
        try:
            yield run
        except Exception as error:
            if outcome_of(error).status == BAD_INPUT and not run.dataset and not names_in(folder / DATASET_FOLDER):
                for name in (RUN_FILE, CONFIG_FILE):
                    (folder / name).unlink(missing_ok=True)
            raise


@contextmanager
def old_run(folder: Path, changes: Mapping[str, Any]) -> Iterator[Run]:
    """Its state is 'finished' if nothing is left to do. Otherwise nothing is written until the caller saves it."""
    RunRecord.load(folder)  # which refuses a folder that holds no run
    refuse_if_queued(folder)
    with holding(folder):
        before = Configuration.load(folder)
        warn_of_ignored([before.model.model], changes)
        run = Run(folder, record := RunRecord.load(folder), before.changed(changes))
        if record.fingerprint is None:
            yield run
            return
        lengths = [(x.training.epochs, x.training.max_steps, x.training.patience) for x in (before, run.config)]
        if record.state == "finished" and lengths[0] == lengths[1] and "dataset" not in changes:
            yield run
            return
        state, planned = newest_state(folder), record.steps
        if record.checkpoint_step and not names_in(folder / CHECKPOINT_FOLDER):
            raise InputError(f"{folder / CHECKPOINT_FOLDER} is gone or empty. Copy the whole run folder.")
        dataset = find_dataset(folder, record, changes.get("dataset"), run.config.training, "with --dataset")
        dataset.verify()
        run.use(dataset)
        if state and record.steps and record.steps < state["step"] + (not state["selection"]["ended"]):
            raise InputError(f"the run is at step {state['step']:,}, so it cannot end at step {record.steps:,}.")
        if record.state == "finished" and record.steps == planned and lengths[0][2] == lengths[1][2]:
            run.save()
        else:
            record.state, record.test = "running", None
        yield run


def find_dataset(run: Path, record: RunRecord, given: str | None, cache: CacheOptions, how: str) -> Dataset:
    """The run's own dataset: where the user says, where it was, or where it was relative to the run."""
    if given:
        places = [location(given)]
    else:
        places = [run / DATASET_FOLDER if record.dataset == DATASET_FOLDER else location(record.dataset)]
        if record.dataset_nearby and not is_url(run):
            places.append(Path(os.path.normpath(run.absolute() / record.dataset_nearby)))
    other = None
    for place in filter(is_dataset, places):
        if (dataset := Dataset(place, cache)).fingerprint == record.fingerprint:
            return dataset
        other = place
    if other:
        raise InputError(f"{other} is not the dataset that {run} was trained on: it has changed, or is another.")
    raise InputError(f"the run's dataset is {'not' if given else 'no longer'} in {places[0]}. Name its place {how}.")


def refuse_other_preparation(dataset: Dataset, options: PrepareOptions) -> None:
    asked = json.loads(json.dumps(asdict(options)))
    for spec in fields(options):
        given = getattr(options, spec.name) != spec.default and spec.name not in ("seed", "part_megabytes")
        if given and asked[spec.name] != dataset.options.get(spec.name):
            raise InputError(
                f"{dataset.folder} is already prepared, and not with this {flag(spec.name)}. "
                "Leave that option out, or train from the source files."
            )
