"""The step on CPUs: that of the reference, with all of its parts in Numba's kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_pipeline.loading.loader import Batches, BatchPlace
from t2g.backends.backend import StepBackend
from t2g.backends.fused.adagrad import FusedAdagrad
from t2g.backends.fused.adam import FusedAdam
from t2g.backends.fused.free_graph import ClosedFormGraph
from t2g.backends.fused.gradients import FusedGradients, StepRows
from t2g.backends.fused.threads import KernelThreads
from t2g.backends.step_graph import AutogradGraph, StepGraph
from t2g.backends.support import with_kernels
from t2g.graph import FreeGraph
from t2g.nn.sparse import RowAdagrad
from t2g.optimization.table_learner import TableLearner


class FusedBackend(StepBackend):
    """For a model that `support.fused_fallback_reason` allows."""

    name = "fused"
    most_steps_at_once = 20
    most_codes_at_once = 1 << 21

    def __init__(self, learner: TableLearner) -> None:
        super().__init__(learner, "32")
        self.threads = KernelThreads(1)

    def table_optimizer(self, table: Tensor, rate: float) -> RowAdagrad:
        self.adagrad = FusedAdagrad(table, rate, self.threads)
        return self.adagrad

    def start(self, batch_size: int) -> None:
        with_kernels(self.learner.average)
        self.adagrad.part = self.learner.store.share_updates()
        self.adam = FusedAdam(self.learner)
        self.kernels = FusedGradients(self.learner, self.threads)
        self._load_kernels()

    def _load_kernels(self) -> None:
        """On no rows, so that compiling them is part of the start and not of the first step."""
        codes = np.empty((0, self.learner.network.entries), np.int32)
        nothing = StepRows(codes, codes.astype(np.float32), np.empty(0), np.empty(0))
        self.kernels.accumulate(nothing, BatchPlace(0, 0, 0), self.step_graph(0), step=0)

    def train(self, batches: Batches) -> dict[str, Tensor]:
        with self._in_place_of_torchs_threads():
            steps = list(map(self._step, self.kernels.rows_by_step(batches), batches.places))
            self.adam.end_call()
        return {name: torch.tensor([float(step[name]) for step in steps], dtype=torch.float64) for name in steps[0]}

    @contextmanager
    def _in_place_of_torchs_threads(self) -> Iterator[None]:
        """Keeps torch to one thread. Its others would spin on the kernels' cores after each small operation."""
        self.threads.count = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(self.threads.count)

    def _step(self, rows: StepRows, place: BatchPlace) -> dict[str, Any]:
        learner = self.learner
        kernels = self.kernels
        learner.store.fetch()
        graph = self.step_graph(place.size)
        touched = kernels.accumulate(rows, place, graph, learner.step)
        kernels.counters[1] = learner.wants_stop
        touched = learner.store.exchange([kernels.totals], touched)

        # From here on every worker holds the same numbers, and repeats the same arithmetic.
        loss = torch.from_numpy(np.array(kernels.counters[0] / place.size))
        learner.watch(kernels.totals.sum())
        assert graph.matrix is not None
        graph.matrix.grad = kernels.write_means(place.size, self.adam.gradient_of)
        rewards = graph.backward(loss, torch.from_numpy(kernels.probe_losses(len(graph.probes.rows))))
        for weights in learner.graph_weights:
            self.adam.gradient_of[self.adam.name_of[weights]][:] = weights.grad
            weights.grad = None
        learner.update(touched, self.adam)
        return {"loss": loss, "stop": kernels.counters[1]} | rewards

    def step_graph(self, batch_size: int) -> StepGraph:
        options = self.learner.options
        if (
            type(self.learner.network.links) is FreeGraph
            and options.reward == "sampled"
            and self.learner.network.nodes > 1
        ):
            return ClosedFormGraph(self.learner, batch_size)
        return AutogradGraph(self.learner, batch_size)
