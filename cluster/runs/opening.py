"""Open a run folder for a job: begin a new run, perhaps with the options of `--init RUN`, or resume an old one."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields, replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from cluster.checkpoints import newest_state
from cluster.families.registry import check_data_kind, ignored_by, warn_of_ignored
from cluster.outcomes import BAD_INPUT, outcome_of
from cluster.run_folder import CHECKPOINT_FOLDER, CONFIG_FILE, DATASET_FOLDER, NO_DATASET, RUN_FILE, RunRecord
from cluster.runs.configuration import Configuration, names_a_dataset
from cluster.runs.status import submitted_job
from data_pipeline.dataset.folder import SEEN_ROWS_FILE, WARNINGS_FILE, Dataset, is_dataset
from data_pipeline.dataset.lineage import continued_folder
from data_pipeline.dataset.schema import ENCODER_FILE, SCHEMA_FILE
from data_pipeline.errors import InputError
from data_pipeline.options import CacheOptions, PrepareOptions, as_tuple, flag
from data_pipeline.progress import log, warn
from data_pipeline.storage.archives import MODEL_FILE
from data_pipeline.storage.atomic import copy_file, new_folder, refuse_used
from data_pipeline.storage.locations import absolute, is_url, location, names_in
from data_pipeline.storage.locks import holding, is_held

NOT_INHERITED = ("init", "seed", "valid", "test", "fold", "target")
"""The options that belong to one run's own files and draws. The target is the encoder's."""
SPLIT_OPTIONS = ("split", "time_column")
"""The options of the split. Giving either one replaces both inherited values."""


@dataclass
class HeldRun:
    """A run folder that this process holds, with what a job is about to write into it."""

    folder: Path
    record: RunRecord
    config: Configuration
    dataset: Dataset | None = None
    """The run's dataset, or None until it is prepared."""

    def use(self, dataset: Dataset, gpus: int = 0) -> None:
        """Tie the run to its dataset. gpus: of the job. They shape only the defaults that are still open."""
        self.dataset = dataset
        self.config = self.config.for_table(dataset, gpus)
        family = self.config.family
        if self.record.fingerprint is None:
            family.set_up_run(self.folder, self.config.model, dataset)
            optional = {WARNINGS_FILE, SEEN_ROWS_FILE}.intersection(names_in(dataset.folder))
            for name in (SCHEMA_FILE, ENCODER_FILE, *optional):
                copy_file(dataset.folder / name, self.folder / name)
        dataset_path = absolute(dataset.folder)
        if dataset_path != absolute(self.folder / DATASET_FOLDER):
            is_remote = is_url(dataset_path) or is_url(self.folder)
            self.record.dataset = dataset_path
            self.record.dataset_nearby = None if is_remote else os.path.relpath(dataset_path, absolute(self.folder))
        self.record.fingerprint = dataset.fingerprint
        self.record.split = dataset.split
        if family.has_schedule:
            self.record.steps = self.config.training.steps(family.training_rows(self.config.model, dataset))

    def begin(self, job: str | None, nodes: int, workers: int) -> None:
        """Record that the run is under way. job: its id, or None while it waits in a queue."""
        self.record = replace(self.record, state="running", error=None, job=job, nodes=nodes, workers=workers)
        self.save()

    def finished_already(self) -> dict[str, Any]:
        advice = " To train it further, raise --epochs or --max-steps." if self.record.steps else ""
        log.info(f"{self.folder} has finished.{advice}")
        return self.record.result(self.folder)

    def save(self) -> None:
        self.config.save(self.folder)
        self.record.save(self.folder)


def _refuse_a_run(folder: Path) -> None:
    if RUN_FILE in names_in(folder) and not is_held(folder):
        raise InputError(f"{folder} is in use: it holds a run. Use 't2g resume', or choose another --out.")
    refuse_used(folder)


def refuse_if_queued(folder: Path) -> None:
    """Refuse a folder whose SLURM job is still to run or running, unless this process is part of that job."""
    job = submitted_job(folder)
    is_listed = job.get("slurm_state") not in (None, "UNKNOWN", "COMPLETING")
    if is_listed and job["slurm_job"] != os.environ.get("SLURM_JOB_ID"):
        raise InputError(f"{folder} is in use by SLURM job {job['slurm_job']}. Wait for it, or scancel it.")


