"""From the name that `--model` gives to a network."""

from collections.abc import Sequence
from dataclasses import replace

from data_pipeline.dataset.schema import Schema
from data_pipeline.errors import InputError
from t2g.crosses import Cross
from t2g.model.baselines import (
    AttentionalFM,
    CompressedInteractions,
    DcnV2,
    DeepCrossing,
    DeepFM,
    FactorizationMachine,
    FiGnn,
    FixedGnn,
    LinearModel,
    NeuralFM,
    Perceptron,
)
from t2g.model.network import Network
from t2g.model.table2graph import Table2GraphNetwork
from t2g.options import MODELS, ModelOptions
from t2g.own_models import import_class

NETWORKS: dict[str, type[Network]] = {
    "afm": AttentionalFM,
    "cin": CompressedInteractions,
    "dcn-v2": DcnV2,
    "deep-crossing": DeepCrossing,
    "deepfm": DeepFM,
    "fi-gnn": FiGnn,
    "fixed-gnn": FixedGnn,
    "fm": FactorizationMachine,
    "lr": LinearModel,
    "mlp": Perceptron,
    "nfm": NeuralFM,
    "table2graph": Table2GraphNetwork,
}


def network_class(model: str) -> type[Network]:
    """model: as `--model`."""
    if model in MODELS:
        return NETWORKS[model]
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
