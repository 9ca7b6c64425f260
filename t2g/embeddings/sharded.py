"""An embedding table of which each worker holds a share, and who asks whom for which rows."""

from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from t2g.embeddings.on_disk import write_share
from t2g.embeddings.row_optimizers import RowGradients
from t2g.embeddings.store import EmbeddingStore, Ownership, ReadRows, pack, unpack
from t2g.model.embedding import ColumnEmbedding
from t2g.numerics import on_grid


class Route(NamedTuple):
    """One step's requests, as one worker sees them."""

    slots: Tensor
    """Where the rows that it asks for belong in its window, owner after owner."""
    slot_counts: list[int]
    asked: Tensor
    """The places in its own share that it is asked for, worker after worker."""
    asked_counts: list[int]


def _by_step(values: Tensor, counts: Tensor, counts_on_host: Tensor) -> Sequence[Tensor]:
    """Regroup values from worker-then-step order to step-then-worker order. counts: (workers, steps)."""
    workers, steps = counts.shape
    step_of_count = torch.arange(steps, dtype=torch.int32, device=values.device).repeat(workers)
    step_of_value = step_of_count.repeat_interleave(counts.flatten(), output_size=len(values))
    return values[step_of_value.argsort(stable=True)].split(counts_on_host.sum(dim=0).tolist())


