"""What a worker sends to all others in a step of a replicated table."""

from typing import NamedTuple

import torch
from torch import Tensor

from t2g.nn.sparse import RowGradients


class Message(NamedTuple):
    """Views of one int32 buffer."""

    totals: Tensor
    gradients: RowGradients


class MessageLayout:
    """Float64 totals, then a fixed number of table rows, then a gradient for each of those rows."""

    def __init__(self, totals: int, entries: int, like: Tensor) -> None:
        """entries: the least number of gradients that must fit. like: gradients of the right type and width."""
        # An even capacity keeps each section aligned for float64.
        self.capacity = entries + 2 - entries % 2
        self.dtype = like.dtype
        self.width = like.shape[1]
        self.sections = [2 * totals, self.capacity, self.capacity * self.width * like.element_size() // 4]
        self.size = sum(self.sections)
        """In int32 words."""

    def read(self, buffer: Tensor) -> Message:
        totals, rows, values = buffer.split(self.sections)
        values = values.view(self.dtype).view(self.capacity, self.width)
        return Message(totals.view(torch.float64), RowGradients(rows, values))

    def write(self, totals: Tensor, gradients: list[RowGradients], buffer: Tensor) -> None:
        """The gradients are padded with zeros, or left out if they do not fit."""
        message = self.read(buffer)
        message.totals.copy_(totals)
        count = sum(len(each.rows) for each in gradients)
        if count > self.capacity:
            return
        rows, values = message.gradients
        torch.cat([each.rows for each in gradients], out=rows[:count])
        torch.cat([each.values for each in gradients], out=values[:count])
        rows[count:].zero_()
        values[count:].zero_()
