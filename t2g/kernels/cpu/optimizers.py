"""Row-wise Adagrad, Adam and the running average of the weights, through the kernels."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from t2g.embeddings.row_optimizers import RowAdagrad, RowGradients
from t2g.kernels.cpu.buffers import ZERO, kernel, subroutine
from t2g.kernels.cpu.touched_rows import KernelThreads, TouchedRows, Workspace, group
from t2g.kernels.cpu.vectors import LANES, add_to, fma, load, on_grid, prefetch, splat, store, total
from t2g.learner import TableLearner, averaging_weight

ENTRIES_FOR_A_THREAD = 8192
MAX_THREADS = 8
"""Every thread looks through all entries for its own rows."""
AHEAD = 16
"""How many rows ahead memory is asked for."""


@kernel
def _select(rows: Any, thread: int, threads: int, own_entries: Any, own_rows: Any, count: int) -> int:
    """Append one thread's entries to the first `count`, and return the new count.

    The thread follows from a hash of each 16 rows, whose sums of squares share a cache line.
    """
    for entry in range(len(rows)):
        own_entries[count] = entry
        own_rows[count] = rows[entry]
        count += ((rows[entry] >> 4) * 40503 & 0xFFFF) * threads >> 16 == thread
    return count


@subroutine
def _update_row(table: Any, squares: Any, row: int, values: Any, at: int, width: int, rate: float) -> None:
    summed = splat(ZERO)
    for e in range(0, width, LANES):
        gradient = on_grid(load(values, at + e))
        summed = fma(gradient, gradient, summed)
    squares[row] += total(summed) / np.float32(width)
    factor = splat(-np.float32(rate) / np.sqrt(squares[row]))
    for e in range(0, width, LANES):
        gradient = on_grid(load(values, at + e))
        store(table, row * width + e, fma(factor, gradient, load(table, row * width + e)))


@kernel
def _update_singles(table: Any, squares: Any, own: Any, values: Any, sums: Any, rate: float) -> None:
    """The gradients of the repeated rows are added to `sums` instead. own: places in `values`, rows and slots."""
    entries, rows, slots = own
    width = values.shape[1]
    for i in range(len(rows)):
        ahead = min(i + AHEAD, len(rows) - 1)
        prefetch(table, np.intp(rows[ahead]) * width)
        prefetch(squares, rows[ahead])
        prefetch(values, np.intp(entries[ahead]) * width)
        at = np.intp(entries[i]) * width
        if slots[i] >= 0:
            for e in range(0, width, LANES):
                add_to(sums, np.intp(slots[i]) * width + e, load(values, at + e))
        else:
            _update_row(table, squares, np.intp(rows[i]), values, at, width, rate)


@kernel
def _update_repeated(table: Any, squares: Any, groups: TouchedRows, count: int, gradient: Any, rate: float) -> None:
    """Update the rows that come more than once. gradient: room for one row's."""
    width = len(gradient)
    for i in range(count):
        ahead = np.intp(groups.repeated[min(i + AHEAD, count - 1)])
        prefetch(table, ahead * width)
        prefetch(squares, ahead)
        for e in range(width):
            gradient[e] = groups.sums[i * width + e]
        _update_row(table, squares, np.intp(groups.repeated[i]), gradient, np.intp(0), width, rate)


