"""What a back end is, and the reference: the step in plain PyTorch, which takes any model on any device."""

from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from data_pipeline.dataset.loader import Batch, Batches, BatchPlace, upload
from data_pipeline.dataset.order import TILE, worker_share
from data_pipeline.dataset.schema import RARE
from t2g.embeddings.row_optimizers import RowAdagrad, RowGradients
from t2g.learner import TableLearner, TrainingLoss, averaging_weight
from t2g.model.layers import chunks, for_each_tile, tiled, tiled_rows
from t2g.model.network import Network
from t2g.numerics import on_grid
from t2g.reward import SAMPLED_LOSS_WEIGHT, Probes, plan_probes, printed_reward, relative_rewards, sampled_adjacency

ASYNCHRONOUS_STEPS_AT_ONCE = 20


class StepBackend(ABC):
    """Takes a learner's steps. All back ends keep the same state, so a checkpoint of one resumes under any other."""

    name: ClassVar[str]
    most_steps_at_once = 1
    most_codes_at_once = 1 << 26
    """One worker's limit for one call. It bounds the input buffers, and how long a signal waits for the call to end."""
    fallback_reason: str | None = None
    """Why no faster back end was chosen."""

    def __init__(self, learner: TableLearner, precision: str) -> None:
        """precision: '32' or 'bf16'."""
        self.learner = learner
        self.precision = precision

    def steps_at_once(self, batch_size: int) -> int:
        """How many steps a call of `train` should have, so that the host keeps ahead of the device."""
        _, own_rows = worker_share(batch_size, 0, self.learner.store.world_size)
        affordable = self.most_codes_at_once // (own_rows * self.learner.network.nodes)
        return max(1, min(self.most_steps_at_once, affordable))

    def table_optimizer(self, table: Tensor, rate: float) -> RowAdagrad:
        return RowAdagrad(table, rate, padded=self.learner.asynchronous)

    def start(self, batch_size: int) -> None:  # noqa: B027
        """Get ready for global batches of this size. The weights and the optimisers' state are in place by now."""

    @abstractmethod
    def train(self, batches: Batches) -> dict[str, Tensor]:
        """One step for each batch, without waiting for a GPU.

        Returns `loss` and `stop`, and with sampled graphs `reward` and `reward_average`. Each is (steps,).
        """


class StepGraph:
    """The learned graph within one step, for any graph and either reward. Its gradient is that of `objective`."""

    matrix: Tensor | None = None
    """(m, m) float64: what equation 2 multiplies by. It is a leaf, which takes the task loss's gradient."""
    edges: Tensor | None = None
    """(g, m, s): the edges of the sampled graphs. Both are None for a model that learns no graph."""

    def __init__(self, learner: TableLearner, batch_size: int) -> None:
        self.learner = learner
        self.as_printed = learner.options.reward == "paper"
        has_graph = learner.network.links is not None
        self.probes = plan_probes(batch_size, learner.sampled_graphs if has_graph and not self.as_printed else 0)
        if has_graph:
            self.forward()

    def forward(self) -> None:
        """Set `matrix` and `edges`."""
        self.log_weights = cast(Tensor, self.learner.network.log_adjacency())
        adjacency = self.log_weights.detach().exp()
        self.matrix = self.learner.network.with_loops(adjacency).requires_grad_()
        graphs = min(1, self.learner.sampled_graphs) if self.as_printed else len(self.probes.rows)
        self.edges = self.learner.sample_graphs(adjacency, graphs)

    def backward(self, loss: Tensor, probe_losses: Tensor) -> dict[str, Tensor]:
        """Set the `grad` of the graph's own weights, by equation 7. Returns what the step reports of the reward."""
        if self.matrix is None or self.edges is None:
            return {}
        rewards = printed_reward(loss) if self.as_printed else relative_rewards(*probe_losses)
        task_gradient = cast(Tensor, self.matrix.grad)
        return self.learner.graph_backward(self.log_weights, task_gradient, self.edges, rewards, loss, self.as_printed)


class Tiles(NamedTuple):
    """What a step computes: the worker's own tiles, and then its probes. Each array has one entry for a tile."""

    source: Any
    """The tile of the worker's batch that holds its rows."""
    graph: Any
    """0 for the dense graph, and from 1 for the sampled ones."""
    weight: Any
    """The tile's weight in the objective."""
    graph_weight: Any
    """The tile's weight in the dense graph's gradient. One in an interval of the global batch stands for all."""


