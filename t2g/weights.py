"""A trained network in one NumPy archive, which loads without running pickled code."""

import json
from dataclasses import asdict
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch

from data_pipeline.errors import InputError
from data_pipeline.schema import Schema
from data_pipeline.storage import replacing
from t2g.network import Network, build_network
from t2g.options import ModelOptions

VERSION = 1


def save_network(path: Path, network: Network) -> None:
    arrays = {name: weights.cpu().numpy() for name, weights in network.state_dict().items()}
    arrays |= {"version": np.array(VERSION), "options": np.array(json.dumps(asdict(network.options)))}
    with replacing(path) as partial:
        np.savez(partial, allow_pickle=False, **arrays)


def load_network(path: Path, schema: Schema) -> Network:
    """A network on the CPU, for prediction."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            arrays = dict(archive)
        if (version := int(arrays.pop("version"))) <= VERSION:
            network = build_network(schema, ModelOptions(**json.loads(str(arrays.pop("options")))))
            network.load_state_dict({name: torch.from_numpy(values) for name, values in arrays.items()}, assign=True)
            return network.requires_grad_(False).eval()
    except (BadZipFile, EOFError, KeyError, RuntimeError, ValueError) as error:
        raise InputError(f"{path} is damaged, or belongs to another run: {error}") from None
    raise InputError(f"{path} has format version {version}; this release reads up to {VERSION}. Upgrade table2graph.")
