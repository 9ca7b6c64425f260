"""One file for each of `options.MODELS`, with a class `Model`."""

from importlib import import_module

from data_pipeline.dataset.schema import Schema
from t2g.nn.network import Network
from t2g.options import ModelOptions


def build_network(schema: Schema, options: ModelOptions) -> Network:
    module = import_module(f"{__name__}.{options.model.replace('-', '_')}")
    return module.Model(schema, options)