@lru_cache(maxsize=8)
def plan_tiles(place: BatchPlace, graphs: int, interval: int | None, device: torch.device | None = None) -> Tiles:
    """The tiles of one worker, as NumPy's arrays or as tensors on a device. interval: as `--graph-interval`."""
    interval = interval or 1
    own = np.arange(-(-place.rows // TILE))
    first = place.start // TILE
    probes = plan_probes(place.size, graphs)
    is_own = np.isin(probes.tile, first + own)
    probed = probes.graph[is_own]
    tiles = Tiles(
        source=np.r_[own, probes.tile[is_own] - first],
        graph=np.r_[np.zeros_like(own), probed + 1],
        weight=np.r_[np.ones(len(own)), SAMPLED_LOSS_WEIGHT * place.size / (len(probes.rows) * probes.rows[probed])],
        graph_weight=np.r_[np.where((first + own) % interval, 0.0, interval), np.zeros(len(probed))],
    )
    return Tiles(*(upload(each, device) for each in tiles)) if device else tiles


class WorkerSums(NamedTuple):
    """Sums over one worker's rows. Over all workers they add up to those of the global batch."""

    loss: Tensor
    """The loss on the dense graph, a scalar."""
    probe_losses: Tensor
    """(2, g): on each sampled graph's rows, the loss of the dense graph and that of the sampled one."""
    touched: list[RowGradients]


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
    table = network.embedding.table
    tiles = plan_tiles(batch.place, len(probes.rows), network.options.graph_interval, table.device)
    own = -(-len(batch.target) // TILE)
    rows, numbers = (each[tiles.source] for each in network.embedding.tiles(batch.codes, batch.numbers))
    given = tiled_rows(batch.numbers)[tiles.source] if network.direct or network.shifts is not None else None
    labels = tiled_rows(batch.target)[tiles.source]
    row_weights = tiled(batch.weight.prod(dim=1).double() / network.schema.target.mean_weight)[tiles.source]
    losses = torch.zeros_like(tiles.weight)
    gradient_type = torch.float64 if dtype == torch.float32 and table.is_cpu else dtype
    gradients = table.new_empty(*rows.shape, table.shape[1], dtype=gradient_type)

    for chunk in chunks(len(rows), network.values_in_tile, table.device):
        graphs = None if graph is None else _tile_graphs(network, tiles, own, chunk, graph, edges, dtype)
        vectors = network.embedding.look_up(rows[chunk], dtype).requires_grad_()
        outputs = network.tile_outputs(vectors, numbers[chunk], graphs)
        if given is not None:
            outputs = network.finished(outputs, given[chunk])
        tile_losses = loss.of_tiles(outputs, labels[chunk], row_weights[chunk])
        tile_losses.backward(tiles.weight[chunk])
        assert vectors.grad is not None
        losses[chunk] = tile_losses.detach()
        gradients[chunk] = on_grid(vectors.grad) if table.is_cpu else vectors.grad  # a GPU's sums truncate them anyway

    on_dense_and_sampled = torch.stack([losses[tiles.source[own:]], losses[own:]])
    probe_losses = losses.new_zeros(2, len(probes.rows)).index_add_(1, tiles.graph[own:] - 1, on_dense_and_sampled)
    return WorkerSums(losses[:own].sum(), probe_losses, [RowGradients(rows.flatten(), gradients.flatten(0, 2))])


def _tile_graphs(
    network: Network, tiles: Tiles, own: int, chunk: slice, graph: Tensor, edges: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """The graph of each tile in the chunk, (tiles, m, m): the dense one for the first `own`, and then sampled ones.

    An edge list takes the weights of its edges alone.
    """
    if network.edge_list:
        graph = graph.flatten().index_select(0, network.edge_list.cells)[None]
    weights = tiles.graph_weight[:own][chunk, None, None]
    dense = for_each_tile(graph, len(weights), dtype)
    if network.options.graph_interval != 1:
        dense = dense.detach() + weights.to(dtype) * (dense - dense.detach())
    if chunk.stop <= own:
        return dense
    assert edges is not None
    sampled = sampled_adjacency(edges[tiles.graph[max(own, chunk.start) : chunk.stop] - 1], dtype)
    return torch.cat([dense, network.with_loops(sampled)])


class OwnGradients(NamedTuple):
    """One worker's part of a step, before the exchange."""

    graph: StepGraph
    sums: WorkerSums
    dense: list[Tensor]
    """The gradients of the network's weights, and then that of the graph's matrix."""


class TorchBackend(StepBackend):
    """The reference implementation, against which the other back ends are tested."""

    name = "torch"

    def __init__(self, learner: TableLearner, precision: str) -> None:
        super().__init__(learner, precision)
        self.most_steps_at_once = ASYNCHRONOUS_STEPS_AT_ONCE if learner.asynchronous else 1

    def train(self, batches: Batches) -> dict[str, Tensor]:
        steps = []
        for batch in batches:
            results, touched = self.backward(batch)
            weight = averaging_weight(self.learner.step)
            self.learner.update(touched)
            self.learner.update_average(weight)
            steps.append(results)
        return {name: torch.stack([step[name] for step in steps]) for name in steps[-1]}

    def backward(self, batch: Batch) -> tuple[dict[str, Tensor], list[RowGradients]]:
        """Set the dense weights' `grad` to the global batch's mean. Returns the results and the rows' gradients."""
        self.learner.begin_step()
        own = self.own_gradients(batch)
        stop, touched = self.exchange(own, batch)
        results = self.finish_gradients(own, batch.size)
        self.learner.watch(results.pop("total"))
        return results | {"stop": stop}, touched

    def own_gradients(self, batch: Batch) -> OwnGradients:
        """Set the `grad` of the network's weights and of the graph's matrix to this worker's sums."""
        learner = self.learner
        graph = StepGraph(learner, batch.size)
        leaves = learner.network_weights if graph.matrix is None else [*learner.network_weights, graph.matrix]
        for leaf in leaves:
            leaf.grad = None
        dtype = torch.bfloat16 if self.precision == "bf16" else torch.float32
        if learner.options.value_dropout:
            batch = batch._replace(codes=self.dropped(batch))
        sums = accumulate_gradients(
            learner.network, learner.loss, batch, graph.matrix, graph.edges, graph.probes, dtype
        )
        for leaf in leaves:
            if leaf.grad is None:  # as on a worker that has no rows
                leaf.grad = torch.zeros_like(leaf)
        if not learner.asynchronous:
            sums = sums._replace(touched=[sums.touched[0].summed()])
        return OwnGradients(graph, sums, [cast(Tensor, leaf.grad) for leaf in leaves])

    def exchange(self, own: OwnGradients, batch: Batch) -> tuple[Tensor, list[RowGradients]]:
        """Sum `own` over the workers, in place. Returns the votes to stop, and all workers' gradients of the rows."""
        stop = own.sums.loss.new_full((), self.learner.wants_stop)
        totals = [own.sums.loss, own.sums.probe_losses, stop, *own.dense]
        # Where counting the touched rows would make the host wait, a bound on them serves.
        _, rows = worker_share(batch.size, 0, self.learner.store.world_size)
        bound = (rows + TILE * (1 + len(own.graph.probes.tile))) * self.learner.network.entries
        return stop, self.learner.store.exchange(totals, own.sums.touched, bound if self.learner.asynchronous else None)

    def finish_gradients(self, summed: OwnGradients, batch_size: int) -> dict[str, Tensor]:
        """Finish the gradients, by the same arithmetic on every worker. `total` is finite if all numbers are."""
        loss = summed.sums.loss
        means = [loss, *summed.dense]
        torch._foreach_div_(means, batch_size)
        total = torch.cat([each.flatten().double() for each in means]).sum()
        for weights in self.learner.graph_weights:
            weights.grad = None
        return {"loss": loss, "total": total} | summed.graph.backward(loss, summed.sums.probe_losses)

    def dropped(self, batch: Batch) -> Tensor:
        """The batch's codes, with RARE in place of those that this step drops."""
        embedding = self.learner.network.embedding
        rows, entries = batch.codes.shape
        table_rows = batch.codes + embedding.starts
        chances = embedding.drop_chances.index_select(0, table_rows.flatten()).view(rows, entries)
        draws = self.learner.draws(batch.start, rows, entries, "dropout")
        return batch.codes.masked_fill(draws < chances, RARE)


class CompiledBackend(TorchBackend):
    """The reference step, with the network under `torch.compile`."""

    name = "compiled"

    def start(self, batch_size: int) -> None:
        network: Any = self.learner.network
        network.tile_outputs = torch.compile(network.tile_outputs)
