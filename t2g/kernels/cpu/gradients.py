"""One worker's forward and backward pass through the kernels, in place of `reference.accumulate_gradients`."""

from collections import defaultdict
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from data_pipeline.dataset.loader import Batches, BatchPlace
from data_pipeline.dataset.order import TILE
from data_pipeline.randomness import stream
from t2g.embeddings.row_optimizers import RowGradients
from t2g.kernels.cpu.buffers import NODE_BLOCK, Constants, kernel
from t2g.kernels.cpu.forward import CURVES, NOTHING, FusedNetwork, KernelWeights, ramp_gradients, row_arrays
from t2g.kernels.cpu.tiles import BINARY, MULTICLASS, REGRESSION, KernelLoss, forward_tiles, train_tiles
from t2g.kernels.cpu.touched_rows import Workspace, aligned_zeros, lay_out
from t2g.kernels.reference import StepGraph, Tiles, plan_tiles
from t2g.learner import TableLearner
from t2g.model.layers import tiled_rows

NODES_FOR_A_THREAD = 64
"""Fewer nodes than this, over all of a thread's tiles, are not worth waking it."""


class StepRows(NamedTuple):
    """One worker's rows of a step, as the kernel takes them."""

    codes: np.ndarray
    numbers: np.ndarray
    labels: np.ndarray
    """The labels are standardised if the kernels compute the loss."""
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


class _Sums:
    """One thread's float64 sums of the dense gradients, and its float32 ones within a tile."""

    def __init__(self, layout: KernelWeights, counters: int, head_size: int) -> None:
        """counters, head_size: how many numbers follow the kernels' gradients in `vector`."""
        nodes, _ = layout.shapes.graphs
        self.vector = aligned_zeros(layout.size + counters + head_size, np.float64)
        self.of_head = self.vector[layout.size + counters :]
        self.weights = layout.split(self.vector)
        graphs = aligned_zeros((nodes + NODE_BLOCK) * nodes, np.float32)
        self.of_tile = layout.split(aligned_zeros(layout.size, np.float32))._replace(graphs=graphs)


def _kernel_loss(learner: TableLearner) -> KernelLoss:
    tasks = [head.task for head in learner.network.heads]
    kinds = [MULTICLASS if task.outputs > 1 else BINARY if task.classes else REGRESSION for task in tasks]
    starts = np.cumsum([0, *(task.outputs for task in tasks)])
    powers = np.array([getattr(task, "power", 0.0) for task in tasks], float)
    if len(tasks) > 1:
        return KernelLoss(np.array(kinds), starts, powers, np.zeros(starts[-1]), np.ones(starts[-1]))
    return KernelLoss(np.array(kinds), starts, powers, learner.loss.shifts.numpy(), learner.loss.weights.numpy())


