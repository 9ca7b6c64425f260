"""What workers tell each other in a step: as a rule one all-gather."""

from collections import Counter

import torch
import torch.distributed as dist
from torch import Tensor

from t2g.distributed.transports import Post
from t2g.nn.sparse import RowGradients

MOST_GATHERED = 1 << 18
"""Dense sums ride along with the rows while all workers' together are no more than this. Others are all-reduced."""


class Exchange:
    """A message holds, as int32: the count of entries, the dense sums, and room for so many rows and their values.

    All messages have one size. The room follows the last step's counts, and a step that outgrows it is sent again.
    """

    def __init__(self, alone: bool = False) -> None:
        """alone: this worker exchanges nothing, even in a process group."""
        self.alone = alone
        self.post, self.room, self.traffic = Post(), 2, Counter[str]()
        """`traffic` counts the steps, their collectives, and the bytes that this worker receives."""

    @property
    def workers(self) -> int:
        return dist.get_world_size() if dist.is_initialized() and not self.alone else 1

    def gather_into(self, received: Tensor, message: Tensor) -> None:
        """A whole step's exchange, for a caller with buffers of its own. received: (workers, the message's size)."""
        if self.workers > 1:
            dist.all_gather_into_tensor(received.view(-1), message)
            self.traffic.update(steps=1, collectives=1, bytes=message.nbytes * (self.workers - 1))

    def __call__(self, totals: list[Tensor], parts: list[RowGradients], room: int | None = None) -> list[RowGradients]:
        """Sum the float64 `totals` over all workers, in place, and return everyone's embedding gradients.

        room: a bound on any worker's entries. With it the host never waits, and the padding comes back as zeros.
        """
        workers = self.workers
        if workers == 1:
            return parts
        count = sum(len(part.rows) for part in parts)
        flat = torch.cat([*(each.flatten() for each in totals), totals[0].new_full((1,), count)])
        if rides := workers * len(flat) <= MOST_GATHERED:
            dense, received = self._gather(flat, parts, self.room if room is None else room)
            flat, counts = dense.sum(dim=0), dense[:, -1]
        else:
            flat = torch.cat([flat[:-1], flat[-1] * (torch.arange(workers, device=flat.device) == dist.get_rank())])
            dist.all_reduce(flat)
            self.traffic.update(collectives=1, bytes=2 * flat.nbytes * (workers - 1) // workers)
            counts = flat[-workers:]
        start = 0
        for each in totals:
            each.copy_(flat[start : (start := start + each.numel())].view_as(each))
        self.traffic["steps"] += 1
        if room is not None:
            return received if rides else self._gather(flat[:0], parts, room)[1]
        sizes = counts.long().tolist()
        if not rides or max(sizes) > self.room:
            received = self._gather(flat[:0], parts, max(sizes))[1]
        self.room = max(max(sizes) * 33 // 32 + 16, self.room * 63 // 64)
        return [RowGradients(part.rows[:size], part.values[:size]) for part, size in zip(received, sizes, strict=True)]

    def _gather(self, dense: Tensor, parts: list[RowGradients], room: int) -> tuple[Tensor, list[RowGradients]]:
        workers, like, room = dist.get_world_size(), parts[0].values, room + 2 - room % 2
        sizes = [2 * len(dense), room, room * like.shape[1] * like.element_size() // 4]

        def opened(message: Tensor) -> tuple[Tensor, RowGradients]:
            own, rows, values = message.split(sizes)
            return own.view(torch.float64), RowGradients(rows, values.view(like.dtype).view(room, like.shape[1]))

        def write(message: Tensor) -> None:
            own, entries = opened(message)
            own.copy_(dense)
            if (count := sum(len(part.rows) for part in parts)) <= room:
                for whole, pieces in zip(entries, zip(*parts, strict=True), strict=True):
                    torch.cat(pieces, out=whole[:count])
                    whole[count:].zero_()

        everyone = list(map(opened, self.post.gather(sum(sizes), dense.device, write)))
        self.traffic.update(collectives=1, bytes=4 * sum(sizes) * (workers - 1))
        return torch.stack([each[0] for each in everyone]), [each[1] for each in everyone]
