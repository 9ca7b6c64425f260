"""The one list of models, which `train`, `sweep` and `--help` read, and the options that each model takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from cluster.config import build
from cluster.families.family import FamilyOptions, ModelFamily
from cluster.families.group_fhim.family import GroupFhimFamily
from cluster.families.items.family import ItemFamily
from cluster.families.networks.family import NetworkFamily
from data_pipeline.errors import InputError
from data_pipeline.options import Options, flag, option
from data_pipeline.progress import log, warn
from data_pipeline.storage.archives import MODEL_FILE, stored_model_name
from t2g.own_models import is_own_model
from t2g.training.schedule import Schedule

ENTRY_POINT_GROUP = "table2graph.families"
SCHEDULE_OPTIONS = (*(spec.name for spec in fields(Schedule)), "interleave")
"""The training options that only a family with a schedule takes."""


def find_families() -> list[ModelFamily]:
    """The built-in families, and those that installed packages announce. A run folder never decides what is loaded."""
    families: list[ModelFamily] = [NetworkFamily(), GroupFhimFamily(), ItemFamily()]
    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
        try:
            family = entry.load()()
            _check_newcomer(family, families)
        except Exception as error:  # one broken package must not stop every command
            log.warning(f"the model family {entry.value} is left out: {error}")
        else:
            families.append(family)
    return families


def _check_newcomer(family: object, known: list[ModelFamily]) -> None:
    if not isinstance(family, ModelFamily):
        raise TypeError("it is not a subclass of ModelFamily.")
    if not issubclass(family.options, Options):
        raise TypeError("its options are not a subclass of Options.")
    for other in known:
        taken = {family.title, *family.models} & {other.title, *other.models}
        if taken:
            raise ValueError(f"the name {min(taken)!r} is taken.")


FAMILIES = find_families()
_BY_MODEL = {model: family for family in FAMILIES for model in family.models}
OPTION_GROUPS: dict[str, type[Options]] = {family.title: family.options for family in FAMILIES}
"""Each family's options, by their heading in `--help`. Where families share an option, the first one's help counts."""


@dataclass(frozen=True, kw_only=True)
class ModelChoice(Options):
    """The option that decides which family's options apply."""

    model: str = option(
        NetworkFamily.options.model,
        "the model to train, or a network of your own as package.module:Class",
        choices=tuple(sorted(_BY_MODEL)),
        also=is_own_model,
    )


def family_of(model: str) -> ModelFamily:
    for family in FAMILIES:
        if family.takes(model):
            return family
    raise InputError(f"there is no model {model!r} here. Install the package that adds it, on every node.")


def family_of_run(run: Path) -> ModelFamily:
    return family_of(stored_model_name(run / MODEL_FILE))


def model_options(values: Mapping[str, Any]) -> FamilyOptions:
    """The options of the model that `values` names, from flags or a YAML file."""
    model = build(ModelChoice, values).model
    return build(family_of(model).options, {**values, "model": model})


def check_data_kind(model: str, is_log: bool) -> None:
    """Refuse a model of tables for a log, and a model of logs for a table."""
    if family_of(model).trains_on_logs == is_log:
        return
    if not is_log:
        raise InputError(f"--model {model} is for a log, not a table. Prepare the source with --user and --item.")
    fitting = " or ".join(name for name, family in _BY_MODEL.items() if family.trains_on_logs)
    raise InputError(f"--model {model} is for a table, but this is a log of users and items. Pass --model {fitting}.")


def refuse_further_roles(model: str, preparing: Mapping[str, Any]) -> None:
    """Refuse the options of a preparation that this model cannot honour."""
    given = [flag(name) for name in ("exposure", "offset", "sequence") if preparing.get(name)]
    given += ["more than one --target"] * (len(preparing.get("target") or ()) > 1)
    if given and not family_of(model).takes_further_roles:
        raise InputError(f"--model {model} does not take {given[0]}. Train the default model.")


def unused_by(model: str) -> set[str]:
    """The options that only other families take."""
    family = family_of(model)
    unused = {spec.name for group in OPTION_GROUPS.values() for spec in fields(group)}
    unused -= {spec.name for spec in fields(family.options)}
    if not family.has_schedule:
        unused.update(SCHEDULE_OPTIONS)
    return unused


def ignored_by(model: str) -> set[str]:
    """All the options that have no effect on a model."""
    return unused_by(model) | family_of(model).idle_options(model)


def warn_of_ignored(models: Sequence[str], values: Mapping[str, Any]) -> None:
    """Name each given option that none of the models uses."""
    family = family_of(models[0])
    # A run's own config.yaml lists all the options of its model's family, whether or not anyone asked for them.
    is_stored = all(spec.name in values or spec.default in (None, ()) for spec in fields(family.options))
    ignored_by_each = [unused_by(model) if is_stored else ignored_by(model) for model in models]
    for name in sorted(set(values).intersection(*ignored_by_each)):
        warn(f"{flag(name)} has no effect with --model {', '.join(models)}.")
    if not is_stored and all(map(family.takes, models)):
        family.warn_of_combinations(values)
