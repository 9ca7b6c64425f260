"""What a step reads and changes: the network, its average, its loss and its optimisers. It needs no Lightning."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from math import cos, log, pi
from typing import Any

import torch
from torch import Tensor, nn

from data_pipeline.randomness import stream
from t2g.embeddings.row_optimizers import RowAdagrad, RowGradients, RowOptimizer
from t2g.embeddings.store import EmbeddingStore
from t2g.loss_options import class_weights
from t2g.model.embedding import drop_chances
from t2g.model.layers import constant
from t2g.model.network import Network
from t2g.numerics import signed, uniform_on
from t2g.reward import RunningReward

GRAPH_WEIGHTS = "links."
"""The start of the names under which the graph's own weights are stored."""
HORIZON = 100
"""The steps that the average spans, once five times as many have been taken."""
ABSENT = -100.0
"""This is added to the logit of a class that the rows lack, so that no row pushes it down."""
CAUTIOUS_EPSILON = 0.01
"""Adam's, where the rows lack a known class. Steps then shrink with the gradient. Otherwise the classes that are there
would keep widening their margins, into the region of those that are not.
"""


class Learner:
    """A network with its reward, its optimisers and its place in the schedule."""

    dense_optimizer: torch.optim.Adam
    schedule_steps: int

    def __init__(self, network: Any, table: Tensor) -> None:
        self.network = network
        self.options = network.options
        self.reward = RunningReward()
        self.store = EmbeddingStore(table)
        self.step = 0
        """Steps taken."""
        self.wants_stop = False
        """A vote to stop. Set on any one worker, it shows in the next step's `stop` on all of them."""
        self.asynchronous = False
        """Whether no shape depends on the data, so that the host need not wait for the device."""
        self.keys: dict[str, Tensor] = {}
        """The keys of this step's random streams, where a CUDA graph has to read them from the device."""
        self._unchecked: Tensor | None = None

    @property
    def device(self) -> torch.device:
        return self.network.bias.device

    @property
    def table_optimizer(self) -> RowOptimizer:
        return self.store.optimizer

    @cached_property
    def graph_weights(self) -> list[Tensor]:
        return [weights for name, weights in self._trained() if name.startswith(GRAPH_WEIGHTS)]

    @cached_property
    def network_weights(self) -> list[Tensor]:
        """The weights that take a gradient, apart from the graph's."""
        return [weights for name, weights in self._trained() if not name.startswith(GRAPH_WEIGHTS)]

    def _trained(self) -> list[tuple[str, Tensor]]:
        return [(name, weights) for name, weights in self.network.named_parameters() if weights.requires_grad]

    def use_optimizers(self, dense: torch.optim.Adam, table: RowOptimizer) -> None:
        self.dense_optimizer = dense
        self.store.optimizer = table
        for group in (*dense.param_groups, *table.param_groups):
            group["initial_lr"] = group["lr"]

    def decay(self, step: int) -> float:
        """A step's learning rates as a fraction of the initial ones."""
        return (1 + cos(pi * min(1.0, step / self.schedule_steps))) / 2

    def update(self, touched: list[RowGradients], dense_optimizer: Any = None) -> None:
        """End the step: apply the dense weights' gradients, and those of the touched rows.

        dense_optimizer: one that steps in place of the learner's own.
        """
        self.decay_rates(self.dense_optimizer)
        (dense_optimizer or self.dense_optimizer).step()
        self.update_table(touched)  # last, since a sharded table's gradients arrive meanwhile

    def update_table(self, touched: list[RowGradients]) -> None:
        """Apply the touched rows' gradients, and count the step."""
        self.decay_rates(self.table_optimizer)
        if touched:
            self.store.update(touched)
        self.step += 1

    def decay_rates(self, optimizer: torch.optim.Optimizer) -> None:
        for group in optimizer.param_groups:
            group["lr"] = group["initial_lr"] * self.decay(self.step)

    def watch(self, total: Tensor) -> None:
        """Keep a sum of losses or gradients for `check_finite`."""
        self._unchecked = total if self._unchecked is None else self._unchecked + total

    def check_finite(self) -> None:
        """Raise an error if the loss is no longer finite. This waits for the device."""
        total = self._unchecked
        self._unchecked = None
        if total is not None and not total.isfinite():
            raise FloatingPointError(f"the loss is no longer finite at step {self.step:,}.")

    def draws(self, start: int, rows: int, each: int, purpose: str) -> Tensor:
        """Uniform numbers (rows, each) that depend on the seed, the step and the row, and not on the worker."""
        key = self.keys.get(purpose, signed(stream(self.options.seed, purpose, self.step)))
        return uniform_on(self.device, start * each, (start + rows) * each, key).view(rows, each)

    def sample_graphs(self, adjacency: Tensor, graphs: int) -> Tensor:
        """Equation 4: the edges (graphs, m, s) of this step's sampled graphs."""
        draws = self.draws(0, len(adjacency), graphs * self.options.edges, "links")
        return self.network.links.sample(adjacency, draws, graphs)

    def graph_backward(
        self,
        log_weights: Tensor,
        task_gradient: Tensor,
        edges: Tensor,
        rewards: Tensor,
        task_loss: Tensor,
        as_printed: bool = False,
    ) -> dict[str, Tensor]:
        """Set the `grad` of the graph's own weights to that of equation 7. Returns what the step reports of the reward.

        task_loss, task_gradient: the task's loss and its gradient by A, both already summed over the workers.
        """
        advantages = self.reward.advantages(rewards, standardise=not as_printed) if len(edges) else rewards
        penalty = self.network.links.penalty(task_loss, log_weights, edges, advantages, self.options, as_printed)
        # The task's loss is a plain number by now, so its gradient joins by the chain rule.
        through_adjacency = (log_weights.exp() * task_gradient).sum()
        (penalty + through_adjacency).backward()
        return {"reward": rewards.mean(), "reward_average": self.reward.average.clone()} if len(edges) else {}


