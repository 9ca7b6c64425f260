"""A network's model.npz: its contents, and how a network is saved and loaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from data_pipeline.dataset.schema import Schema
from data_pipeline.errors import InputError
from data_pipeline.storage.archives import STORED_TABLE, Misfit, read_archive, write_archive
from t2g.crosses import Cross, crosses_as_arrays, take_crosses
from t2g.embeddings.on_disk import MappedTable, StoredTable
from t2g.migrations import network_options
from t2g.model.layers import TABLE, assign_weights
from t2g.model.network import Network
from t2g.model.zoo import network_class
from t2g.options import MODELS, ModelOptions
from t2g.own_models import is_own_model
from t2g.tasks import Shrinkage

VERSION = 5
"""Version 2 adds crosses, the additive blend, bounds, piecewise-linear embeddings, and a table in files of its own.
Version 3 adds shrinkage. Version 4 adds aggregates and the sparse graph. Version 5 adds further heads, monotone curves
and histories.
"""
CROSSES = "crossed_nodes"
SHRINKAGE = "shrinkage"
LARGEST_LOADED_BYTES = 1 << 28
"""A larger table that has files of its own stays on disk."""


class ModelFile(NamedTuple):
    options: ModelOptions
    crosses: tuple[Cross, ...]
    arrays: dict[str, np.ndarray]
    stored_table: dict[str, Any] | None
    """The record of a sharded table's files, in or under this file's folder. `arrays` then lacks the table."""
    shrinkage: Shrinkage | None


def write_model_file(path: Path, model: ModelFile) -> None:
    records, cells = crosses_as_arrays(model.crosses)
    header = asdict(model.options) | {CROSSES: records, SHRINKAGE: model.shrinkage}
    if model.stored_table:
        header[STORED_TABLE] = model.stored_table
    write_archive(path, VERSION, header, model.arrays | cells)


@contextmanager
def read_model_file(path: Path) -> Iterator[ModelFile]:
    """Open a model file. It counts as damaged if its contents do not fit what the block builds from them."""
    with read_archive(path, VERSION) as (options, arrays):
        if options["model"] not in MODELS and not is_own_model(options["model"]):
            raise InputError(f"{path} holds a {options['model']} model, which is not a network. Use cluster.load.")
        crosses = take_crosses(options.pop(CROSSES, []), arrays)
        stored_table = options.pop(STORED_TABLE, None)
        shrinkage = options.pop(SHRINKAGE, None)
        model_options = ModelOptions(**network_options(options))
        yield ModelFile(model_options, crosses, arrays, stored_table, shrinkage and Shrinkage(*shrinkage))


def save_network(path: Path, network: Network, stored_table: dict[str, Any] | None = None) -> None:
    """Save a network. stored_table: the record of a sharded table's files, in or under the folder of `path`."""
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
            stored = StoredTable(path.parent, model.stored_table)
            if stored.shape != network.embedding.table.shape:
                raise Misfit(f"its table has the shape {stored.shape}")
            stored.open_and_verify()
            if whole or stored.shape[0] * stored.row_bytes <= LARGEST_LOADED_BYTES:
                weights[TABLE] = stored.whole()
            else:
                weights[TABLE] = MappedTable(network.embedding, stored).embedding.table.data
        assign_weights(network, weights)
        network.shrinkage = model.shrinkage
    return network.requires_grad_(False).eval()