@contextmanager
def new_run(folder: Path, config: Configuration, gpus: int) -> Iterator[HeldRun]:
    """Hold the folder of a new run. Input that is refused before there is a dataset leaves nothing behind."""
    dataset = Dataset(config.sources[0], config.training) if names_a_dataset(config.sources) else None
    is_log = dataset.schema.is_log if dataset else bool(config.preparing.user)
    check_data_kind(config.model.model, is_log)
    if dataset:
        refuse_other_preparation(dataset, config.preparing)
    elif any(config.named_columns()):
        from data_pipeline.preparation.pipeline import check_sources

        columns = check_sources(config.sources, folder, config.preparing)
        config.family.check_columns(config.model, columns)
    with new_folder(folder, _refuse_a_run):
        run = HeldRun(folder, RunRecord(dataset=DATASET_FOLDER), config)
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
def old_run(folder: Path, changes: Mapping[str, Any]) -> Iterator[HeldRun]:
    """Hold a run to resume. It is 'finished' if nothing is left to do, or else not written until the caller saves."""
    RunRecord.load(folder)  # which refuses a folder that holds no run
    refuse_if_queued(folder)
    with holding(folder):
        before = Configuration.load(folder)
        warn_of_ignored([before.model.model], changes)
        run = HeldRun(folder, RunRecord.load(folder), before.changed(changes))
        is_prepared = run.record.fingerprint is not None
        length = attrgetter("epochs", "max_steps", "patience")
        is_changed = length(before.training) != length(run.config.training) or changes.get("dataset")
        if is_prepared and (run.record.state != "finished" or is_changed):
            _prepare_to_resume(run, before, changes.get("dataset"))
        yield run


def _prepare_to_resume(run: HeldRun, before: Configuration, given_dataset: str | None) -> None:
    """Find and verify the dataset, and decide whether any step is left to take."""
    record = run.record
    checkpoint = newest_state(run.folder)
    if record.checkpoint_step and not names_in(run.folder / CHECKPOINT_FOLDER):
        raise InputError(f"{run.folder / CHECKPOINT_FOLDER} is gone or empty. Copy the whole run folder.")
    dataset = find_dataset(run.folder, record, given_dataset, run.config.training, "with --dataset")
    # A dataset that has stayed as it was, in its place, is not hashed again before the first step.
    dataset.verify(changed_since=0 if given_dataset else (run.folder / RUN_FILE).stat().st_mtime)
    steps_before = record.steps
    run.use(dataset)
    if checkpoint and record.steps:
        # A run ends on a validation, so one that was interrupted needs at least one more step.
        has_ended = checkpoint.get("selection", {}).get("ended", True)
        earliest_end = checkpoint["step"] if has_ended else checkpoint["step"] + 1
        if record.steps < earliest_end:
            raise InputError(f"the run is at step {checkpoint['step']:,}, so it cannot end at step {record.steps:,}.")
    same_length = record.steps == steps_before and run.config.training.patience == before.training.patience
    if record.state == "finished" and same_length:
        run.save()
    else:
        record.state = "running"
        record.test = None
        record.refit_rows = None


def find_dataset(run: Path, record: RunRecord, given: str | None, cache: CacheOptions, how: str) -> Dataset:
    """The run's own dataset: where the user says, where it was, or where it was relative to the run.

    how: the way to name its place, for the message if it is not found.
    """
    if record.dataset == NO_DATASET:
        raise InputError("this model was saved without rows of its own. An estimator has `interactions(X, y)`.")
    candidates = [run / DATASET_FOLDER if record.dataset == DATASET_FOLDER else location(record.dataset)]
    if given:
        candidates = [location(given)]
    elif record.dataset_nearby and not is_url(run):
        candidates.append(Path(os.path.normpath(run.absolute() / record.dataset_nearby)))
    present = list(filter(is_dataset, candidates))
    for folder in present:
        dataset = Dataset(folder, cache)
        if dataset.fingerprint == record.fingerprint:
            return dataset
    if present:
        raise InputError(f"{present[-1]} is not the dataset that {run} was trained on: it has changed, or is another.")
    absent = "not" if given else "no longer"
    raise InputError(f"the run's dataset is {absent} in {candidates[0]}. Name its place {how}.")