class ShardedStore(EmbeddingStore):
    """A table in which each row has one owner. Hot rows are also resident on every worker, so no owner is swamped.

    The network reads a `Window`. Before a step, its slots are filled from their owners by all-to-all, and the slots'
    gradients return the same way. The resident rows' gradients are all-reduced, and every worker updates its own copy.
    `table` holds that copy, and then the worker's share.
    """

    is_sharded = True

    def __init__(self, embedding: ColumnEmbedding, resident: np.ndarray, capacity: int, device: torch.device) -> None:
        """resident: rows of the table. capacity: the most rows of data that this worker has in a step."""
        self.embedding = embedding
        self.rank = dist.get_rank()
        self.world_size = dist.get_world_size()
        self.ownership = Ownership(int(embedding.table_starts[-1]), self.world_size)
        self.window = embedding.look_through_window(self, resident, capacity).to(device)
        self.resident_count = len(self.window.resident)
        held = self.resident_count + self.ownership.share(self.rank)
        super().__init__(torch.zeros(held, embedding.table.shape[1], device=device))
        self.drop_chances = torch.zeros(held, device=device)

        is_own = self.ownership.owners(self.window.resident) == self.rank
        self.own_resident = is_own.nonzero().flatten()
        """The positions of the resident rows that this worker owns."""
        self.own_resident_places = self._places(self.window.resident[is_own])
        self.sum_of_place = torch.zeros(len(embedding.table), dtype=torch.int64, device=device)
        """The place at which this step's gradient of each row of the window is summed."""
        self.sum_of_place[self.window.resident_places] = torch.arange(self.resident_count, device=device)
        self.routes = deque[Route]()
        self.in_flight: list[Any] = []

    @property
    def largest_share_bytes(self) -> int:
        return self.ownership.share(0) * self.table[0].nbytes

    def _places(self, rows: Tensor) -> Tensor:
        """The positions in `table` of rows that this worker owns."""
        return self.resident_count + self.ownership.places(rows)

    def fill(self, held: Tensor, read: ReadRows) -> None:
        """A worker reads only what it owns, and gets the other resident rows from their owners."""
        for rows in self.ownership.owned_by(self.rank):
            held[self._places(rows)] = read(rows).to(held.device)
        resident = held[: self.resident_count].zero_()
        resident[self.own_resident] = held[self.own_resident_places]
        dist.all_reduce(resident.view(torch.int32))

    def add(self, rows: Tensor, values: Tensor) -> None:
        rows = rows.to(self.table.device, torch.int32)
        values = values.to(self.table.device)
        is_resident, positions = self.window.find(rows)
        is_held = is_resident | (self.ownership.owners(rows) == self.rank)
        self.table[torch.where(is_resident, positions, self._places(rows))[is_held]] += values[is_held]

    def hold_drop_chances(self, read: ReadRows) -> Tensor:
        self.fill(self.drop_chances, read)
        in_window = self.drop_chances.new_zeros(len(self.embedding.table))
        in_window[self.window.resident_places] = self.drop_chances[: self.resident_count]
        return in_window

    def write(self, held: Tensor, run: Path, folder: str) -> dict[str, Any]:
        """All workers write their shares of a tensor that is laid out as `table` is, for a `StoredTable`."""
        dist.barrier()  # rank 0 may still be removing the files that no record names
        held[self.own_resident_places] = held[self.own_resident]
        files: list[Any] = [None] * self.world_size
        dist.all_gather_object(files, write_share(run, folder, self.rank, held[self.resident_count :]))
        return {"shape": [self.ownership.rows, *held.shape[1:]], "files": files}

    def held_rows(self, codes: Tensor, numbers: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the rows in ranges that fit the window. All workers get the same number of ranges."""
        ranges = torch.tensor(len(self.window.split(len(codes))), device=self.table.device)
        dist.all_reduce(ranges, dist.ReduceOp.MAX)
        lengths = self.window.split(len(codes), int(ranges))
        for some in zip(self.plan(codes, lengths).split(lengths), numbers.split(lengths), strict=True):
            self.fetch()
            yield some

    def plan(self, codes: Tensor, lengths: Sequence[int]) -> Tensor:
        """All entries of a step that want the same row share one slot."""
        wanted, places = self.window.locate(codes, lengths)
        steps = len(lengths)
        step_of_row = torch.cat([wanted.new_full((length, 1), step) for step, length in enumerate(lengths)]).long()
        # The keys order the entries by owner, step and row. Resident entries come last.
        keys = (self.ownership.owners(wanted) * steps + step_of_row) * self.ownership.rows + wanted
        keys = keys.masked_fill(wanted < 0, self.world_size * steps * self.ownership.rows)
        keys, order = keys.flatten().sort(stable=True)
        sorted_places = places.flatten()[order]
        self.routes = self._routes(keys, sorted_places, steps)
        shared = torch.empty_like(sorted_places).index_copy_(0, order, sorted_places[torch.searchsorted(keys, keys)])
        return self.window.own_codes(codes, torch.where(wanted < 0, places, shared.view_as(places)))

    def _routes(self, keys: Tensor, slots: Tensor, steps: int) -> deque[Route]:
        """Ask the owners for the row of each distinct key. The host waits here, once, for the counts."""
        workers = self.world_size
        is_first = keys.diff(prepend=keys[:1] - 1) != 0
        bounds = torch.searchsorted(keys, torch.arange(workers * steps + 1, device=keys.device) * self.ownership.rows)
        slot_counts = pad(is_first.cumsum(0), (1, 0))[bounds].diff().view(workers, steps)
        asked_counts = torch.empty_like(slot_counts)
        self._all_to_all(asked_counts, slot_counts, [1] * workers, [1] * workers).wait()
        on_host = torch.stack([slot_counts, asked_counts]).cpu()

        slot_totals, asked_totals = on_host.sum(dim=2).tolist()
        firsts = is_first.nonzero_static(size=sum(slot_totals)).flatten()
        requests = self.ownership.places(keys[firsts] % self.ownership.rows).int()
        asked = requests.new_empty(sum(asked_totals))
        self._all_to_all(asked, requests, asked_totals, slot_totals).wait()

        slots_by_step = _by_step(slots[firsts], slot_counts, on_host[0])
        asked_by_step = _by_step(asked, asked_counts, on_host[1])
        return deque(map(Route, slots_by_step, on_host[0].T.tolist(), asked_by_step, on_host[1].T.tolist()))

    def _all_to_all(self, received: Tensor, sent: Tensor, from_each: list[int], to_each: list[int]) -> Any:
        """Start to receive and to send so many rows of each worker, and return what to `wait` for."""
        row_bytes = sent.element_size() * sent.shape[1:].numel()
        arriving, leaving = (row_bytes * (sum(counts) - counts[self.rank]) for counts in (from_each, to_each))
        self.traffic.update(collectives=1, bytes=arriving, sent=leaving)
        return dist.all_to_all_single(received, sent, from_each, to_each, async_op=True)

    @torch.no_grad()
    def fetch(self) -> None:
        """A row travels with its chance of being dropped."""
        self.route = route = self.routes.popleft()
        asked = self.resident_count + route.asked
        answers = torch.cat([self.table.index_select(0, asked), self.drop_chances[asked, None]], dim=1)
        arrived = answers.new_empty(len(route.slots), answers.shape[1])
        arrival = self._all_to_all(arrived, answers, route.slot_counts, route.asked_counts)
        vectors = self.embedding.table
        vectors.index_copy_(0, self.window.resident_places.long(), self.table[: self.resident_count])
        arrival.wait()
        vectors.index_copy_(0, route.slots.long(), arrived[:, :-1])
        self.embedding.drop_chances[route.slots] = arrived[:, -1]

    def exchange(
        self, totals: list[Tensor], gradients: list[RowGradients], most_entries: int | None = None
    ) -> list[RowGradients]:
        """Send the window's gradients to their owners. The result is still on its way, and only `update` waits."""
        self.traffic["steps"] += 1
        self.is_padded = most_entries is not None
        packed = pack(totals)
        summed_totals = self.all_reduce(packed)

        route = self.route
        resident = self.resident_count
        sums = self._window_sums(gradients)
        received = sums.new_empty(resident + len(route.asked), sums.shape[1])
        received[:resident] = sums[:resident]
        self.in_flight = [
            self.all_reduce(received[:resident]),
            self._all_to_all(received[resident:], sums[resident:], route.asked_counts, route.slot_counts),
        ]
        summed_totals.wait()
        unpack(packed, totals)
        rows = torch.cat([torch.arange(resident, dtype=torch.int32, device=sums.device), resident + route.asked])
        return [RowGradients(rows, received)]

    def _window_sums(self, gradients: list[RowGradients]) -> Tensor:
        """The exact gradients of the resident rows, and then of the route's slots."""
        count = self.resident_count + len(self.route.slots)
        self.sum_of_place[self.route.slots] = torch.arange(self.resident_count, count, device=self.table.device)
        sums = self.table.new_zeros(count, self.table.shape[1], dtype=torch.float64)
        for rows, values in gradients:
            sums.index_add_(0, self.sum_of_place.index_select(0, rows), on_grid(values.double()))
        return sums

    def update(self, gradients: list[RowGradients]) -> None:
        for collective in self.in_flight:
            collective.wait()
        (received,) = gradients
        rows, sums = received.summed_and_padded(len(self.table)) if self.is_padded else received.summed()
        super().update([RowGradients(rows, sums.float())])
