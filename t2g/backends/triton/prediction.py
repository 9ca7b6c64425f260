"""Prediction through the Triton kernels, always in float32."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from triton import cdiv

from data_pipeline.core.progress import log
from data_pipeline.dataset.order import TILE
from t2g.backends.support import one_line
from t2g.backends.triton.columns import column_arguments
from t2g.backends.triton.dense_weights import named_weights
from t2g.backends.triton.kernels import embedding, plan
from t2g.backends.triton.kernels.network import predict_tiles
from t2g.backends.triton.launching import Launch
from t2g.backends.triton.plans import plan_fields
from t2g.backends.triton.sizes import capability_of, model_constants, prediction_products
from t2g.nn.network import Network

VALUES_AT_ONCE = 1 << 26
"""In X_0."""
CHECKED_ROWS = 100
TOLERANCE = 1e-4

_trusted: dict[tuple[Any, ...], bool] = {}
"""For each device and shape of model that this process has predicted with: whether the kernels passed their check."""


class KernelPrediction:
    """A network's present weights, as the kernels take them."""

    def __init__(self, network: Network, capability: int) -> None:
        model: Any = network
        arguments = model_constants(network, prediction_products(capability), capability) | column_arguments(network)
        lacking = arguments["PADDED_NODES"] - network.nodes
        arguments |= {name: weights.detach().float() for name, weights in named_weights(network).items()}
        arguments["graphs"] = pad(model.graph().detach(), (0, lacking, 0, lacking))
        arguments["table"] = network.embedding.table.detach()
        arguments["head_scale"] = float(model.head.scale)
        self.arguments: dict[str, Any] = arguments | {"TRAINING": False, "drop_chances": None, "table_rows": None}

    def launches(self, codes: Tensor, numbers: Tensor, predictions: Tensor) -> list[Launch]:
        """predictions: (rows filled up to whole tiles, outputs) float32."""
        arguments = self.arguments
        tiles = cdiv(len(codes), TILE)
        step_plan = codes.new_zeros(plan_fields(0), dtype=torch.int64)
        step_plan[int(plan.OWN_ROWS)].fill_(len(codes))
        arguments = arguments | {
            "plan": step_plan,
            "own_tiles": tiles,
            "codes": codes.int().contiguous(),
            "numbers": numbers.float().contiguous() if numbers.numel() else predictions,
            "first_nodes": predictions.new_empty(tiles, arguments["NODES"], TILE, arguments["PADDED_WIDTH"]),
            "predictions": predictions,
        }
        node_groups = cdiv(arguments["NODES"], arguments["NODE_GROUP"])
        return [Launch(embedding.embed, (tiles, node_groups), arguments), Launch(predict_tiles, (tiles,), arguments)]

    def outputs(self, codes: Tensor, numbers: Tensor) -> Tensor:
        """As `Network.own_outputs`. A row with a code outside its vocabulary gets NaN."""
        arguments = self.arguments
        if codes.shape[1] != arguments["ENTRIES"] or numbers.shape != (len(codes), arguments["NUMBERS"]):
            raise ValueError("the codes and numbers do not have the model's columns.")
        predictions = codes.new_empty(cdiv(len(codes), TILE) * TILE, arguments["OUTPUTS"], dtype=torch.float32)
        at_once = VALUES_AT_ONCE // (arguments["NODES"] * arguments["PADDED_WIDTH"] * TILE) * TILE
        for start in range(0, len(codes), at_once):
            rows = slice(start, start + at_once)
            for launch in self.launches(codes[rows], numbers[rows], predictions[rows]):
                launch()
        return predictions[: len(codes)].double()


def kernel_outputs(network: Network, codes: Tensor, numbers: Tensor) -> Tensor:
    with torch.cuda.device_of(codes):  # Triton launches on the current device
        return KernelPrediction(network, capability_of(codes.device)).outputs(codes, numbers)


def checked_outputs(network: Network, codes: Tensor, numbers: Tensor) -> Tensor:
    """The kernels' outputs, once their first ones have matched plain PyTorch's. Otherwise plain PyTorch's."""
    numeric = len(network.schema.numeric)
    key = (
        codes.device,
        network.nodes,
        network.entries,
        numeric,
        network.width,
        network.options.layers,
        network.outputs,
    )
    if len(codes) and key not in _trusted:
        failure = _failure(network, codes[:CHECKED_ROWS], numbers[:CHECKED_ROWS])
        _trusted[key] = not failure
        if failure:
            log.warning(f"plain PyTorch predicts: the Triton kernel {failure}.")
    if _trusted.get(key):
        return kernel_outputs(network, codes, numbers)
    return network.reference_outputs(codes, numbers)


def _failure(network: Network, codes: Tensor, numbers: Tensor) -> str | None:
    expected = network.reference_outputs(codes, numbers)
    try:
        found = kernel_outputs(network, codes, numbers)
    except Exception as error:  # a compiler or a driver can raise anything
        return f"does not build ({one_line(error)})"
    if not torch.allclose(found, expected, rtol=TOLERANCE, atol=TOLERANCE, equal_nan=True):
        return f"differs from it by {(found - expected).abs().max():.2g}"
    return None