def copy_sharing_table(network: Network) -> Network:
    """A copy that shares the embedding table, since averaging that would touch all of its rows in each step."""
    embedding = network.embedding
    shared = (embedding.table, embedding.window, embedding.source, network.cross_codes, network.crossed)
    return deepcopy(network, {id(each): each for each in shared if each is not None}).requires_grad_(False)


def averaging_weight(step: int) -> float:
    """What the weights after that step, from 0, weigh in the average."""
    return max(1 / HORIZON, 5 / (step + 5))


class TrainingLoss(nn.Module):
    """The task's loss under the odds that weights and sampling give each class, so that the model stays calibrated."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        options = network.options
        target = replace(network.task, absent=()) if network.schema.further else network.task
        self.row_losses = network.row_losses
        sampling_shift = -log(options.negative_rate or 1)
        self.by_class = bool(options.class_weight or sampling_shift or target.absent)
        self.weights = constant(class_weights(options.class_weight, target))
        shifts = self.weights.log()
        if target.outputs > 1:
            shifts[list(target.absent)] += ABSENT
        self.shifts = constant(shifts if target.outputs > 1 else shifts.diff() + sampling_shift)
        """What the weights and the sampling add to each output."""

    def forward(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Each row's loss. outputs: (..., outputs). labels: (...)."""
        if not self.by_class:
            return self.row_losses(outputs, labels)
        return self.row_losses(outputs + self.shifts, labels) * self.weights[labels.long()]

    def of_tiles(self, outputs: Tensor, labels: Tensor, row_weights: Tensor) -> Tensor:
        """Each tile's weighted sum of losses. row_weights: (tiles, 32), with 0 for the padding."""
        return (self(outputs, labels) * row_weights).masked_fill(row_weights == 0, 0).sum(dim=1)


class TableLearner(Learner):
    """What every `StepBackend` works on."""

    network: Network

    def __init__(self, network: Network, store: EmbeddingStore | None = None) -> None:
        """store: one that is not to hold the whole table."""
        super().__init__(network, network.embedding.table)
        self.store = store or self.store
        self.average = copy_sharing_table(network)
        self.loss = TrainingLoss(network)
        self.settle_step = network.options.settle_steps or 0
        """The step before which the graph settles, or 0."""
        self._is_settled: bool | None = None

    @property
    def is_settled(self) -> bool:
        """Whether the graph is sparse by now. Only the first call waits for the device."""
        if self._is_settled is None:
            self._is_settled = bool(self.network.links and self.network.links.is_settled)
        return self._is_settled

    @property
    def sampled_graphs(self) -> int:
        """How many graphs a step samples. The reward's work is done once the graph has settled."""
        return 0 if self.is_settled else self.options.graphs

    def begin_step(self) -> None:
        """Fetch the step's rows of the table, and settle the graph if that is due."""
        self.store.fetch()
        graph = self.network.links
        if graph and self.average.links and 0 < self.settle_step <= self.step and not self.is_settled:
            kept = graph.heaviest_edges(self.options.edges)
            graph.settle(kept)
            self.average.links.settle(kept)
            self._is_settled = True

    @torch.no_grad()
    def update_average(self, weight: float | Tensor) -> None:
        """Move the average's dense weights toward the network's, by the step's `averaging_weight`."""
        table = self.network.embedding.table
        averaged: list[Tensor] = [each for each in self.average.parameters() if each is not table]
        latest: list[Tensor] = [each for each in self.network.parameters() if each is not table]
        moves = torch._foreach_sub(latest, averaged)
        torch._foreach_mul_(moves, weight)
        torch._foreach_add_(averaged, moves)

    def count_codes(self, counts: Tensor) -> None:
        """Set the dropout from the training rows that hold each code of the whole table."""
        chances = self.store.hold_drop_chances(lambda rows: drop_chances(counts[rows], self.options.value_dropout))
        self.network.embedding.drop_chances = chances

    def make_optimizers(self, table_optimizer: Callable[[Tensor, float], RowAdagrad]) -> None:
        options = self.options
        groups = [{"params": self.network_weights, "lr": options.learning_rate}]
        if self.network.links:
            rate = options.learning_rate * self.network.links.learning_rate_factor
            groups.append({"params": self.graph_weights, "lr": rate})
        epsilon = CAUTIOUS_EPSILON if self.network.schema.target.absent else 1e-8
        dense = torch.optim.Adam(groups, options.learning_rate, eps=epsilon, fused=True)
        self.use_optimizers(dense, table_optimizer(self.store.table, options.embedding_learning_rate))
