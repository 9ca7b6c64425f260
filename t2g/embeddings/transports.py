"""How the workers exchange messages: through their process group, or through one machine's memory."""

import os
import select
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

Write = Callable[[Tensor], object]
LONGEST_POLL_MILLISECONDS = 2**31 - 1


def shared_copy(values: Tensor) -> Tensor | None:
    """Rank 0's values in shared memory, or None on every worker if the system does not allow that for any one.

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


class Transport:
    """Carries int32 messages, which have the same size on all workers, by the all-gather of NCCL or gloo."""

    def all_gather(self, size: int, device: torch.device, write: Write) -> list[Tensor]:
        """Each rank's message, valid until the next call. write: fills in this worker's."""
        own = torch.empty(size, dtype=torch.int32, device=device)
        received = [torch.empty_like(own) for _ in range(dist.get_world_size())]
        write(own)
        dist.all_gather(received, own)
        return received


class PipeBarrier:
    """A barrier for the workers of one machine. Each writes a byte to every worker's pipe, and reads its own pipe."""

    def __init__(self, prefix: Path, wait_seconds: float) -> None:
        self.wait_milliseconds = min(1000 * wait_seconds, LONGEST_POLL_MILLISECONDS)
        paths = [Path(f"{prefix}-{rank}") for rank in range(dist.get_world_size())]
        os.mkfifo(paths[dist.get_rank()])
        dist.barrier()
        self.pipes = [path.open("r+b", buffering=0) for path in paths]
        self.own_pipe = self.pipes[dist.get_rank()]
        self.poller = select.poll()
        self.poller.register(self.own_pipe, select.POLLIN)

    def wait(self) -> None:
        for pipe in self.pipes:
            pipe.write(b".")
        absent = len(self.pipes)
        while absent:
            if not self.poller.poll(self.wait_milliseconds):
                raise RuntimeError("another worker has not answered within --wait-minutes.")
            absent -= len(self.own_pipe.read(absent))


class SharedMemoryTransport(Transport):
    """A transport for CPU workers on one machine: each reads the others' mapped files, and copies nothing.

    Against gloo, this saves two workers 32% of a step's time at 8 columns and 1,024 rows, and 13% at 39 and 4,096.
    Calls take turns between two buffers and two barriers, since a worker can be one call ahead of another but not two.
    """

    def __init__(self, folder: Path, wait_seconds: float) -> None:
        """All workers of the process group call this together, with the same empty folder."""
        self.folder = folder
        self.rank = dist.get_rank()
        self.world_size = dist.get_world_size()
        self.gather_barriers = [PipeBarrier(folder / f"barrier-{turn}", wait_seconds) for turn in (0, 1)]
        self.barrier = PipeBarrier(folder / "barrier", wait_seconds)
        """A barrier for the caller to use between any two calls of `all_gather`."""
        self.turn = 0
        self.capacity = 0
        self.mapped: dict[int, Tensor] = {}
        """Each rank's two buffers, (2, capacity)."""

    def all_gather(self, size: int, device: torch.device, write: Write) -> list[Tensor]:
        if size > self.capacity or not self.capacity:
            self.capacity = 1 << (size + 1).bit_length()
            self.mapped = {}
            # The zeros are written out, so that a full disk is an error now and not a fault on some later write.
            self._path(self.rank).write_bytes(bytes(2 * 4 * self.capacity))
        self.turn = 1 - self.turn
        write(self._buffer(self.rank)[:size])
        self.gather_barriers[self.turn].wait()
        return [self._buffer(rank)[:size] for rank in range(self.world_size)]

    def _path(self, rank: int) -> Path:
        return self.folder / f"messages-{self.capacity}-{rank}"

    def _buffer(self, rank: int) -> Tensor:
        if rank not in self.mapped:
            both = torch.from_file(str(self._path(rank)), shared=True, size=2 * self.capacity, dtype=torch.int32)
            self.mapped[rank] = both.view(2, self.capacity)
        return self.mapped[rank][self.turn]
