"""A fit on rows that do not fit in memory. Each gradient is one pass over the shards, which workers share."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np

from data_pipeline.dataset.folder import Dataset, Rows
from fhim.dataset.columns import Columns
from fhim.model.coding import Form, Sums
from fhim.model.losses import Loss
from fhim.model.problem import Block, Fit, Objective
from fhim.options import SolverOptions
from fhim.solvers.greedy import Penalties, Spread, gated_thresholds, reweighted_thresholds, reweightings
from fhim.solvers.proximal import descend
from fhim.solvers.search import Step

BLOCK_CELLS = 1 << 20
GRID = 2.0**-42
"""A block's sums are rounded to multiples of this. They then add up exactly, in any order and on any workers."""
ITERATIONS_IN_A_STEP = 20


@dataclass(frozen=True)
class Share:
    """One worker's blocks of the training rows, which lie next to each other."""

    dataset: Dataset
    columns: Columns
    loss: Loss
    rank: int
    workers: int
    threads: int

    def sums(self, form: Form) -> np.ndarray:
        """This worker's part of `Sums`, as one array."""
        step, shards = max(1, BLOCK_CELLS // self.columns.entries), self.dataset.shards["train"]
        blocks = [
            (i, slice(start, start + step)) for i, shard in enumerate(shards) for start in range(0, shard.rows, step)
        ]
        own = blocks[len(blocks) * self.rank // self.workers : len(blocks) * (self.rank + 1) // self.workers]
        total = np.zeros(2 + len(form.linear) * (2 + len(form.signs)))
        with ThreadPoolExecutor(self.threads) as pool:
            for part in pool.map(partial(self._of_block, form), own):
                total += part
        return total

    def _of_block(self, form: Form, block: tuple[int, slice]) -> np.ndarray:
        rows = Rows(*(values[block[1]] for values in self.dataset.map("train", block[0])))
        sums = Block(self.columns.labelled(rows)).sums(form, self.loss)
        return np.rint(np.r_[sums.loss, sums.slope, sums.columns.ravel()] / (self.dataset.rows["train"] * GRID)) * GRID


@dataclass(frozen=True)
class Stream(Objective):
    total: Callable[[Form], np.ndarray]
    """Of every worker's `Share.sums`."""

    def sums(self, form: Form) -> Sums:
        total = self.total(form)
        return Sums(total[0], total[1], total[2:].reshape(len(form.linear), -1))


def refit(
    stream: Stream, fit: Fit, penalties: Penalties, spread: Spread, options: SolverOptions, reweighted: bool, step: Step
) -> Fit:
    """From a fit on a sample. Any group may come or go, but no factor is added."""
    limits, converged = penalties.limits(options), True

    def work(fit: Fit, thresholds: np.ndarray, iterations: int) -> list[Fit]:
        return [descend(stream, fit, thresholds, limits._replace(iterations=iterations))[0]]

    for stage in range(1 + reweighted * reweightings(options)):
        thresholds = (
            reweighted_thresholds(stream, fit, penalties, spread) if stage else penalties.thresholds(stream, fit.rank)
        )
        for taken in count(0, ITERATIONS_IN_A_STEP):
            if reweightings(options) and not stage:
                thresholds = gated_thresholds(stream, fit, penalties, spread)
            iterations = min(ITERATIONS_IN_A_STEP, limits.iterations - taken)
            (fit,) = step(f"stream{stage}.{taken}", partial(work, fit, thresholds, iterations))
            if fit.converged or taken + iterations == limits.iterations:
                break
        fit, converged = fit.pruned(), converged and fit.converged
    return Fit(fit.intercept, fit.weights, fit.signs, converged)
