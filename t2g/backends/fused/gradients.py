"""One worker's forward and backward pass through the kernels, in place of `backends.gradients`."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from data_pipeline.core.randomness import stream
from data_pipeline.dataset.order import TILE
from data_pipeline.loading.loader import Batch
from t2g.backends.fused import network as kernels
from t2g.backends.fused.curves import ramp_gradients
from t2g.backends.fused.layout import NODE_BLOCK, Constants, Sizes, Tiles, Weights
from t2g.backends.fused.losses import BINARY, MULTICLASS, REGRESSION, Loss
from t2g.backends.fused.prediction import NOTHING, FusedNetwork
from t2g.backends.fused.rows import append_exactly
from t2g.backends.fused.threads import Workspace
from t2g.backends.gradients import WorkerSums, graph_tile_weights
from t2g.nn.sparse import RowGradients
from t2g.optimization.table_learner import TableLearner
from t2g.reward import Probes, plan_probes
from t2g.tasks import tweedie_power

TILES_FOR_A_THREAD = 8
"""Fewer are not worth waking one."""
TASKS = {"binary": BINARY, "multiclass": MULTICLASS, "regression": REGRESSION}


class _Step(NamedTuple):
    """What all threads of a step read."""

    batch: Batch
    tiles: Tiles
    labels: np.ndarray
    """(own tiles, 32), standardised."""
    row_weights: np.ndarray
    """(own tiles, 32), with 0 for the padding."""
    weights: Weights
    constants: Constants
    dropout: tuple[np.ndarray, np.uint64, int]


class FusedGradients:
    """Shares a batch's tiles among the threads, and adds up their gradients."""

    def __init__(self, learner: TableLearner) -> None:
        self.network: Any = learner.network
        self.fused = FusedNetwork(learner.network)
        target = self.network.schema.target
        task = TASKS[target.task]
        self.loss = Loss(task, learner.loss.shifts().numpy(), learner.loss.weights.numpy(), tweedie_power(target))
        self.drop_chances = learner.dropout.chances.numpy() if learner.options.value_dropout else NOTHING
        self._load_kernels()

    def _load_kernels(self) -> None:
        """Take a step on no rows, so that compiling the kernels is part of the start and not of the first step."""
        nodes = self.network.nodes
        nothing = torch.empty(0, 0)
        batch = Batch(torch.empty(0, self.network.entries), nothing, torch.empty(0), nothing, nothing, 0, 0)
        graph = torch.zeros(nodes, nodes, dtype=torch.float64)
        edges = torch.empty(0, nodes, 1, dtype=torch.int64)
        self.accumulate_gradients(batch, graph, edges, plan_probes(0, 0), step=0)

    def accumulate_gradients(self, batch: Batch, graph: Tensor, edges: Tensor, probes: Probes, step: int) -> WorkerSums:
        """Set the `grad` of the dense weights and of `graph`, but for `scale_gradients`. See the reference."""
        tiles = _plan_tiles(batch, probes, self.network.options.graph_interval)
        labels, row_weights = self._labels_and_weights(batch)
        weights = self.fused.kernel_weights(self._stack_graphs(graph, edges[: len(probes.rows)]))
        dropout_key = np.uint64(stream(self.network.options.seed, "dropout", step))
        dropout = (self.drop_chances, dropout_key, batch.start)
        inputs = _Step(batch, tiles, labels, row_weights, weights, self.fused.constants(weights), dropout)

        most_threads = len(tiles.source) // TILES_FOR_A_THREAD
        results = self.fused.threads.run("train", most_threads, partial(self._train_tiles, inputs))

        self._set_gradients(_add_up([dense for dense, _ in results]), graph)
        loss, probe_losses = _sum_losses(tiles, len(labels), len(probes.rows))
        return WorkerSums(loss, probe_losses, [touched for _, touched in results])

    def scale_gradients(self) -> None:
        """Apply each linear layer's scale. That rounds, so it comes after the sum over the workers."""
        correction = self.network.correction
        for layer in (self.network.head, *((*correction.hidden, correction.head) if correction else ())):
            if layer.scale != 1:
                layer.weight.grad.mul_(layer.scale)

    def _labels_and_weights(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        target = self.network.schema.target
        rows = len(batch.target)
        labels = np.zeros(rows + -rows % TILE)
        weights = np.zeros(len(labels))
        labels[:rows] = target.standardise(batch.target.numpy())
        weights[:rows] = batch.weight.numpy().prod(axis=1).astype(float) / target.mean_weight
        return labels.reshape(-1, TILE), weights.reshape(-1, TILE)

    def _stack_graphs(self, dense_graph: Tensor, edges: Tensor) -> np.ndarray:
        """The dense graph and then the sampled ones, (1 + g, m, m), as equation 2 multiplies by them."""
        graphs, nodes, edges_per_node = edges.shape
        sampled = np.zeros((graphs, nodes, nodes), np.float32)
        graph_index = np.arange(graphs)[:, None, None]
        node_index = np.arange(nodes)[:, None]
        np.add.at(sampled, (graph_index, node_index, edges.numpy()), 1 / edges_per_node)
        if self.network.options.self_loops:
            sampled += np.eye(nodes, dtype=np.float32)
        return np.concatenate([dense_graph.detach().numpy()[None], sampled])

    def _train_tiles(self, step: _Step, space: Workspace, thread: int, threads: int) -> tuple[Weights, RowGradients]:
        """One thread's share of the tiles. Returns its gradients of the dense weights and of the table's rows."""
        fused = self.fused
        width = self.network.width
        count = len(step.tiles.source)
        own = slice(count * thread // threads, count * (thread + 1) // threads)
        tiles = Tiles(*(values[own] for values in step.tiles))
        source = tiles.source

        rows, numbers = fused.lay_out(space, step.batch.codes, step.batch.numbers, source, step.dropout)
        groups = space.group_rows(rows, width)
        # A repeated row's sum takes up to three entries. See `append_exactly`.
        values = space.array("values", (groups.singles + 3 * len(groups.repeated)) * width)
        tile_sums, dense = _zeroed_sums(space, fused.sizes, step.weights)
        labels = step.labels[source].ravel()
        row_weights = step.row_weights[source].ravel()
        kernels.train_tiles(
            fused.sizes,
            step.weights,
            step.constants,
            fused.flat_table(),
            self.loss,
            (rows, numbers, labels, row_weights),
            tiles,
            fused.activations(space),
            tile_sums,
            dense,
            (groups.slots, values, groups.sums),
        )

        values = values.reshape(-1, width)
        entries = append_exactly(groups.repeated, groups.sums.reshape(-1, width), groups.rows, values, groups.singles)
        return dense, RowGradients(torch.from_numpy(groups.rows[:entries]), torch.from_numpy(values[:entries]))

    def _set_gradients(self, sums: Weights, graph: Tensor) -> None:
        network = self.network
        sizes = self.fused.sizes
        padded_graph = sums.graphs.reshape(-1, sizes.nodes)
        for leaf, gradient in (
            (network.embedding.slope, sums.slope),
            (network.embedding.offset, sums.offset),
            (network.layers, sums.layers),
            (network.head.weight, sums.head.reshape(sizes.outputs, -1).T),
            (graph, padded_graph[: sizes.columns, : sizes.columns]),
            (network.bias, sums.bias),
            *self._small_table_gradients(sums),
        ):
            leaf.grad = torch.from_numpy(np.ascontiguousarray(gradient).reshape(leaf.shape))

    def _small_table_gradients(self, sums: Weights) -> Iterator[tuple[Tensor, np.ndarray]]:
        """Those of the piecewise-linear embeddings and the hidden layers, without their padding."""
        curves = self.network.embedding.curves
        if curves:
            yield curves.weights, ramp_gradients(curves, sums.curves)
        correction = self.network.correction
        if correction is None:
            return
        units = self.fused.sizes.units
        biases = sums.unit_biases.reshape(2, units)
        for layer, padded, bias in zip(correction.hidden, (sums.first_units, sums.second_units), biases, strict=True):
            inputs, outputs = layer.weight.shape
            yield layer.weight, padded.reshape(-1, units)[:inputs, :outputs]
            yield layer.bias, bias[:outputs]
        head = correction.head
        yield head.weight, sums.unit_head.reshape(-1, units).T[: len(head.weight)]


def _plan_tiles(batch: Batch, probes: Probes, graph_interval: int) -> Tiles:
    own_tiles = -(-len(batch.target) // TILE)
    probe_tiles, probe_graphs, probe_weights = probes.within(batch.place)
    return Tiles(
        source=np.concatenate([np.arange(own_tiles), probe_tiles]),
        graph=np.concatenate([np.zeros(own_tiles, int), probe_graphs + 1]),
        weight=np.concatenate([np.ones(own_tiles), probe_weights]),
        graph_weight=np.concatenate([graph_tile_weights(batch.place, graph_interval), np.zeros(len(probe_tiles))]),
        loss=np.zeros(own_tiles + len(probe_tiles)),
    )


def _zeroed_sums(space: Workspace, sizes: Sizes, weights: Weights) -> tuple[Weights, Weights]:
    """For the gradients of one tile, and of all. Only the dense graph has one."""
    lengths = {name: len(values) for name, values in weights._asdict().items()}
    lengths["graphs"] = (sizes.nodes + NODE_BLOCK) * sizes.nodes
    of_tile = Weights(**{name: space.array(name, length) for name, length in lengths.items()})
    return of_tile, Weights(**{name: np.zeros(length) for name, length in lengths.items()})


def _add_up(gradients: list[Weights]) -> Weights:
    """Over the threads, into the first one's arrays."""
    totals, *others = gradients
    for other in others:
        for total, values in zip(totals, other, strict=True):
            total += values
    return totals


def _sum_losses(tiles: Tiles, own_tiles: int, graphs: int) -> tuple[Tensor, Tensor]:
    """`WorkerSums.loss` and `WorkerSums.probe_losses`."""
    probe_graphs = tiles.graph[own_tiles:] - 1
    on_dense = np.bincount(probe_graphs, tiles.loss[tiles.source[own_tiles:]], graphs)
    on_sampled = np.bincount(probe_graphs, tiles.loss[own_tiles:], graphs)
    return torch.tensor(tiles.loss[:own_tiles].sum()), torch.from_numpy(np.array([on_dense, on_sampled], float))