class FusedAdagrad(RowAdagrad):
    """Row-wise Adagrad in which each thread updates its own share of the rows. Any row may come more than once."""

    def __init__(self, table: Tensor, lr: float) -> None:
        super().__init__(table, lr)
        self.threads = KernelThreads()
        self.part = (0, 1)
        """This worker's part of the rows, as `EmbeddingStore.share_updates` gives it."""
        # An update of no rows loads the kernels.
        nothing = RowGradients(torch.empty(0, dtype=torch.int32), table[:0].detach())
        self.update(table.detach(), self.state[table], [nothing], lr)

    def update(self, table: Tensor, state: dict[str, Tensor], parts: list[RowGradients], rate: float) -> None:
        arrays = [(rows.numpy(), values.numpy()) for rows, values in parts]
        entry_count = sum(len(rows) for rows, _ in arrays)
        part, parts_in_all = self.part
        width = table.shape[1]
        flat_table = table.numpy().ravel()
        squares = state["squares"].numpy()

        def update_own_rows(space: Workspace) -> None:
            thread = part * space.threads + space.thread
            own_entries = space.array("own_entries", entry_count + 1, np.int32)
            own_rows = space.array("own_rows", entry_count + 1, np.int32)
            ends = [0]
            for rows, _ in arrays:
                ends.append(_select(rows, thread, parts_in_all * space.threads, own_entries, own_rows, ends[-1]))
            groups = space.groups(ends[-1], width)
            _, repeated_count = group(own_rows[: ends[-1]], groups, width)
            for (_, values), start, end in zip(arrays, ends, ends[1:], strict=False):
                own = (own_entries[start:end], own_rows[start:end], groups.slots[start:end])
                _update_singles(flat_table, squares, own, values, groups.sums, rate)
            _update_repeated(flat_table, squares, groups, repeated_count, space.array("gradient", width), rate)

        most_threads = min(MAX_THREADS, entry_count // (parts_in_all * ENTRIES_FOR_A_THREAD))
        self.threads.run(most_threads, update_own_rows)


@kernel
def _update(
    vectors: Any, gradients: Any, rate: float, betas: Any, correction: float, epsilon: float, share: float
) -> None:
    """Adam's step. rate: with the first moment's correction. correction: the second's. share: the averaging weight."""
    weights, averaged, first, second = vectors
    first_rest = 1 - betas[0]
    second_rest = 1 - betas[1]
    for i in range(len(weights)):
        first[i] += first_rest * (gradients[i] - first[i])
        second[i] += second_rest * (gradients[i] * gradients[i] - second[i])
    for i in range(len(weights)):
        weights[i] -= rate * first[i] / (np.sqrt(second[i]) * correction + epsilon)
    for i in range(len(weights)):
        averaged[i] += share * (weights[i] - averaged[i])


def _joined(tensors: Sequence[Tensor]) -> np.ndarray:
    """Move the tensors into one vector."""
    vector = torch.cat([each.detach().flatten() for each in tensors])
    for tensor, own in zip(tensors, vector.split([each.numel() for each in tensors]), strict=True):
        tensor.data = own.view_as(tensor)
    return vector.numpy()


class FusedAdam:
    """Takes the steps of the learner's own optimiser, on the gradients in `gradient_of`.

    The weights, their averages and Adam's state become views of vectors. They are saved as they always are.
    """

    def __init__(self, learner: TableLearner) -> None:
        self.learner = learner
        self.name_of: dict[Tensor, str] = {weights: name for name, weights in learner.network.named_parameters()}
        self.gradient_of: dict[str, np.ndarray] = {}
        self.by_group = [
            (group, *self._join(list(weights)))
            for group in learner.dense_optimizer.param_groups
            for _, weights in groupby(group["params"], lambda each: each.dtype)
        ]
        nothing = np.empty(0)
        _update((nothing,) * 4, nothing, 0.0, (0.0, 0.0), 0.0, 0.0, 0.0)  # which loads the kernel

    def _join(self, weights: list[Tensor]) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
        names = [self.name_of[each] for each in weights]
        states = [self.learner.dense_optimizer.state[each] for each in weights]
        for state, each in zip(states, weights, strict=True):
            state.setdefault("exp_avg", torch.zeros_like(each))
            state.setdefault("exp_avg_sq", torch.zeros_like(each))
        averaged = [self.learner.average.get_parameter(name) for name in names]
        moments = ([state[name] for state in states] for name in ("exp_avg", "exp_avg_sq"))
        gradients = [torch.zeros_like(each) for each in weights]
        vectors = [_joined(weights), _joined(averaged), *map(_joined, moments)]
        all_gradients = _joined(gradients)
        self.gradient_of |= {name: each.numpy() for name, each in zip(names, gradients, strict=True)}
        return tuple(vectors), all_gradients

    def step(self) -> None:
        step = self.learner.step
        for settings, vectors, gradients in self.by_group:
            betas = tuple(settings["betas"])
            rate = settings["lr"] / (1 - betas[0] ** (step + 1))
            correction = (1 - betas[1] ** (step + 1)) ** -0.5
            _update(vectors, gradients, rate, betas, correction, settings["eps"], averaging_weight(step))
