"""The step in plain PyTorch. It takes any model on any device, and the other back ends are tested against it."""

from functools import lru_cache
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from data_pipeline.dataset.loader import Batch, Batches, BatchPlace, upload
from data_pipeline.dataset.order import TILE, worker_share
from data_pipeline.dataset.schema import RARE
from t2g.embeddings.row_optimizers import RowGradients
from t2g.kernels.backend import AutogradGraph, StepBackend, StepGraph
from t2g.learner import Averaging, TableLearner, TrainingLoss, averaging_weight
from t2g.model.layers import chunks, for_each_tile, tiled, tiled_rows
from t2g.model.network import Network
from t2g.numerics import on_grid
from t2g.reward import Probes, plan_probes, sampled_adjacency

ASYNCHRONOUS_STEPS_AT_ONCE = 20


class WorkerSums(NamedTuple):
    """Sums over one worker's rows. Over all workers they add up to those of the global batch."""

    loss: Tensor
    """The loss on the dense graph, a scalar."""
    probe_losses: Tensor
    """(2, g): on each sampled graph's rows, the loss of the dense graph and that of the sampled one."""
    touched: list[RowGradients]


class _Tiles(NamedTuple):
    """What a step computes: the worker's own tiles, and then its probes, which are copies of some of them."""

    rows: Tensor
    """Rows of the embedding table, (tiles, entries, 32)."""
    numbers: Tensor
    given: Tensor | None
    """The dataset's own numbers, (tiles, 32, numeric features), if `Network.finished` has work to do."""
    labels: Tensor
    row_weights: Tensor
    """(tiles, 32), with 0 for the padding."""
    weights: Tensor
    """Each tile's weight in the objective, (tiles,)."""
    graph_weights: Tensor
    """Each tile's weight in the graph's gradient, (own tiles,)."""
    own: int
    """How many are not probes."""
    probe_sources: Tensor
    probe_graphs: Tensor


def accumulate_gradients(
    network: Network,
    loss: TrainingLoss,
    batch: Batch,
    graph: Tensor | None,
    edges: Tensor | None,
    probes: Probes,
    dtype: torch.dtype,
) -> WorkerSums:
    """Add to the `grad` of the dense weights and of `graph` this worker's part of the task loss's gradient.

    The loss is a sum over the rows of the global batch: divide by their number for the mean.
    graph: (m, m) float64, a leaf. edges: (g, m, s), of the sampled graphs. Both are None for a model with no graph.
    The gradients of the table's rows come back with repeats.
    """
    tiles = _plan_tiles(network, batch, probes)
    table = network.embedding.table
    losses = torch.zeros_like(tiles.weights)
    gradient_type = torch.float64 if dtype == torch.float32 and table.is_cpu else dtype
    gradients = table.new_empty(*tiles.rows.shape, table.shape[1], dtype=gradient_type)

    for chunk in chunks(len(tiles.rows), network.values_in_tile, table.device):
        graphs = None if graph is None else _tile_graphs(network, tiles, chunk, graph, edges, dtype)
        vectors = network.embedding.look_up(tiles.rows[chunk], dtype).requires_grad_()
        outputs = network.tile_outputs(vectors, tiles.numbers[chunk], graphs)
        if tiles.given is not None:
            outputs = network.finished(outputs, tiles.given[chunk])
        row_weights = tiles.row_weights[chunk]
        row_losses = loss(outputs, tiles.labels[chunk]) * row_weights
        tile_losses = row_losses.masked_fill(row_weights == 0, 0).sum(dim=1)
        tile_losses.backward(tiles.weights[chunk])
        assert vectors.grad is not None
        losses[chunk] = tile_losses.detach()
        gradients[chunk] = on_grid(vectors.grad) if table.is_cpu else vectors.grad  # a GPU's sums truncate them anyway

    on_dense_and_sampled = torch.stack([losses[tiles.probe_sources], losses[tiles.own :]])
    probe_losses = losses.new_zeros(2, len(probes.rows)).index_add_(1, tiles.probe_graphs, on_dense_and_sampled)
    touched = RowGradients(tiles.rows.flatten(), gradients.flatten(0, 2))
    return WorkerSums(losses[: tiles.own].sum(), probe_losses, [touched])


def graph_tile_weights(place: BatchPlace, interval: int | None) -> np.ndarray:
    """The weights of a worker's tiles in the graph's gradient. One in `interval` of the global batch stands for all."""
    interval = interval or 1
    tiles = place.start // TILE + np.arange(-(-place.rows // TILE))
    return np.where(tiles % interval, 0.0, interval)


