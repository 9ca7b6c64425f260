"""The step on CPUs, with its parts in Numba's kernels, and a free graph's gradient in closed form."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_pipeline.dataset.loader import Batches, BatchPlace
from data_pipeline.randomness import stream
from t2g.embeddings.row_optimizers import RowAdagrad
from t2g.graph import FreeGraph
from t2g.kernels.cpu.buffers import kernel
from t2g.kernels.cpu.gradients import FusedGradients, StepRows
from t2g.kernels.cpu.optimizers import FusedAdagrad, FusedAdam
from t2g.kernels.cpu.touched_rows import uniform
from t2g.kernels.reference import StepBackend, StepGraph
from t2g.kernels.support import with_kernels
from t2g.objective import USUAL_LOSS
from t2g.reward import DECAY


@kernel
def _adjacency(scores: Any, kept: Any, self_loops: bool, adjacency: Any, matrix: Any) -> None:
    """Equation 1. kept: a sparse graph's edges, or empty. matrix: gets what equation 2 multiplies by."""
    nodes = len(scores)
    for i in range(nodes):
        largest = -np.inf
        for j in range(nodes):
            is_edge = (i != j or not self_loops) and (not len(kept) or kept[i, j])
            adjacency[i, j] = (scores[i, j] + scores[j, i]) / 2 if is_edge else -np.inf
            largest = max(largest, adjacency[i, j])
        row_sum = 0.0
        for j in range(nodes):
            adjacency[i, j] = np.exp(adjacency[i, j] - largest) if adjacency[i, j] > -np.inf else 0
            row_sum += adjacency[i, j]
        for j in range(nodes):
            adjacency[i, j] /= row_sum
            matrix[i, j] = adjacency[i, j] + (self_loops and i == j)


@kernel
def _sample_edges(adjacency: Any, key: Any, edges: Any) -> None:
    """Equation 4, with the draws of `Learner.sample_graphs`."""
    graphs, nodes, edges_per_node = edges.shape
    for i in range(nodes):
        for graph in range(graphs):
            for k in range(edges_per_node):
                rest = uniform((i * graphs + graph) * edges_per_node + k, key)
                neighbour = 0
                while neighbour < nodes - 1 and adjacency[i, neighbour] <= rest:
                    rest -= adjacency[i, neighbour]
                    neighbour += 1
                edges[graph, i, k] = neighbour


@kernel
def _take_rewards(losses: Any, state: Any, advantages: Any) -> float:
    """Compute `relative_rewards` and `RunningReward.advantages`, and return the mean reward."""
    average, variance, updates = state
    graphs = len(advantages)
    mean = 0.0
    for graph in range(graphs):
        advantages[graph] = np.log((losses[0, graph] + 1e-12) / (losses[1, graph] + 1e-12))
        mean += advantages[graph] / graphs
    updates[0] += 1
    mean_square = 0.0
    for graph in range(graphs):
        advantages[graph] -= mean if updates[0] == 1 else average[0]
        mean_square += advantages[graph] ** 2 / graphs
    weight = max(1 / updates[0], 1 - DECAY)
    average[0] += weight * (mean - average[0])
    variance[0] += weight * (mean_square - variance[0])
    for graph in range(graphs):
        advantages[graph] /= np.sqrt(variance[0]) + 1e-8
    return mean


@kernel
def _score_gradient(adjacency: Any, edges: Any, advantages: Any, lambdas: Any, gradient: Any) -> None:
    """Overwrite the task's gradient by A with equation 7's. lambdas: with the objective's factor for each."""
    lambda1, lambda2, lambda3 = lambdas
    graphs, nodes, edges_per_node = edges.shape
    for i in range(nodes):
        # First by log A, and then back through the softmax.
        for j in range(nodes):
            weight = adjacency[i, j]
            gradient[i, j] = weight * gradient[i, j] + 2 * lambda3 * weight**2 - 2 * lambda2 * (weight > 0)
        for graph in range(graphs):
            for k in range(edges_per_node):
                gradient[i, edges[graph, i, k]] -= lambda1 / graphs * advantages[graph]
        row_sum = 0.0
        for j in range(nodes):
            row_sum += gradient[i, j]
        for j in range(nodes):
            gradient[i, j] -= adjacency[i, j] * row_sum
    for i in range(nodes):
        for j in range(i):
            gradient[i, j] = gradient[j, i] = (gradient[i, j] + gradient[j, i]) / 2


