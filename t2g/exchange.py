"""What workers tell each other in a step: one all-reduce and one all-gather, which NCCL and gloo both offer."""

import torch
import torch.distributed as dist
from torch import Tensor

from t2g.sparse import RowGradients


def exchange(totals: list[Tensor], touched: RowGradients) -> RowGradients:
    """Sum the float64 `totals` over all workers, in place, and return the sum of their embedding gradients."""
    if not dist.is_initialized() or (workers := dist.get_world_size()) == 1:
        return touched
    sizes = totals[0].new_zeros(workers)
    sizes[dist.get_rank()] = len(touched.rows)
    parts = [*totals, sizes]
    flat = torch.cat([part.flatten() for part in parts])
    dist.all_reduce(flat)
    for part, summed in zip(parts, flat.split([part.numel() for part in parts]), strict=True):
        part.copy_(summed.view_as(part))
    return _gather(touched, sizes.long().tolist())


def _gather(touched: RowGradients, sizes: list[int]) -> RowGradients:
    # Rows and values travel in one message, as integers of the values' size.
    dtype = touched.values.dtype
    integer = torch.int64 if dtype == torch.float64 else torch.int32
    message = touched.rows.new_zeros(max(sizes), 1 + touched.values.shape[1], dtype=integer)
    message[: len(touched.rows), 0] = touched.rows
    message[: len(touched.rows), 1:] = touched.values.view(integer)
    received = [torch.empty_like(message) for _ in sizes]
    dist.all_gather(received, message)
    parts = [part[:size] for part, size in zip(received, sizes, strict=True)]
    rows, values = torch.cat([part[:, 0] for part in parts]), torch.cat([part[:, 1:] for part in parts])
    return RowGradients(rows.int(), values.view(dtype)).summed()
