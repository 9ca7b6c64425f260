"""Save and load a trained network."""

from dataclasses import asdict
from pathlib import Path

import torch

from data_pipeline.core.errors import InputError
from data_pipeline.dataset.schema import Schema
from data_pipeline.storage.archives import read_archive, write_archive
from t2g.crosses import crosses_as_arrays, take_crosses
from t2g.models import build_network
from t2g.nn.network import Network
from t2g.options import EARLIER_DEFAULTS, MODELS, ModelOptions
from t2g.own_models import is_own_model

VERSION = 2
"""Version 2 adds crosses, the additive blend, bounds and piecewise-linear embeddings."""
CROSSES = "crossed_nodes"


def save_network(path: Path, network: Network) -> None:
    arrays = {name: weights.cpu().numpy() for name, weights in network.state_dict().items()}
    records, cells = crosses_as_arrays(network.crossed)
    write_archive(path, VERSION, asdict(network.options) | {CROSSES: records}, arrays | cells)


def load_network(path: Path, schema: Schema) -> Network:
    """A network on the CPU, for prediction."""
    with read_archive(path, VERSION) as (options, arrays):
        if options["model"] not in MODELS and not is_own_model(options["model"]):
            raise InputError(f"{path} holds a {options['model']} model, which is not a network. Use cluster.load.")
        crosses = take_crosses(options.pop(CROSSES, []), arrays)
        network = build_network(schema, ModelOptions(**EARLIER_DEFAULTS | options), crosses)
        network.load_state_dict({name: torch.from_numpy(values) for name, values in arrays.items()}, assign=True)
    return network.requires_grad_(False).eval()
