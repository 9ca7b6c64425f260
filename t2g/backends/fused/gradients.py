"""One worker's forward and backward pass through the kernels, in place of `backends.gradients`."""

from functools import lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from data_pipeline.core.randomness import stream
from data_pipeline.dataset.order import TILE
from data_pipeline.loading.loader import Batches, BatchPlace
from t2g.backends.fused.curves import ramp_gradients
from t2g.backends.fused.from_torch import fused_network
from t2g.backends.fused.layout import NODE_BLOCK, Constants, Tiles, kernel
from t2g.backends.fused.losses import BINARY, MULTICLASS, REGRESSION, Loss
from t2g.backends.fused.network import train_tiles
from t2g.backends.fused.prediction import NOTHING, FusedNetwork, row_arrays
from t2g.backends.fused.threads import KernelThreads, Workspace, aligned_zeros
from t2g.backends.fused.weights import CURVES
from t2g.backends.gradients import graph_tile_weights
from t2g.backends.step_graph import StepGraph
from t2g.nn.sparse import RowGradients
from t2g.optimization.table_learner import TableLearner
from t2g.reward import plan_probes
from t2g.tasks import tweedie_power

NODES_FOR_A_THREAD = 64
"""Over all of its tiles. Fewer are not worth waking one."""
TASKS = {"binary": BINARY, "multiclass": MULTICLASS, "regression": REGRESSION}


class StepRows(NamedTuple):
    """One worker's rows of a step, as the kernel takes them."""

    codes: np.ndarray
    numbers: np.ndarray
    labels: np.ndarray
    """Standardised."""
    weights: np.ndarray


@kernel
def _fill_graphs(dense: Any, edges: Any, self_loops: bool, graphs: Any, transposed: Any) -> None:
    """The dense graph and then the sampled ones, (1 + g, nodes, nodes), as equation 2 multiplies by them."""
    sampled, nodes, edges_per_node = edges.shape
    for i in range(nodes):
        for j in range(nodes):
            graphs[0, i, j] = transposed[0, j, i] = dense[i, j]
    for graph in range(1, 1 + sampled):
        graphs[graph] = 0
        transposed[graph] = 0
        for i in range(nodes):
            graphs[graph, i, i] = transposed[graph, i, i] = self_loops
            for j in edges[graph - 1, i]:
                graphs[graph, i, j] += 1 / edges_per_node
                transposed[graph, j, i] += 1 / edges_per_node


