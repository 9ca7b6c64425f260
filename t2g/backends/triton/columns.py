"""How a row's codes and numbers belong to nodes, as the embedding kernels read it."""

from typing import Any

import numpy as np
import torch

from data_pipeline.loading.transfer import upload
from t2g.nn.network import Network


def column_arguments(network: Network) -> dict[str, Any]:
    """Every feature has one code, so each node has one entry."""
    features = network.schema.features
    numeric = network.schema.numeric
    number_places = np.full(len(features), -1)
    number_places[numeric] = np.arange(len(numeric))
    arrays = {
        "first_entries": np.arange(len(features) + 1),
        "code_starts": np.cumsum([0, *(feature.codes for feature in features)]),
        "number_places": number_places,
    }
    device: torch.device = network.bias.device
    tensors = {name: upload(values.astype(np.int32), device) for name, values in arrays.items()}
    return tensors | {"ENTRIES": len(features), "MOST_ENTRIES": 1}
