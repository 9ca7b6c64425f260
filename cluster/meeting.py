"""Workers find each other, and form one process group."""

from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from cluster.plan import Plan, Seat


def meet(plan: Plan, seat: Seat, scratch: Path) -> tuple[torch.device, dist.Store]:
    device, timeout = torch.device("cpu"), timedelta(seconds=plan.wait_seconds)
    if plan.device == "gpu":
        # A scheduler that binds a GPU to each task shows it as the only one.
        torch.cuda.set_device(device := torch.device("cuda", seat.local_rank % torch.cuda.device_count()))
    store: dist.Store
    if seat.host is None:
        store = dist.FileStore(str(scratch / "store"), -1)  # a TCP store would listen on every interface
        store.set_timeout(timeout)
    else:
        serves = seat.serves and seat.rank == 0
        store = dist.PrefixStore(plan.job, dist.TCPStore(seat.host, seat.port, is_master=serves, timeout=timeout))
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=seat.rank, world_size=plan.size, timeout=timeout)
    return device, store
