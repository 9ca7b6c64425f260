"""Save and load a trained network."""

from pathlib import Path
from typing import Any

import torch

from data_pipeline.dataset.schema import Schema
from data_pipeline.storage.archives import Misfit
from t2g.distributed.mapped import MappedTable
from t2g.distributed.stored import StoredTable
from t2g.model_file import ModelFile, read_model_file, write_model_file
from t2g.models import network_class
from t2g.nn.layers import assign_weights
from t2g.nn.network import Network
from t2g.nn.rules import TABLE

LARGEST_LOADED_BYTES = 1 << 28
"""A larger table that has files of its own stays on disk."""


def save_network(path: Path, network: Network, stored_table: dict[str, Any] | None = None) -> None:
    """stored_table: the record of a sharded table's files, which lie in or under the folder of `path`."""
    arrays = {
        name: each.cpu().numpy() for name, each in network.state_dict().items() if name != TABLE or not stored_table
    }
    write_model_file(path, ModelFile(network.options, network.crossed, arrays, stored_table, network.shrinkage))


def load_network(path: Path, schema: Schema, whole: bool = False) -> Network:
    """A network on the CPU, for prediction. whole: with its table in memory, however large that is."""
    with read_model_file(path) as model:
        network = network_class(model.options.model)(schema, model.options, model.crosses)
        weights = {name: torch.from_numpy(values) for name, values in model.arrays.items()}
        if model.stored_table:
            weights[TABLE] = _open_table(network, StoredTable(path.parent, model.stored_table), whole)
        assign_weights(network, weights)
        network.shrinkage = model.shrinkage
    return network.requires_grad_(False).eval()


def _open_table(network: Network, stored: StoredTable, whole: bool) -> torch.Tensor:
    """What the network itself is to hold of it."""
    if stored.shape != network.embedding.table.shape:
        raise Misfit(f"its table has the shape {stored.shape}")
    stored.open_and_verify()
    if whole or stored.shape[0] * stored.row_bytes <= LARGEST_LOADED_BYTES:
        return stored.whole()
    MappedTable(network.embedding, stored)
    return network.embedding.table.data
