"""Who asks whom for which rows of a sharded table, worked out for several steps at once."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from t2g.distributed.ownership import Ownership
from t2g.nn.window import Located


class Route(NamedTuple):
    """One step's requests, as one worker sees them."""

    slots: Tensor
    """Where the rows that it asks for belong in its window, owner after owner."""
    slot_counts: list[int]
    asked: Tensor
    """The places in its own share that it is asked for, worker after worker."""
    asked_counts: list[int]


def all_to_all(received: Tensor, sent: Tensor, counts: tuple[list[int], list[int]], traffic: Counter[str]) -> Any:
    """Start it, and return what to `wait` for. counts: of the rows that come from each worker, and that go to each."""
    rank = dist.get_rank()
    row_bytes = sent.element_size() * sent.shape[1:].numel()
    arriving, leaving = (row_bytes * (sum(each) - each[rank]) for each in counts)
    traffic.update(collectives=1, bytes=arriving, sent=leaving)
    return dist.all_to_all_single(received, sent, *counts, async_op=True)


def plan_routes(
    located: Located, lengths: Sequence[int], ownership: Ownership, traffic: Counter[str]
) -> tuple[list[Route], Tensor]:
    """Each step's route, and `located.places` with one slot for all entries of a step that want the same row.

    All workers call this together, with the same number of steps. The host waits here, once, for the counts.
    """
    workers = ownership.workers
    steps = len(lengths)
    keys, order = _request_keys(located.wanted, lengths, ownership).sort(stable=True)
    is_first = keys.diff(prepend=keys[:1] - 1) != 0
    first_entries = (is_first * torch.arange(len(keys), device=keys.device)).cummax(0).values
    sorted_places = located.places.flatten()[order]
    shared_places = torch.empty_like(sorted_places).index_copy_(0, order, sorted_places[first_entries])
    places = torch.where(located.wanted < 0, located.places, shared_places.view_as(located.places))

    bounds = torch.searchsorted(keys, torch.arange(workers * steps + 1, device=keys.device) * ownership.rows)
    slot_counts = pad(is_first.cumsum(0), (1, 0))[bounds].diff().view(workers, steps)
    asked_counts = torch.empty_like(slot_counts)
    all_to_all(asked_counts, slot_counts, ([1] * workers, [1] * workers), traffic).wait()
    on_host = torch.stack([slot_counts, asked_counts]).cpu()

    slot_totals, asked_totals = on_host.sum(dim=2).tolist()
    firsts = is_first.nonzero_static(size=sum(slot_totals)).flatten()
    requests = ownership.places(keys[firsts] % ownership.rows).int()
    asked = requests.new_empty(sum(asked_totals))
    all_to_all(asked, requests, (asked_totals, slot_totals), traffic).wait()

    slots_by_step = _by_step(sorted_places[firsts], slot_counts, on_host[0])
    asked_by_step = _by_step(asked, asked_counts, on_host[1])
    routes = [
        Route(slots_by_step[step], on_host[0, :, step].tolist(), asked_by_step[step], on_host[1, :, step].tolist())
        for step in range(steps)
    ]
    return routes, places


def _request_keys(wanted: Tensor, lengths: Sequence[int], ownership: Ownership) -> Tensor:
    """They order the entries by owner, step and row. Resident ones come last."""
    steps = len(lengths)
    step_of_row = torch.cat(
        [torch.full((length, 1), step, device=wanted.device) for step, length in enumerate(lengths)]
    )
    keys = (ownership.owners(wanted) * steps + step_of_row) * ownership.rows + wanted
    return keys.masked_fill(wanted < 0, ownership.workers * steps * ownership.rows).flatten()


def _by_step(values: Tensor, counts: Tensor, counts_on_host: Tensor) -> Sequence[Tensor]:
    """From the order of workers and then steps to that of steps and then workers. counts: (workers, steps)."""
    workers, steps = counts.shape
    if steps == 1:
        return [values]
    step_of_count = torch.arange(steps, dtype=torch.int32, device=values.device).repeat(workers)
    step_of_value = step_of_count.repeat_interleave(counts.flatten(), output_size=len(values))
    return values[step_of_value.argsort(stable=True)].split(counts_on_host.sum(dim=0).tolist())
