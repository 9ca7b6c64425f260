"""The one list of models, and the options that each takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from cluster.core.settings import build
from data_pipeline.core.errors import InputError
from data_pipeline.core.options import Options, flag, option
from data_pipeline.core.warning import warn
from fhim.options import MODEL as FHIM
from fhim.options import FhimOptions
from t2g.items.options import ITEM_MODELS, ItemOptions
from t2g.options import MODELS, ModelOptions

AnyModel = ModelOptions | FhimOptions | ItemOptions
OPTIONS: dict[str, type[AnyModel]] = {FHIM: FhimOptions}
OPTIONS |= dict.fromkeys(ITEM_MODELS, ItemOptions) | dict.fromkeys(MODELS, ModelOptions)
STEPPING = ("epochs", "max_steps", "patience", "batch_size", "validate_every")
"""Options of training that mean nothing to Group FHIM."""
LEARNING_A_GRAPH = ("lambda1", "lambda2", "lambda3", "graph", "reward", "graphs", "links")
TAKEN_ONLY_BY: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(LEARNING_A_GRAPH, ("table2graph", *ITEM_MODELS)),
    **dict.fromkeys(("hidden", "self_loops"), ("table2graph", "fixed-gnn")),
    **dict.fromkeys(("attention_targets", "pretraining"), ("nais",)),
    "layers": ("table2graph", "fixed-gnn", "fi-gnn", "cin", "dcn-v2", "deep-crossing"),
    "kernel": MODELS,
}
"""Options that a model may hold, with the others of its family, and yet not use."""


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


def ignored_by(model: str) -> set[str]:
    """All the options that have no effect on a model."""
    return unused_by(model) | {name for name, models in TAKEN_ONLY_BY.items() if model not in models}


def warn_of_ignored(models: Sequence[str], values: Mapping[str, Any]) -> None:
    """Name each given option that none of the models uses."""
    # A run's own config.yaml lists all the options of its model's family, whether or not anyone asked for them.
    complete = all(spec.name in values or spec.default in (None, ()) for spec in fields(OPTIONS[models[0]]))
    ignored = set.intersection(*map(unused_by if complete else ignored_by, models))
    for name in sorted(ignored & values.keys()):
        warn(f"{flag(name)} has no effect with --model {', '.join(models)}.")
    graph = values.get("item_graph", "table2graph")
    if not complete and set(models) <= set(ITEM_MODELS) and graph != "table2graph":
        for name in sorted((set(LEARNING_A_GRAPH) - ignored) & values.keys()):
            warn(f"{flag(name)} has no effect with --item-graph {graph}.")