class FusedGradients:
    """Shares a batch's tiles among the threads, and adds up their gradients in `totals`."""

    def __init__(self, learner: TableLearner) -> None:
        self.network: Any = learner.network
        self.options = learner.options
        self.fused = FusedNetwork(learner.network)
        self.weights = weights = self.fused.weights
        self.has_usual_loss = learner.network.has_usual_loss
        self.training_loss = learner.loss
        self.loss = _kernel_loss(learner)
        self.drop_chances = self.network.embedding.drop_chances.numpy() if self.options.value_dropout else NOTHING
        self._hold_constants()

        known = {CURVES, *weights.copies}
        trained = set(learner.network_weights)
        named = self.network.named_parameters()
        self.head_weights = {name: each for name, each in named if each in trained and name not in known}
        """The trained weights that are left to torch: those of an unusual head, and the monotone curves."""
        head_size = sum(each.numel() for each in self.head_weights.values())
        counters = 2 + 2 * self.options.graphs
        self.sums = defaultdict[int, _Sums](partial(_Sums, weights, counters, head_size))
        """Each thread's sums."""
        self.totals = torch.from_numpy(self.sums[0].vector)
        """All that is summed over the workers: the gradients, the loss, the votes to stop, and the probes' losses."""
        self.counters = self.sums[0].vector[weights.size :][:counters]
        self.gradients = weights.shaped(self.sums[0].weights)
        self.gradient_views = weights.views(self.sums[0].weights)

    def _hold_constants(self) -> None:
        sizes = self.fused.sizes
        shaped = self.weights.shaped(self.weights.flat)
        self.graphs = np.zeros((2, 1 + self.options.graphs, sizes.nodes, sizes.nodes), np.float32)
        """The dense graph and the sampled ones, and their transposes."""
        self.flat_weights = self.weights.flat._replace(graphs=self.graphs[0].ravel())
        originals = (shaped.layers.transpose(0, 2, 1), shaped.first_units.T, shaped.second_units.T)
        self.transposes = [(each, aligned_zeros(each.size, np.float32).reshape(each.shape)) for each in originals]
        layers, first, second = (copy.ravel() for _, copy in self.transposes)
        masks = np.zeros((2, TILE, sizes.units), np.float32)
        if sizes.units:
            masks[..., : self.options.hidden] = self.network.correction.masks.numpy()
        self.constants = Constants(layers, self.graphs[1].ravel(), first, second, masks.ravel())

    def rows_by_step(self, batches: Batches) -> list[StepRows]:
        target = self.network.schema.target
        labels = batches.target.numpy().reshape(-1, len(self.network.schema.targets))
        if self.has_usual_loss:
            targets = zip(self.network.schema.targets, labels.T, strict=True)
            labels = np.column_stack([task.standardise(own) for task, own in targets])
        weights = batches.weight.numpy().prod(axis=1).astype(float) / target.mean_weight
        inputs = row_arrays(batches.codes.numpy(), batches.numbers.numpy())
        arrays = (*inputs, np.ascontiguousarray(labels, float), weights)
        ends = np.cumsum([0, *(place.rows for place in batches.places)]).tolist()
        return [StepRows(*(each[start:end] for each in arrays)) for start, end in pairwise(ends)]

    def accumulate(self, rows: StepRows, place: BatchPlace, graph: StepGraph, step: int) -> list[RowGradients]:
        """Fill in `totals`, with no vote to stop. Returns the gradients of the table's rows."""
        assert graph.matrix is not None and graph.edges is not None
        probed_graphs = len(graph.probes.rows)
        self.fused.follow_graph()
        self.weights.refresh()
        for original, copy in self.transposes:
            copy[:] = original
        edges = np.ascontiguousarray(graph.edges.numpy()[:probed_graphs])
        _fill_graphs(graph.matrix.detach().numpy(), edges, self.options.self_loops, *self.graphs)

        tiles = plan_tiles(place, probed_graphs, self.options.graph_interval)
        losses = np.zeros(len(tiles.source))
        dropout = (self.drop_chances, np.uint64(stream(self.options.seed, "dropout", step)), place.start)
        most_threads = min(len(losses), len(losses) * self.network.nodes // NODES_FOR_A_THREAD)
        touched = self.fused.threads.run(most_threads, partial(self._train_share, rows, tiles, dropout, losses))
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
        """The view of `totals` that holds `WorkerSums.probe_losses`."""
        return self.counters[2 : 2 + 2 * graphs].reshape(2, graphs)

    def _train_share(self, rows: StepRows, tiles: Tiles, dropout: Any, losses: Any, space: Workspace) -> RowGradients:
        fused = self.fused
        width = self.network.width
        own = slice(len(losses) * space.thread // space.threads, len(losses) * (space.thread + 1) // space.threads)
        sums = self.sums[space.thread]
        sums.vector.fill(0)
        laid_out = fused.tile_arrays(space, own.stop - own.start)
        groups = space.groups(len(laid_out[0]), width)
        values = space.array("values", len(groups.singles) * width).reshape(-1, width)
        own_tiles = Tiles(*(each[own] for each in tiles))
        gradients = NOTHING
        if not self.has_usual_loss:
            lay_out(rows.codes, rows.numbers, fused.entries, own_tiles.source, dropout, *laid_out[:2])
            values_in_row = fused.sizes.outputs or fused.sizes.columns * width
            results = space.array("results", len(own_tiles.graph) * TILE * values_in_row)
            model = (fused.sizes, self.flat_weights, self.constants.masks, fused.table)
            forward_tiles(*model, own_tiles.graph, laid_out, results)
            gradients = self._backward_in_torch(results, rows, own_tiles, losses[own], sums.of_head)
        count = train_tiles(
            (fused.sizes, fused.entries, self.flat_weights, self.constants, fused.table, self.loss),
            (*rows, dropout, gradients),
            own_tiles,
            (*laid_out, sums.of_tile),
            (losses[own], sums.weights, groups, values),
        )
        return RowGradients(torch.from_numpy(groups.singles[:count]), torch.from_numpy(values[:count]))

    def _backward_in_torch(
        self, results: np.ndarray, rows: StepRows, tiles: Tiles, losses: np.ndarray, head_sums: np.ndarray
    ) -> np.ndarray:
        """Take what the kernels do not know. Fills in `losses` and `head_sums`, and returns the results' gradient."""
        if not len(losses):
            return NOTHING
        network = self.network
        inputs = torch.from_numpy(results).view(len(losses), TILE, -1).requires_grad_()
        numbers, labels, weights = (tiled_rows(torch.tensor(each))[tiles.source] for each in rows[1:])
        outputs = inputs.double() if self.fused.sizes.outputs else network.read_out(inputs).double() + network.bias
        tile_losses = self.training_loss.of_tiles(network.finished(outputs, numbers), labels.squeeze(-1), weights)
        leaves = [inputs, *self.head_weights.values()]
        by_inputs, *by_head = torch.autograd.grad(
            tile_losses, leaves, torch.from_numpy(tiles.weight), materialize_grads=True
        )
        losses[:] = tile_losses.detach()
        if by_head:
            head_sums[:] = torch.cat([each.flatten() for each in by_head])
        return by_inputs.numpy().ravel()

    def write_means(self, batch_size: int, gradient_of: dict[str, np.ndarray]) -> Tensor:
        """Write the mean gradients of the network's weights from `totals`, and return that of the dense graph.

        A linear layer's scale rounds, and so is applied only here, after the sum over the workers.
        """
        for name, sums in self.gradient_views.items():
            np.multiply(sums, self.weights.scales[name] / batch_size, out=gradient_of[name])
        of_head = torch.from_numpy(self.sums[0].of_head).split([each.numel() for each in self.head_weights.values()])
        for name, own in zip(self.head_weights, of_head, strict=False):
            gradient_of[name].flat[:] = own.numpy() / batch_size
        if self.weights.heights is not None:
            np.divide(ramp_gradients(self.gradients.curves, self.weights.heights), batch_size, out=gradient_of[CURVES])
        nodes = self.network.nodes
        return torch.from_numpy(self.gradients.graphs[:nodes, :nodes] / batch_size)
