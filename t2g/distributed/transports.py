"""Two ways for every worker to get every worker's message. Both take int32 messages of one size."""

import os
import select
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Write = Callable[[Tensor], object]


class Post:
    """An all-gather, which NCCL and gloo both offer."""

    buffer: Tensor | None = None

    def gather(self, size: int, device: torch.device, write: Write) -> list[Tensor]:
        """write: fills in this worker's message. The messages hold until the next call."""
        workers = dist.get_world_size()
        if self.buffer is None or self.buffer.shape[1] < size:
            self.buffer = torch.empty(workers + 1, size + size // 8 * 2, dtype=torch.int32, device=device)
        own, *received = self.buffer[:, :size]
        write(own)
        dist.all_gather(received, own)
        return received


class SharedPost(Post):
    """For CPU workers on one machine: each reads the others' mapped files, and copies nothing.

    Calls use two sets of files and pipes in turn, since a worker can be one call ahead of another but not two.
    """

    def __init__(self, folder: Path, wait_seconds: float) -> None:
        self.folder, self.wait_seconds, self.rank, self.ranks = (
            folder,
            wait_seconds,
            dist.get_rank(),
            range(dist.get_world_size()),
        )
        self.room, self.turn = 0, 0
        self.files: dict[int, Tensor] = {}
        for turn in (0, 1):
            os.mkfifo(folder / f"bell-{turn}-{self.rank}")
        dist.barrier()
        self.bells: Any = [
            [(folder / f"bell-{turn}-{i}").open("r+b", buffering=0) for i in self.ranks] for turn in (0, 1)
        ]

    def _slot(self, rank: int) -> Tensor:
        if rank not in self.files:
            path = str(self.folder / f"messages-{self.room}-{rank}")
            self.files[rank] = torch.from_file(path, shared=True, size=2 * self.room, dtype=torch.int32).view(2, -1)
        return self.files[rank][self.turn]

    def gather(self, size: int, device: torch.device, write: Write) -> list[Tensor]:
        if size > self.room or not self.room:
            self.room, self.files = 1 << (size + 1).bit_length(), {}
            # Written out, so that a full disk is an error now and not a fault on some later write.
            (self.folder / f"messages-{self.room}-{self.rank}").write_bytes(bytes(8 * self.room))
        self.turn ^= 1
        write(self._slot(self.rank)[:size])
        bells, waiting = self.bells[self.turn], len(self.ranks)
        for bell in bells:
            bell.write(b".")
        (poll := select.poll()).register(bells[self.rank], select.POLLIN)
        while waiting:
            if not poll.poll(min(1000 * self.wait_seconds, 2**31 - 1)):
                raise RuntimeError("another worker has not answered within --wait-minutes.")
            waiting -= len(bells[self.rank].read(waiting))
        return [self._slot(rank)[:size] for rank in self.ranks]
