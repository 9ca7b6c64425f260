"""The step in plain PyTorch. It takes any model on any device, and the other back ends are tested against it."""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from data_pipeline.dataset.order import TILE, worker_share
from data_pipeline.dataset.schema import RARE
from data_pipeline.loading.loader import Batch, Batches
from t2g.backends.backend import StepBackend
from t2g.backends.gradients import WorkerSums, accumulate_gradients
from t2g.backends.step_graph import AutogradGraph, StepGraph
from t2g.nn.sparse import RowGradients
from t2g.optimization.averaging import Averaging, averaging_weight
from t2g.optimization.table_learner import TableLearner

ASYNCHRONOUS_STEPS_AT_ONCE = 20


class OwnGradients(NamedTuple):
    """One worker's part of a step, before the exchange."""

    graph: StepGraph
    sums: WorkerSums
    dense: list[Tensor]
    """The gradients of the network's weights, and then that of the graph's matrix."""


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
        results, touched = self.backward(batch)
        step = self.learner.step
        self.learner.update(touched)
        self.averaging.follow(averaging_weight(step))
        return results

    def backward(self, batch: Batch) -> tuple[dict[str, Tensor], list[RowGradients]]:
        """Set the dense weights' `grad` to the global batch's mean. Returns the results and the rows' gradients."""
        self.learner.store.fetch()
        own = self.own_gradients(batch)
        stop, touched = self.exchange(own, batch)
        results = self.finish_gradients(own, batch.size)
        self.learner.watch(results.pop("total"))
        return results | {"stop": stop}, touched

    def own_gradients(self, batch: Batch) -> OwnGradients:
        graph = AutogradGraph(self.learner, batch.size)
        sums = self.accumulate_gradients(batch, graph)
        return OwnGradients(graph, sums, [cast(Tensor, leaf.grad) for leaf in self._leaves(graph)])

    def exchange(self, own: OwnGradients, batch: Batch) -> tuple[Tensor, list[RowGradients]]:
        """Sum `own` over the workers, in place. Returns the votes to stop, and all workers' gradients of the rows."""
        stop = own.sums.loss.new_full((), self.learner.wants_stop)
        totals = [own.sums.loss, own.sums.probe_losses, stop, *own.dense]
        return stop, self.learner.store.exchange(totals, own.sums.touched, self._most_entries(batch, own.graph))

    def finish_gradients(self, summed: OwnGradients, batch_size: int) -> dict[str, Tensor]:
        """Every worker holds the same numbers by now, and repeats the same arithmetic. `total` is finite if all are."""
        loss = summed.sums.loss
        means = [loss, *summed.dense]
        torch._foreach_div_(means, batch_size)
        total = torch.cat([each.flatten().double() for each in means]).sum()
        for weights in self.learner.graph_weights:
            weights.grad = None
        return {"loss": loss, "total": total} | summed.graph.backward(loss, summed.sums.probe_losses)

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
