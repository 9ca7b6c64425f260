"""One file for each of `options.MODELS`, with a class `Model`."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module

from data_pipeline.core.errors import InputError
from data_pipeline.dataset.schema import Schema
from t2g.crosses import Cross
from t2g.nn.network import Network
from t2g.options import MODELS, ModelOptions
from t2g.own_models import import_class


def network_class(model: str) -> type[Network]:
    """model: as `--model`."""
    if model in MODELS:
        return import_module(f"{__name__}.{model.replace('-', '_')}").Model
    found = import_class(model)
    if not (isinstance(found, type) and issubclass(found, Network)):
        raise InputError(f"--model {model} is not a subclass of t2g.Network.")
    lacking = [name for name in ("build", "read") if getattr(found, name) is getattr(Network, name)]
    if lacking:
        raise InputError(f"--model {model} has to define {' and '.join(lacking)}. See docs/python.md.")
    return found


def build_network(schema: Schema, options: ModelOptions, crosses: Sequence[Cross] = ()) -> Network:
    """With its whole table in memory."""
    network = network_class(options.model)(schema, options, crosses)
    network.embedding.hold_table()
    return network


def with_task(schema: Schema, options: ModelOptions) -> Schema:
    """A dataset's schema, whose target is the task of a network with these options."""
    return replace(schema, target=network_class(options.model).build_task(schema.target, options))
