"""A training job from outside: check the input, fill the run folder, start the workers, record how they ended."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from cluster.launch import JobFailed, JobStopped, choose_device, run_workers
from cluster.options import TrainOptions
from cluster.run_folder import CONFIG_FILE, DATASET_FOLDER, RunRecord
from cluster.settings import write_config
from cluster.summaries import dataset_facts, describe_dataset
from data_pipeline.dataset import Dataset, is_dataset
from data_pipeline.errors import InputError
from data_pipeline.options import PrepareOptions, flag
from data_pipeline.progress import log
from data_pipeline.schema import ENCODER_FILE, SCHEMA_FILE
from data_pipeline.storage import new_folder
from t2g.options import ModelOptions


def train(
    sources: Sequence[str], out: Path, preparing: PrepareOptions, model: ModelOptions, training: TrainOptions
) -> dict[str, Any]:
    """Train on a dataset folder, or on sources that are first prepared inside the run folder. Returns its record."""
    device = choose_device(training)
    with new_folder(out):
        config: dict[str, Any] = {"source": list(map(_absolute, sources))}
        if len(sources) == 1 and is_dataset(Path(sources[0])):
            dataset, place = Dataset(sources[0]), config["source"][0]
            _refuse_other_preparation(dataset, preparing)
        else:
            dataset, place = _prepared(sources, out / DATASET_FOLDER, preparing), DATASET_FOLDER
            separate: Any = {name: tuple(map(_absolute, getattr(preparing, name))) for name in ("valid", "test")}
            config |= asdict(replace(preparing, **separate))
        model = model.for_table(dataset.rows["train"], len(dataset.schema.features))
        training = training.for_table(dataset.rows)
        write_config(out / CONFIG_FILE, config | asdict(model) | asdict(training))
        for name in (SCHEMA_FILE, ENCODER_FILE):
            shutil.copyfile(dataset.folder / name, out / name)
        RunRecord(dataset=place, fingerprint=dataset.fingerprint, workers=training.workers, device=device).save(out)
        try:
            run_workers(out, training.workers)
        except (InputError, JobFailed, JobStopped) as ending:
            record = RunRecord.load(out)
            if isinstance(ending, JobStopped):
                record.state = "stopped"
            else:
                record.state, record.error = "failed", str(ending)
            record.save(out)
            if not isinstance(ending, InputError):
                ending.result = _result(out)
            raise
        return _result(out)


def _absolute(source: str) -> str:
    return str(Path(source).expanduser().absolute())


def _result(out: Path) -> dict[str, Any]:
    return {"run": str(out), **asdict(RunRecord.load(out))}


def _prepared(sources: Sequence[str], folder: Path, options: PrepareOptions) -> Dataset:
    from data_pipeline.preparation import prepare

    prepare(sources, folder, options)
    dataset = Dataset(folder)
    log.info(describe_dataset(dataset_facts(dataset)))
    return dataset


def _refuse_other_preparation(dataset: Dataset, options: PrepareOptions) -> None:
    asked = json.loads(json.dumps(asdict(options)))
    for spec in fields(options):
        given = getattr(options, spec.name) != spec.default and spec.name != "seed"
        if given and asked[spec.name] != dataset.options.get(spec.name):
            raise InputError(
                f"{dataset.folder} is already prepared, and not with this {flag(spec.name)}. "
                "Leave that option out, or train from the source files."
            )
