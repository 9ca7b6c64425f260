"""One tensor in the memory of all workers of a machine."""

import os
from contextlib import ExitStack, suppress

import torch
import torch.distributed as dist
from torch import Tensor


def shared_copy(values: Tensor) -> Tensor | None:
    """Rank 0's values, or None on every worker if the system does not allow that for any one of them.

    The memory is an anonymous file of Linux, which is never written to a disk, is not limited by the size of /dev/shm,
    and goes with the last process, however that ends.
    """
    shared = None
    with ExitStack() as stack:
        paths: list[str | None] = [None]
        if dist.get_rank() == 0 and hasattr(os, "memfd_create"):
            with suppress(OSError):
                file = stack.enter_context(os.fdopen(os.memfd_create("t2g-table"), "wb"))
                file.truncate(values.nbytes)
                paths = [f"/proc/{os.getpid()}/fd/{file.fileno()}"]
        dist.broadcast_object_list(paths)
        if paths[0]:
            with suppress(RuntimeError):
                shared = torch.from_file(paths[0], shared=True, size=values.numel(), dtype=values.dtype).view_as(values)
        if shared is not None and dist.get_rank() == 0:
            shared.copy_(values)
        failures = torch.tensor(int(shared is None))
        dist.all_reduce(failures)
    if shared is None or failures:
        return None
    shared.sum()  # maps the pages in order, where the first steps would fault on each by itself
    return shared
