"""One file for each of `options.MODELS`, with a class `Model`."""

from collections.abc import Sequence
from dataclasses import replace

from data_pipeline.core.errors import InputError
from data_pipeline.dataset.schema import Schema
from t2g.crosses import Cross
from t2g.models.afm import AttentionalFM
from t2g.models.cin import CompressedInteractions
from t2g.models.dcn_v2 import DcnV2
from t2g.models.deep_crossing import DeepCrossing
from t2g.models.deepfm import DeepFM
from t2g.models.fi_gnn import FiGnn
from t2g.models.fixed_gnn import FixedGnn
from t2g.models.fm import FactorizationMachine
from t2g.models.lr import LinearModel
from t2g.models.mlp import Perceptron
from t2g.models.nfm import NeuralFM
from t2g.models.table2graph import Table2GraphNetwork
from t2g.nn.network import Network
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
