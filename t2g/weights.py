"""Save and load a trained network."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from data_pipeline.core.errors import InputError
from data_pipeline.dataset.schema import Schema
from data_pipeline.storage.archives import read_archive, write_archive
from data_pipeline.storage.table_files import STORED_TABLE
from t2g.crosses import crosses_as_arrays, take_crosses
from t2g.distributed.mapped import MappedTable
from t2g.distributed.stored import StoredTable
from t2g.models import network_class
from t2g.nn.embedding import TABLE
from t2g.nn.network import Network
from t2g.options import EARLIER_DEFAULTS, MODELS, ModelOptions
from t2g.own_models import is_own_model

VERSION = 2
"""Version 2 adds crosses, the additive blend, bounds, piecewise-linear embeddings, and a table in files of its own."""
CROSSES = "crossed_nodes"
LARGEST_LOADED_BYTES = 1 << 28
"""A larger table that has files of its own stays on disk."""


def save_network(path: Path, network: Network, stored_table: dict[str, Any] | None = None) -> None:
    """stored_table: the record of a sharded table's files, which lie in or under the folder of `path`."""
    weights = network.state_dict()
    records, cells = crosses_as_arrays(network.crossed)
    header = asdict(network.options) | {CROSSES: records}
    if stored_table:
        del weights[TABLE]
        header[STORED_TABLE] = stored_table
    write_archive(path, VERSION, header, {name: each.cpu().numpy() for name, each in weights.items()} | cells)


def load_network(path: Path, schema: Schema, whole: bool = False) -> Network:
    """A network on the CPU, for prediction. whole: with its table in memory, however large that is."""
    with read_archive(path, VERSION) as (options, arrays):
        if options["model"] not in MODELS and not is_own_model(options["model"]):
            raise InputError(f"{path} holds a {options['model']} model, which is not a network. Use cluster.load.")
        crosses = take_crosses(options.pop(CROSSES, []), arrays)
        record = options.pop(STORED_TABLE, None)
        network = network_class(options["model"])(schema, ModelOptions(**EARLIER_DEFAULTS | options), crosses)
        weights = {name: torch.from_numpy(values) for name, values in arrays.items()}
        if record:
            weights[TABLE] = _open_table(network, StoredTable(path.parent, record), whole)
        network.load_state_dict(weights, assign=True)
    return network.requires_grad_(False).eval()


def _open_table(network: Network, stored: StoredTable, whole: bool) -> torch.Tensor:
    """What the network itself is to hold of it."""
    if stored.shape != network.embedding.table.shape:
        raise ValueError(f"its table has the shape {stored.shape}")
    stored.open_and_verify()
    if whole or stored.shape[0] * stored.row_bytes <= LARGEST_LOADED_BYTES:
        return stored.whole()
    MappedTable(network.embedding, stored)
    return network.embedding.table.data
