"""The one list of models, and the options that each takes."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from cluster.settings import build
from data_pipeline.errors import InputError
from data_pipeline.options import Options, option
from fhim.options import MODEL as FHIM
from fhim.options import FhimOptions
from t2g.items.options import ITEM_MODELS, ItemOptions
from t2g.models import MODELS
from t2g.options import ModelOptions

AnyModel = ModelOptions | FhimOptions | ItemOptions
OPTIONS: dict[str, type[AnyModel]] = {FHIM: FhimOptions}
OPTIONS |= dict.fromkeys(ITEM_MODELS, ItemOptions) | dict.fromkeys(MODELS, ModelOptions)
STEPPING = ("epochs", "max_steps", "patience", "batch_size", "validate_every")
"""Options of training that mean nothing to Group FHIM."""


@dataclass(frozen=True, kw_only=True)
class ModelChoice(Options):
    model: str = option(ModelOptions.model, "the model to train", choices=tuple(sorted(OPTIONS)))


def model_options(values: Mapping[str, Any]) -> AnyModel:
    return build(OPTIONS[build(ModelChoice, values).model], values)


def check_kind(model: AnyModel, is_log: bool) -> None:
    if is_log and not isinstance(model, ItemOptions):
        raise InputError(
            f"--model {model.model} is for a table, but this is a log of users and items. Pass --model fism or nais."
        )
    if not is_log and isinstance(model, ItemOptions):
        raise InputError(f"--model {model.model} is for a log, not a table. Prepare the source with --user and --item.")


def unused_by(model: str) -> set[str]:
    """The options that only other models take."""
    every = {spec.name for group in OPTIONS.values() for spec in fields(group)}
    return every - {spec.name for spec in fields(OPTIONS[model])} | set(STEPPING if model == FHIM else ())