def find_dataset_for_reasons(run: Path, given: str | None) -> Dataset:
    return find_dataset(run, RunRecord.load(run), given, CacheOptions(), "with --dataset")


def refuse_other_preparation(dataset: Dataset, options: PrepareOptions) -> None:
    """Refuse options of `prepare` that were given with a dataset folder and differ from those that made it."""
    if options.init:
        continued_folder(dataset, location(options.init))
    asked = json.loads(json.dumps(asdict(options)))  # as the manifest holds them
    for spec in fields(options):
        given = getattr(options, spec.name) != spec.default and spec.name not in ("seed", "split_megabytes", "init")
        if given and asked[spec.name] != dataset.options.get(spec.name):
            raise InputError(
                f"{dataset.folder} is already prepared, and not with this {flag(spec.name)}. "
                "Leave that option out, or train from the source files."
            )


def with_inherited(values: Mapping[str, Any]) -> dict[str, Any]:
    """The given options, and where they leave one open, that of the run that `init` names."""
    if not values.get("init"):
        return dict(values)
    if not isinstance(values["init"], str):
        raise InputError("--init takes one run.")
    run = location(values["init"])
    former = _former_configuration(run, values.get("out"))
    model = former.model if former.training.init else former.family.for_retraining(former.model)
    ignored = ignored_by(model.model)
    defaults = asdict(type(model)())
    chosen = {name: value for name, value in asdict(model).items() if name not in ignored and value != defaults[name]}
    inherited = chosen | {"best_by": former.training.best_by}
    if not names_a_dataset(as_tuple(values.get("source"))):
        inherited |= _preparation_of(run, former)

    given = {name: value for name, value in values.items() if value != "auto" or name not in asdict(former.model)}
    left_out = NOT_INHERITED + (SPLIT_OPTIONS if given.keys() & set(SPLIT_OPTIONS) else ())
    as_text = {name: _as_text(value) for name, value in inherited.items() if value is not None and name not in left_out}
    merged = as_text | given | {"init": absolute(run)}

    new_model = Configuration.of([], merged).model
    free = {*former.family.retunable_options, *ignored}
    for name, value in ({"model": former.model.model} | asdict(former.model)).items():
        if name not in free and getattr(new_model, name, None) != value:
            raise InputError(f"{run} has {flag(name)} {value}, and --init keeps its network. Leave {flag(name)} out.")
    return merged


def _former_configuration(run: Path, out: Any) -> Configuration:
    record = RunRecord.load(run)
    former = Configuration.load(run)
    if not former.family.retunable_options:
        raise InputError(f"--model {former.model.model} cannot start from a run, so {run} is of no use to --init.")
    if record.state != "finished" or not (run / MODEL_FILE).exists():
        raise InputError(f"{run} has no finished model (state {record.state!r}). Finish it with 't2g resume' first.")
    if isinstance(out, str) and f"{absolute(location(out))}/".startswith(f"{absolute(run)}/"):
        raise InputError(f"--init leaves {run} as it is, so choose an --out that lies outside it.")
    return former


def _preparation_of(run: Path, former: Configuration) -> dict[str, Any]:
    """A run's preparation options. A run that was given a dataset folder leaves them to that folder's manifest."""
    record = RunRecord.load(run)
    options = asdict(former.preparing)
    if record.dataset_nearby or location(record.dataset).is_absolute():
        try:
            options = find_dataset(run, record, None, CacheOptions(), "").options
        except InputError:
            warn(f"the dataset of {run} is gone, so give its options for reading and splitting files again.")
    return {spec.name: options[spec.name] for spec in fields(PrepareOptions) if spec.name in options}


def _as_text(value: Any) -> str | list[str]:
    """A value as a configuration file gives it."""
    return list(map(str, value)) if isinstance(value, list | tuple) else str(value)
