"""How a row's codes and numbers belong to nodes, as the embedding kernels read it."""

from typing import Any

import numpy as np
import torch

from data_pipeline.loading.transfer import upload
from t2g.nn.network import Network


def column_arguments(network: Network) -> dict[str, Any]:
    """Each node has an entry of its own. The values of the lists follow those, list after list."""
    numeric = network.schema.numeric
    number_places = np.full(network.nodes, -1)
    number_places[numeric] = np.arange(len(numeric))
    lengths = np.bincount(network.embedding.node_of) - 1
    arrays = {
        "first_values": network.nodes + np.cumsum([0, *lengths]),
        "code_starts": network.embedding.held_starts,
        "number_places": number_places,
    }
    device: torch.device = network.bias.device
    tensors = {name: upload(values.astype(np.int32), device) for name, values in arrays.items()}
    return tensors | {"ENTRIES": network.entries, "LONGEST_LIST": int(lengths.max())}
