"""The step in plain PyTorch. It takes any model on any device, and the other back ends are tested against it."""

from typing import Any, cast

import torch
from torch import Tensor

from data_pipeline.dataset.order import TILE, worker_share
from data_pipeline.dataset.schema import RARE
from data_pipeline.loading.loader import Batch, Batches
from t2g.backends.backend import StepBackend
from t2g.backends.gradients import WorkerSums, accumulate_gradients
from t2g.backends.step_graph import AutogradGraph, StepGraph
from t2g.optimization.averaging import Averaging
from t2g.optimization.table_learner import TableLearner

ASYNCHRONOUS_STEPS_AT_ONCE = 20


class TorchBackend(StepBackend):
    """The reference implementation."""

    name = "torch"

    def __init__(self, learner: TableLearner, precision: str) -> None:
        super().__init__(learner, precision)
        self.most_steps_at_once = ASYNCHRONOUS_STEPS_AT_ONCE if learner.asynchronous else 1

    def start(self, batch_size: int) -> None:
        self.averaging = Averaging(self.learner.average, self.learner.network)

    def train(self, batches: Batches) -> dict[str, Tensor]:
        steps = [self._step(batch) for batch in batches]
        return {name: torch.stack([step[name] for step in steps]) for name in steps[0]}

    def _step(self, batch: Batch) -> dict[str, Tensor]:
        learner = self.learner
        learner.store.fetch()
        graph = AutogradGraph(learner, batch.size)
        for weights in learner.graph_weights:
            weights.grad = None
        sums = self.accumulate_gradients(batch, graph)
        gradients = [cast(Tensor, leaf.grad) for leaf in self._leaves(graph)]
        stop = sums.loss.new_full((), learner.wants_stop)
        totals = [sums.loss, sums.probe_losses, stop, *gradients]
        touched = learner.store.exchange(totals, sums.touched, self._most_entries(batch, graph))

        # From here on every worker holds the same numbers, and repeats the same arithmetic.
        means = [sums.loss, *gradients]
        torch._foreach_div_(means, batch.size)
        learner.watch(torch.cat([each.flatten() for each in means]).sum())
        rewards = graph.backward(sums.loss, sums.probe_losses)
        step = learner.step
        learner.update(touched)
        self.averaging.follow(step)
        return {"loss": sums.loss, "stop": stop} | rewards

    def accumulate_gradients(self, batch: Batch, graph: StepGraph) -> WorkerSums:
        """This worker's sums. It sets the `grad` of the network's weights and of `graph.matrix`."""
        learner = self.learner
        for leaf in self._leaves(graph):
            leaf.grad = torch.zeros_like(leaf)
        dtype = torch.bfloat16 if self.precision == "bf16" else torch.float32
        batch = self._with_dropout(batch)
        sums = accumulate_gradients(
            learner.network, learner.loss, batch, graph.matrix, graph.edges, graph.probes, dtype
        )
        if learner.asynchronous:
            return sums
        return sums._replace(touched=[sums.touched[0].summed()])

    def _leaves(self, graph: StepGraph) -> list[Tensor]:
        """The tensors whose gradients are summed over the workers."""
        weights = self.learner.network_weights
        return weights if graph.matrix is None else [*weights, graph.matrix]

    def _most_entries(self, batch: Batch, graph: StepGraph) -> int | None:
        """A bound on any worker's touched rows, where counting them would make the host wait."""
        if not self.learner.asynchronous:
            return None
        _, rows = worker_share(batch.size, 0, self.learner.store.world_size)
        return (rows + TILE * (1 + len(graph.probes.tile))) * self.learner.network.entries

    def _with_dropout(self, batch: Batch) -> Batch:
        learner = self.learner
        if not learner.options.value_dropout:
            return batch
        rows, entries = batch.codes.shape
        table_rows = batch.codes + learner.network.embedding.starts
        chances = learner.dropout.chances.index_select(0, table_rows.flatten()).view(rows, entries)
        draws = learner.draws(batch.start, rows, entries, "dropout")
        return batch._replace(codes=batch.codes.masked_fill(draws < chances, RARE))


class CompiledBackend(TorchBackend):
    """The same, with the network under `torch.compile`."""

    name = "compiled"

    def start(self, batch_size: int) -> None:
        super().start(batch_size)
        network: Any = self.learner.network
        network.tile_outputs = torch.compile(network.tile_outputs)
