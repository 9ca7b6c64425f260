"""Indexing whose gradient is the same in every run, which exact resuming rests on."""

from torch import Tensor
from torch.nn.functional import embedding


def take_rows(values: Tensor, index: Tensor) -> Tensor:
    """values[index], for an index of any shape, with repeats.

    On a GPU the backward passes of `index_select` and `gather` add floats by atomics, in any order. That of
    `embedding` sorts first. On a CPU all add in order, and `index_select` is the fastest.
    """
    rows = values.reshape(len(values), -1)
    taken = rows.index_select(0, index.flatten()) if values.is_cpu else embedding(index.flatten(), rows)
    return taken.view(*index.shape, *values.shape[1:])
