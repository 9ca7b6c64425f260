"""The one way to get a trained model's outputs for encoded rows, wherever the rows and the model are."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from data_pipeline.loading.transfer import send


class RowModel(Protocol):
    """A `Network`, or any other model of a table's rows."""

    @property
    def bias(self) -> Tensor:
        """Its device is the model's."""

    def __call__(self, codes: Tensor, numbers: Tensor) -> Tensor: ...


@torch.no_grad()
def score_rows(model: RowModel, codes: np.ndarray | Tensor, numbers: np.ndarray | Tensor) -> Tensor:
    """Logits, or standardised values, (rows, outputs) on the model's device. The host does not wait for a GPU."""
    device = model.bias.device
    return model(send(codes, device), send(numbers, device))
