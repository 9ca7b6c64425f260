"""A fit on rows that do not fit in memory. Each gradient is one pass over the shards, which workers share."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from math import prod

import numpy as np

from data_pipeline.dataset.folder import Dataset, Rows
from fhim.dataset.columns import Columns
from fhim.model.coding import Form, Sums
from fhim.model.fit import Fit
from fhim.model.losses import Loss
from fhim.model.problem import Block, Objective
from fhim.model.whitening import Whitening
from fhim.options import SolverOptions
from fhim.solvers.greedy import NoiseLevel, Penalties, gated_thresholds, reweighted_thresholds, reweightings
from fhim.solvers.proximal import descend
from fhim.solvers.search import Step

BLOCK_CELLS = 1 << 20
GRID = 2.0**-42
"""A row range's sums are rounded to multiples of this. They then add up exactly, in any order and on any workers."""
ITERATIONS_IN_A_STEP = 20


@dataclass(frozen=True)
class Share:
    """One worker's share of the training rows: a run of neighbouring row ranges."""

    dataset: Dataset
    columns: Columns
    loss: Loss
    rank: int
    workers: int
    threads: int

    def sums(self, form: Form) -> np.ndarray:
        """This worker's terms of `Sums`, as one array."""
        total = np.zeros(sum(map(prod, Sums.shapes(form))))
        with ThreadPoolExecutor(self.threads) as pool:
            for sums in pool.map(partial(self._sums_of_range, form), self._row_ranges()):
                total += sums
        return total

    def _row_ranges(self) -> list[tuple[int, slice]]:
        """This worker's, each as a shard's number and rows of it."""
        length = max(1, BLOCK_CELLS // self.columns.entries)
        ranges = [
            (number, slice(start, start + length))
            for number, shard in enumerate(self.dataset.shards["train"])
            for start in range(0, shard.rows, length)
        ]
        first = len(ranges) * self.rank // self.workers
        end = len(ranges) * (self.rank + 1) // self.workers
        return ranges[first:end]

    def _sums_of_range(self, form: Form, row_range: tuple[int, slice]) -> np.ndarray:
        shard, positions = row_range
        rows = Rows(*(values[positions] for values in self.dataset.map("train", shard)))
        sums = Block(self.columns.labelled(rows)).sums(form, self.loss)
        flat = np.concatenate([np.ravel(part) for part in sums])
        return np.rint(flat / (self.dataset.rows["train"] * GRID)) * GRID


@dataclass(frozen=True)
class Stream(Objective):
    """An objective whose rows are read from the shards for each gradient."""

    total: Callable[[Form], np.ndarray]
    """Gives the sum of every worker's `Share.sums`."""

    def sums(self, form: Form) -> Sums:
        shapes = Sums.shapes(form)
        parts = np.split(self.total(form), np.cumsum(list(map(prod, shapes[:-1]))))
        loss, *arrays = (part.reshape(shape) for part, shape in zip(parts, shapes, strict=True))
        return Sums(float(loss), *arrays)


def refit(
    stream: Stream,
    fit: Fit,
    penalties: Penalties,
    noise: NoiseLevel,
    whitening: Whitening,
    options: SolverOptions,
    reweighted: bool,
    step: Step,
) -> Fit:
    """Minimise equation 4.5 on all rows, from a fit on a sample. Any group may come or go, but no factor is added."""
    limits = penalties.limits(options)
    stages = 1 + (reweightings(options) if reweighted else 0)

    def work(fit: Fit, thresholds: np.ndarray, iterations: int) -> list[Fit]:
        return [descend(stream, fit, thresholds, limits._replace(iterations=iterations))[0]]

    converged = True
    for stage in range(stages):
        if stage == 0:
            thresholds = penalties.thresholds(stream, fit.rank)
        else:
            thresholds = reweighted_thresholds(stream, fit, penalties, noise)
        for taken in count(0, ITERATIONS_IN_A_STEP):
            if stage == 0 and reweightings(options):
                thresholds = gated_thresholds(stream, fit, penalties, noise, whitening)
            iterations = min(ITERATIONS_IN_A_STEP, limits.iterations - taken)
            (fit,) = step(f"stream{stage}.{taken}", partial(work, fit, thresholds, iterations))
            if fit.converged or taken + iterations == limits.iterations:
                break
        converged = converged and fit.converged
        fit = fit.pruned()
    return replace(fit, converged=converged)