class ClosedFormGraph(StepGraph):
    """A free graph of two or more nodes under the sampled reward, through the kernels."""

    def forward(self) -> None:
        learner = self.learner
        options = learner.options
        (self.scores,) = learner.graph_weights
        scores = self.scores.detach().numpy()
        self.adjacency = np.empty_like(scores)
        matrix = np.empty_like(scores)
        graph: Any = learner.network.links
        kept = graph.kept.numpy() if learner.is_settled else np.empty((0, 0), bool)
        _adjacency(scores, kept, options.self_loops, self.adjacency, matrix)
        self.edge_array = np.empty((len(self.probes.rows), len(scores), options.edges), np.int64)
        _sample_edges(self.adjacency, np.uint64(stream(options.seed, "links", learner.step)), self.edge_array)
        self.matrix = torch.from_numpy(matrix)
        self.edges = torch.from_numpy(self.edge_array)

    def backward(self, loss: Tensor, probe_losses: Tensor) -> dict[str, Any]:
        assert self.matrix is not None and self.matrix.grad is not None
        options = self.learner.options
        advantages = np.empty(len(self.edge_array))
        results = {}
        if len(advantages):
            reward = self.learner.reward
            state = tuple(each.numpy().reshape(1) for each in (reward.average, reward.variance, reward.updates))
            results["reward"] = _take_rewards(probe_losses.numpy(), state, advantages)
            results["reward_average"] = state[0][0]

        factor = min(1, loss.item() / USUAL_LOSS) / len(self.adjacency)
        lambdas = (factor * options.lambda1, factor * options.lambda2, factor * options.lambda3)
        gradient = self.matrix.grad
        _score_gradient(self.adjacency, self.edge_array, advantages, lambdas, gradient.numpy())
        self.scores.grad = gradient
        return results


class FusedBackend(StepBackend):
    """The step through Numba's kernels, for a model that `support.fused_fallback_reason` allows."""

    name = "fused"
    most_steps_at_once = 20
    most_codes_at_once = 1 << 21

    def table_optimizer(self, table: Tensor, rate: float) -> RowAdagrad:
        self.adagrad = FusedAdagrad(table, rate)
        return self.adagrad

    def start(self, batch_size: int) -> None:
        with_kernels(self.learner.average)
        self.adagrad.part = self.learner.store.share_updates()
        self.adam = FusedAdam(self.learner)
        self.kernels = FusedGradients(self.learner)
        # The kernels run on no rows, so that compiling them is part of the start and not of the first step.
        codes = np.empty((0, self.learner.network.entries), np.int32)
        nothing = StepRows(codes, codes.astype(np.float32), np.empty((0, 1)), np.empty(0))
        self.kernels.accumulate(nothing, BatchPlace(0, 0, 0), self.step_graph(0), step=0)

    def train(self, batches: Batches) -> dict[str, Tensor]:
        threads = torch.get_num_threads()
        self.kernels.fused.threads.count = threads
        self.adagrad.threads.count = threads
        torch.set_num_threads(1)  # its others would spin on the kernels' cores after each small operation
        try:
            steps = list(map(self._step, self.kernels.rows_by_step(batches), batches.places))
        finally:
            torch.set_num_threads(threads)
        for state in self.learner.dense_optimizer.state.values():  # which has not seen these steps
            state["step"] = torch.tensor(float(self.learner.step))
        return {name: torch.tensor([float(step[name]) for step in steps], dtype=torch.float64) for name in steps[-1]}

    def _step(self, rows: StepRows, place: BatchPlace) -> dict[str, Any]:
        learner = self.learner
        kernels = self.kernels
        learner.begin_step()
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
        network = self.learner.network
        has_closed_form = type(network.links) is FreeGraph and network.options.reward == "sampled" and network.nodes > 1
        return (ClosedFormGraph if has_closed_form else StepGraph)(self.learner, batch_size)
