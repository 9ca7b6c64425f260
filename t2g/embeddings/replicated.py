"""An embedding table that every worker holds whole, and the messages that keep the copies alike."""

from typing import Any

import torch
from torch import Tensor

from t2g.embeddings.row_optimizers import RowGradients
from t2g.embeddings.store import EmbeddingStore, pack, unpack
from t2g.embeddings.transports import PipeBarrier, SharedMemoryTransport, Transport, shared_copy

MAX_GATHERED = 1 << 18
"""The totals travel with the rows while all workers' together are no more than this. Larger ones are all-reduced."""
Message = tuple[Tensor, RowGradients]
"""The totals and the gradients, as views of one int32 buffer."""


class ReplicatedStore(EmbeddingStore):
    """A table that every worker holds whole. Workers gather the touched rows' gradients, and apply the same update.

    That takes one all-gather as a rule, which also carries the totals. Its messages must have one size before anyone
    knows the others' counts, so their capacity follows the last step's, and a step that outgrows it is sent again.
    """

    def __init__(self, table: Tensor, rank: int, world_size: int, transport: Transport) -> None:
        super().__init__(table)
        self.rank = rank
        self.world_size = world_size
        self.transport = transport
        self.capacity = 2
        self.after_update: PipeBarrier | None = None

    def share_updates(self) -> tuple[int, int]:
        """Workers that share their messages' memory then share one table too, and each updates its own rows."""
        if not isinstance(self.transport, SharedMemoryTransport):
            return 0, 1
        held = [self.table, self.squares]
        copies: list[Any] = [shared_copy(each.detach()) for each in held]
        if any(each is None for each in copies):
            return 0, 1
        for tensor, copy in zip(held, copies, strict=True):
            tensor.data = copy
        self.after_update = self.transport.barrier
        return self.rank, self.world_size

    def update(self, gradients: list[RowGradients]) -> None:
        super().update(gradients)
        if self.after_update:
            self.after_update.wait()

    def exchange(
        self, totals: list[Tensor], gradients: list[RowGradients], most_entries: int | None = None
    ) -> list[RowGradients]:
        self.traffic["steps"] += 1
        capacity = most_entries or self.capacity
        # Each worker's count of gradients survives the sum by having a place of its own.
        counts = totals[0].new_zeros(self.world_size)
        counts[self.rank].fill_(sum(len(each.rows) for each in gradients))
        sums = pack([*totals, counts])

        messages = []
        if self.world_size * len(sums) <= MAX_GATHERED:
            messages = self._all_gather(sums, gradients, capacity)
            sums = torch.stack([own_totals for own_totals, _ in messages]).sum(dim=0)
        else:
            self.all_reduce(sums).wait()
        unpack(sums, [*totals, counts])

        sizes = [most_entries] if most_entries else counts.long().tolist()
        if not messages or max(sizes) > capacity:
            messages = self._all_gather(sums[:0], gradients, max(sizes))
        received = [own_gradients for _, own_gradients in messages]
        if most_entries:
            return received
        # The capacity grows at once, with 3% to spare, and shrinks slowly.
        self.capacity = max(max(sizes) * 33 // 32 + 16, self.capacity * 63 // 64)
        return [RowGradients(each.rows[:size], each.values[:size]) for each, size in zip(received, sizes, strict=True)]

    def _all_gather(self, totals: Tensor, gradients: list[RowGradients], entries: int) -> list[Message]:
        """Each worker's message: float64 totals, room for `entries` rows or more, and a gradient for each row."""
        like = gradients[0].values
        capacity = entries + 2 - entries % 2  # an even one keeps each section aligned for float64
        sections = [2 * len(totals), capacity, capacity * like.shape[1] * like.element_size() // 4]

        def read(buffer: Tensor) -> Message:
            sums, rows, values = buffer.split(sections)
            return sums.view(torch.float64), RowGradients(rows, values.view(like.dtype).view(capacity, -1))

        def write(buffer: Tensor) -> None:
            """The gradients are padded with zeros, or left out if they do not fit."""
            sums, (rows, values) = read(buffer)
            sums.copy_(totals)
            count = sum(len(each.rows) for each in gradients)
            if count <= capacity:
                torch.cat([each.rows for each in gradients], out=rows[:count])
                torch.cat([each.values for each in gradients], out=values[:count])
                rows[count:].zero_()
                values[count:].zero_()

        moved = 4 * sum(sections) * (self.world_size - 1)
        self.traffic.update(collectives=1, bytes=moved, sent=moved)
        return [read(buffer) for buffer in self.transport.all_gather(sum(sections), totals.device, write)]
