"""An embedding table that every worker holds whole, and the messages that keep the copies alike."""

from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from t2g.embeddings.row_optimizers import RowGradients
from t2g.embeddings.store import EmbeddingStore, pack, unpack
from t2g.embeddings.transports import PipeBarrier, SharedMemoryTransport, Transport, shared_copy

MAX_GATHERED = 1 << 18
"""The totals travel with the rows while all workers' together are no more than this. Larger ones are all-reduced."""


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
        """The message's length in int32 words."""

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


class ReplicatedStore(EmbeddingStore):
    """A table that every worker holds whole. Workers gather the touched rows' gradients, and apply the same update.

    That takes one all-gather as a rule, which also carries the totals. Its messages must have one size before anyone
    knows the others' counts, so their capacity follows the last step's, and a step that outgrows it is sent again.
    """

    def __init__(self, table: Tensor, world_size: int, transport: Transport) -> None:
        super().__init__(table)
        self.world_size = world_size
        self.transport = transport
        self.capacity = 2
        self.after_update: PipeBarrier | None = None

    def share_updates(self) -> tuple[int, int]:
        """Workers that share their messages' memory then share one table too, and each updates its own rows."""
        if not isinstance(self.transport, SharedMemoryTransport):
            return 0, 1
        held = [self.table, *self.optimizer.state[self.table].values()]
        copies = [shared_copy(each.detach()) for each in held]
        if any(each is None for each in copies):
            return 0, 1
        for tensor, copy in zip(held, copies, strict=True):
            tensor.data = copy
        self.after_update = self.transport.barrier
        return dist.get_rank(), self.world_size

    def update(self, gradients: list[RowGradients]) -> None:
        super().update(gradients)
        if self.after_update:
            self.after_update.wait()

    def exchange(
        self, totals: list[Tensor], gradients: list[RowGradients], most_entries: int | None = None
    ) -> list[RowGradients]:
        self.traffic["steps"] += 1
        capacity = self.capacity if most_entries is None else most_entries
        own_count = sum(len(each.rows) for each in gradients)
        own_totals = pack([*totals, totals[0].new_full((), own_count)])

        received = None
        if self.world_size * len(own_totals) <= MAX_GATHERED:
            messages = self._all_gather(own_totals, gradients, capacity)
            all_totals = torch.stack([message.totals for message in messages])
            sums = all_totals.sum(dim=0)
            counts = all_totals[:, -1]
            received = [message.gradients for message in messages]
        else:
            sums, counts = self._all_reduce(own_totals)
        unpack(sums, totals)

        if most_entries is not None:
            return received or self._gather_gradients(gradients, most_entries)

        sizes = counts.long().tolist()
        if received is None or max(sizes) > capacity:
            received = self._gather_gradients(gradients, max(sizes))
        self._adapt_capacity(max(sizes))
        return [RowGradients(each.rows[:size], each.values[:size]) for each, size in zip(received, sizes, strict=True)]

    def _count(self, moved: int) -> None:
        self.traffic.update(collectives=1, bytes=moved, sent=moved)

    def _all_gather(self, totals: Tensor, gradients: list[RowGradients], capacity: int) -> list[Message]:
        layout = MessageLayout(len(totals), capacity, like=gradients[0].values)
        buffers = self.transport.all_gather(layout.size, totals.device, partial(layout.write, totals, gradients))
        self._count(4 * layout.size * (self.world_size - 1))
        return [layout.read(buffer) for buffer in buffers]

    def _gather_gradients(self, gradients: list[RowGradients], capacity: int) -> list[RowGradients]:
        no_totals = gradients[0].values.new_empty(0, dtype=torch.float64)
        return [message.gradients for message in self._all_gather(no_totals, gradients, capacity)]

    def _all_reduce(self, own_totals: Tensor) -> tuple[Tensor, Tensor]:
        """The sums of the totals, and each worker's count, which survives the sum by having a place of its own."""
        is_own_rank = torch.arange(self.world_size, device=own_totals.device) == dist.get_rank()
        sums = torch.cat([own_totals[:-1], own_totals[-1] * is_own_rank])
        dist.all_reduce(sums)
        self._count(2 * sums.nbytes * (self.world_size - 1) // self.world_size)
        return sums, sums[-self.world_size :]

    def _adapt_capacity(self, largest_count: int) -> None:
        """Grow the capacity at once, with 3% to spare, or shrink it slowly."""
        self.capacity = max(largest_count * 33 // 32 + 16, self.capacity * 63 // 64)