@lru_cache(maxsize=8)
def _plan_tiles(place: BatchPlace, graphs: int, graph_interval: int) -> Tiles:
    own_tiles = -(-place.rows // TILE)
    probe_tiles, probe_graphs, probe_weights = plan_probes(place.size, graphs).within(place)
    return Tiles(
        source=np.concatenate([np.arange(own_tiles), probe_tiles]),
        graph=np.concatenate([np.zeros(own_tiles, int), probe_graphs + 1]),
        weight=np.concatenate([np.ones(own_tiles), probe_weights]),
        graph_weight=np.concatenate([graph_tile_weights(place, graph_interval), np.zeros(len(probe_tiles))]),
    )


class _Sums:
    """One thread's float64 sums of the dense gradients, and its float32 ones within a tile."""

    def __init__(self, fused: FusedNetwork, further: int) -> None:
        """further: how many numbers follow the gradients in `vector`."""
        layout = fused.layout
        nodes = fused.sizes.nodes
        self.vector = aligned_zeros(layout.size + further, np.float64)
        self.weights = layout.split(self.vector)
        graphs = aligned_zeros((nodes + NODE_BLOCK) * nodes, np.float32)
        self.of_tile = layout.split(aligned_zeros(layout.size, np.float32))._replace(graphs=graphs)


class FusedGradients:
    """Shares a batch's tiles among the threads, and adds up their gradients in `totals`."""

    def __init__(self, learner: TableLearner, threads: KernelThreads) -> None:
        self.network: Any = learner.network
        self.options = learner.options
        self.threads = threads
        self.fused = fused = fused_network(learner.network)
        target = self.network.schema.target
        task = TASKS[target.task]
        self.loss = Loss(task, learner.loss.shifts().numpy(), learner.loss.weights.numpy(), tweedie_power(target))
        self.drop_chances = learner.dropout.chances.numpy() if learner.options.value_dropout else NOTHING
        self._hold_weights()

        self.sums = {0: _Sums(fused, 2 + 2 * self.options.graphs)}
        """By thread."""
        self.totals = torch.from_numpy(self.sums[0].vector)
        """All that is summed over the workers: the gradients, the loss, the votes to stop, and the probes' losses."""
        self.counters = self.sums[0].vector[fused.layout.size :]
        self.gradients = fused.layout.shaped(self.sums[0].weights)
        self.gradient_views = fused.layout.views(self.sums[0].weights)

    def _hold_weights(self) -> None:
        sizes = self.fused.sizes
        self.weights = self.fused.kernel_weights()
        shaped = self.weights.shaped
        self.graphs = np.zeros((2, 1 + self.options.graphs, sizes.nodes, sizes.nodes), np.float32)
        """And their transposes."""
        self.flat_weights = self.weights.flat._replace(graphs=self.graphs[0].ravel())
        originals = (shaped.layers.transpose(0, 2, 1), shaped.first_units.T, shaped.second_units.T)
        self.transposes = [(each, aligned_zeros(each.size, np.float32).reshape(each.shape)) for each in originals]
        layers, first, second = (copy.ravel() for _, copy in self.transposes)
        masks = np.zeros((2, TILE, sizes.units), np.float32)
        if self.network.correction:
            masks[..., : self.options.hidden] = self.network.correction.masks.numpy()
        self.constants = Constants(layers, self.graphs[1].ravel(), first, second, masks.ravel())

    def rows_by_step(self, batches: Batches) -> list[StepRows]:
        target = self.network.schema.target
        labels = np.asarray(target.standardise(batches.target.numpy()), float)
        weights = batches.weight.numpy().prod(axis=1).astype(float) / target.mean_weight
        arrays = (*row_arrays(batches.codes.numpy(), batches.numbers.numpy()), labels, weights)
        ends = np.cumsum([0, *(place.rows for place in batches.places)]).tolist()
        return [StepRows(*(each[start:end] for each in arrays)) for start, end in pairwise(ends)]

    def accumulate(self, rows: StepRows, place: BatchPlace, graph: StepGraph, step: int) -> list[RowGradients]:
        """Fill in `totals`, with no vote to stop. Returns the gradients of the table's rows."""
        assert graph.matrix is not None and graph.edges is not None
        probed_graphs = len(graph.probes.rows)
        self.weights.refresh()
        for original, copy in self.transposes:
            copy[:] = original
        edges = np.ascontiguousarray(graph.edges.numpy()[:probed_graphs])
        _fill_graphs(graph.matrix.detach().numpy(), edges, self.options.self_loops, *self.graphs)

        tiles = _plan_tiles(place, probed_graphs, self.options.graph_interval)
        losses = np.zeros(len(tiles.source))
        dropout = (self.drop_chances, np.uint64(stream(self.options.seed, "dropout", step)), place.start)
        most_threads = min(len(losses), len(losses) * self.network.nodes // NODES_FOR_A_THREAD)
        touched = self.threads.run("train", most_threads, partial(self._train_share, rows, tiles, dropout, losses))
        for thread in range(1, len(touched)):
            self.sums[0].vector += self.sums[thread].vector

        own_tiles = -(-place.rows // TILE)
        self.counters[0] = losses[:own_tiles].sum()
        probe_graphs = tiles.graph[own_tiles:] - 1
        on_dense, on_sampled = self.probe_losses(probed_graphs)
        on_dense[:] = np.bincount(probe_graphs, losses[tiles.source[own_tiles:]], probed_graphs)
        on_sampled[:] = np.bincount(probe_graphs, losses[own_tiles:], probed_graphs)
        return touched

    def probe_losses(self, graphs: int) -> np.ndarray:
        """As `WorkerSums.probe_losses`, within `totals`."""
        return self.counters[2 : 2 + 2 * graphs].reshape(2, graphs)

    def _train_share(
        self,
        rows: StepRows,
        tiles: Tiles,
        dropout: Any,
        losses: np.ndarray,
        space: Workspace,
        thread: int,
        threads: int,
    ) -> RowGradients:
        fused = self.fused
        width = self.network.width
        own = slice(len(losses) * thread // threads, len(losses) * (thread + 1) // threads)
        if thread not in self.sums:
            self.sums[thread] = _Sums(fused, len(self.counters))
        sums = self.sums[thread]
        sums.vector.fill(0)
        laid_out = fused.tile_arrays(space, own.stop - own.start)
        groups = space.groups(len(laid_out[0]), width)
        values = space.array("values", len(groups.singles) * width).reshape(-1, width)
        count = train_tiles(
            (fused.sizes, fused.entries, self.flat_weights, self.constants, fused.table, self.loss),
            (*rows, dropout),
            Tiles(*(each[own] for each in tiles)),
            (*laid_out, sums.of_tile),
            (losses[own], sums.weights, groups, values),
        )
        return RowGradients(torch.from_numpy(groups.singles[:count]), torch.from_numpy(values[:count]))

    def write_means(self, batch_size: int, gradient_of: dict[str, np.ndarray]) -> Tensor:
        """From `totals` to the network's weights' mean gradients. Returns that of the dense graph.

        A linear layer's scale rounds, and so is applied only here, after the sum over the workers.
        """
        for name, sums, scale in self.gradient_views:
            np.multiply(sums, scale / batch_size, out=gradient_of[name])
        heights = self.fused.layout.ramp_heights
        if heights is not None:
            np.divide(ramp_gradients(self.gradients.curves, heights), batch_size, out=gradient_of[CURVES])
        nodes = self.network.nodes
        return torch.from_numpy(self.gradients.graphs[:nodes, :nodes] / batch_size)