@lru_cache(maxsize=8)
def tile_plan(place: BatchPlace, graphs: int, interval: int | None, device: torch.device) -> tuple[Tensor, ...]:
    """The probes' tiles and graphs, and each tile's weight in the objective and in the graph's gradient."""
    probe_tiles, probe_graphs, probe_weights = plan_probes(place.size, graphs).within(place)
    weights = np.r_[np.ones(-(-place.rows // TILE)), probe_weights]
    arrays = (probe_tiles, probe_graphs, weights, graph_tile_weights(place, interval))
    return tuple(upload(each, device) for each in arrays)


def _plan_tiles(network: Network, batch: Batch, probes: Probes) -> _Tiles:
    rows, numbers = network.embedding.tiles(batch.codes, batch.numbers)
    row_weights = batch.weight.prod(dim=1).double() / network.schema.target.mean_weight
    plan = tile_plan(batch.place, len(probes.rows), network.options.graph_interval, rows.device)
    sources, probe_graphs, weights, graph_weights = plan

    def with_probes(values: Tensor) -> Tensor:
        return torch.cat([values, values[sources]])

    return _Tiles(
        rows=with_probes(rows),
        numbers=with_probes(numbers),
        given=with_probes(tiled_rows(batch.numbers)) if network.direct or network.shifts is not None else None,
        labels=with_probes(tiled_rows(batch.target)),
        row_weights=with_probes(tiled(row_weights)),
        weights=weights,
        graph_weights=graph_weights,
        own=len(rows),
        probe_sources=sources,
        probe_graphs=probe_graphs,
    )


def _tile_graphs(
    network: Network, tiles: _Tiles, chunk: slice, graph: Tensor, edges: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """The graph of each tile in the chunk, (tiles, m, m): the dense one, or a probe's sampled one.

    An edge list takes the weights of its edges alone.
    """
    if network.edge_list:
        graph = graph.flatten().index_select(0, network.edge_list.cells)[None]
    own_in_chunk = max(0, min(tiles.own, chunk.stop) - chunk.start)
    dense = for_each_tile(graph, own_in_chunk, dtype)
    if network.options.graph_interval != 1:
        weights = tiles.graph_weights[chunk, None, None].to(dtype)
        dense = dense.detach() + weights * (dense - dense.detach())
    if chunk.stop <= tiles.own:
        return dense
    assert edges is not None
    probes_in_chunk = slice(max(0, chunk.start - tiles.own), chunk.stop - tiles.own)
    sampled = sampled_adjacency(edges[tiles.probe_graphs[probes_in_chunk]], dtype)
    return torch.cat([dense, network.with_loops(sampled)])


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
        return {name: torch.stack([step[name] for step in steps]) for name in steps[-1]}

    def _step(self, batch: Batch) -> dict[str, Tensor]:
        results, touched = self.backward(batch)
        step = self.learner.step
        self.learner.update(touched)
        self.averaging.follow(averaging_weight(step))
        return results

    def backward(self, batch: Batch) -> tuple[dict[str, Tensor], list[RowGradients]]:
        """Set the dense weights' `grad` to the global batch's mean. Returns the results and the rows' gradients."""
        self.learner.begin_step()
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
        """Finish the gradients, by the same arithmetic on every worker. `total` is finite if all numbers are."""
        loss = summed.sums.loss
        means = [loss, *summed.dense]
        torch._foreach_div_(means, batch_size)
        total = torch.cat([each.flatten().double() for each in means]).sum()
        for weights in self.learner.graph_weights:
            weights.grad = None
        return {"loss": loss, "total": total} | summed.graph.backward(loss, summed.sums.probe_losses)

    def accumulate_gradients(self, batch: Batch, graph: StepGraph) -> WorkerSums:
        """Set the `grad` of the network's weights and of `graph.matrix`, and return this worker's sums."""
        learner = self.learner
        for leaf in self._leaves(graph):
            leaf.grad = None
        dtype = torch.bfloat16 if self.precision == "bf16" else torch.float32
        if learner.options.value_dropout:
            batch = batch._replace(codes=self.dropped(batch))
        sums = accumulate_gradients(
            learner.network, learner.loss, batch, graph.matrix, graph.edges, graph.probes, dtype
        )
        for leaf in self._leaves(graph):
            if leaf.grad is None:  # as on a worker that has no rows
                leaf.grad = torch.zeros_like(leaf)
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

    def dropped(self, batch: Batch) -> Tensor:
        """The batch's codes, with RARE in place of those that this step drops."""
        learner = self.learner
        rows, entries = batch.codes.shape
        table_rows = batch.codes + learner.network.embedding.starts
        chances = learner.dropout.chances.index_select(0, table_rows.flatten()).view(rows, entries)
        draws = learner.draws(batch.start, rows, entries, "dropout")
        return batch.codes.masked_fill(draws < chances, RARE)


class CompiledBackend(TorchBackend):
    """The reference step, with the network under `torch.compile`."""

    name = "compiled"

    def start(self, batch_size: int) -> None:
        super().start(batch_size)
        network: Any = self.learner.network
        network.tile_outputs = torch.compile(network.tile_outputs)
