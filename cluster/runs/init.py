"""`--init RUN`: the options that a new run takes from that one, and what is refused before anything starts."""

from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from cluster.families.family import FamilyOptions
from cluster.families.registry import ignored_by
from cluster.run_folder import RunRecord
from cluster.runs.configuration import Configuration
from cluster.runs.opening import find_dataset
from data_pipeline.dataset.folder import is_dataset
from data_pipeline.errors import InputError
from data_pipeline.options import CacheOptions, PrepareOptions, flag
from data_pipeline.progress import warn
from data_pipeline.storage.archives import MODEL_FILE
from data_pipeline.storage.locations import absolute, location

Values = dict[str, Any]
NOT_INHERITED = ("init", "seed", "valid", "test", "fold", "target")
"""The options that belong to one run's own files and draws. The target is the encoder's."""
SPLIT_OPTIONS = ("split", "time_column")
"""The options of the split. Giving either one replaces both inherited values."""


def with_inherited(values: Mapping[str, Any]) -> Values:
    """The given options, and where they leave one open, that of the run that `init` names."""
    if not values.get("init"):
        return dict(values)
    if not isinstance(values["init"], str):
        raise InputError("--init takes one run.")
    run = location(values["init"])
    former = _former_configuration(run, values.get("out"))
    model = former.model if former.training.init else former.family.for_retraining(former.model)
    inherited = _chosen(model) | {"best_by": former.training.best_by}
    if not _names_a_dataset(values):
        inherited |= _preparation_of(run, former)

    given = {name: value for name, value in values.items() if value != "auto" or name not in asdict(former.model)}
    left_out = NOT_INHERITED + (SPLIT_OPTIONS if given.keys() & set(SPLIT_OPTIONS) else ())
    as_text = {name: _as_text(value) for name, value in inherited.items() if value is not None and name not in left_out}
    merged = as_text | given | {"init": absolute(run)}
    _refuse_another_network(run, former, Configuration.of([], merged))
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


def _chosen(options: FamilyOptions) -> Values:
    """The options that have an effect on their model and are not at their default."""
    ignored = ignored_by(options.model)
    defaults = asdict(type(options)())
    return {name: value for name, value in asdict(options).items() if name not in ignored and value != defaults[name]}


def _names_a_dataset(values: Mapping[str, Any]) -> bool:
    source = values.get("source") or []
    sources = [source] if isinstance(source, str) else source
    return len(sources) == 1 and is_dataset(location(sources[0]))


def _preparation_of(run: Path, former: Configuration) -> Values:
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


def _refuse_another_network(run: Path, former: Configuration, new: Configuration) -> None:
    free = {*former.family.retunable_options, *ignored_by(former.model.model)}
    for name, value in ({"model": former.model.model} | asdict(former.model)).items():
        if name not in free and getattr(new.model, name, None) != value:
            raise InputError(f"{run} has {flag(name)} {value}, and --init keeps its network. Leave {flag(name)} out.")
