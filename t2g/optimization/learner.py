"""What a step reads and changes, and the parts of a step that all models share. It knows nothing of Lightning."""

from functools import cached_property
from math import cos, pi
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_pipeline.core.randomness import stream, uniform
from t2g.distributed.store import EmbeddingStore, LocalStore
from t2g.nn.sparse import RowGradients, RowOptimizer
from t2g.numerics.draws import signed, uniform_on
from t2g.reward import RunningReward

GRAPH_WEIGHTS = "links."
"""The start of the names under which the graph's own weights are stored."""


class Learner:
    """A network with its reward, its optimisers and its place in the schedule."""

    dense_optimizer: torch.optim.Adam
    schedule_steps: int

    def __init__(self, network: Any, table: Tensor) -> None:
        self.network = network
        self.options = network.options
        self.reward = RunningReward()
        self.store: EmbeddingStore = LocalStore(table)
        self.step = 0
        """Steps taken."""
        self.wants_stop = False
        """Set on any one worker, this shows in the next step's `stop` on all of them."""
        self.asynchronous = False
        """No shape depends on the data, so that the host need not wait for the device."""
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
        """The weights that make the graph."""
        return [weights for name, weights in self._trained() if name.startswith(GRAPH_WEIGHTS)]

    @cached_property
    def network_weights(self) -> list[Tensor]:
        """All other weights that take a gradient."""
        return [weights for name, weights in self._trained() if not name.startswith(GRAPH_WEIGHTS)]

    def _trained(self) -> list[tuple[str, Tensor]]:
        return [(name, weights) for name, weights in self.network.named_parameters() if weights.requires_grad]

    def use_optimizers(self, dense: torch.optim.Adam, table: RowOptimizer) -> None:
        self.dense_optimizer = dense
        self.store.optimizer = table
        for group in (*dense.param_groups, *table.param_groups):
            group["initial_lr"] = group["lr"]

    def decay(self, step: int) -> float:
        """That step's learning rates as a fraction of the initial ones."""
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
        """This waits for the device."""
        total = self._unchecked
        self._unchecked = None
        if total is not None and not total.isfinite():
            raise FloatingPointError(f"the loss is no longer finite at step {self.step:,}.")

    def draws(self, start: int, rows: int, each: int, purpose: str) -> Tensor:
        """Uniform numbers (rows, each) that depend on the seed, the step and the row, and not on the worker."""
        key = (self.options.seed, purpose, self.step)
        first = start * each
        end = first + rows * each
        if self.asynchronous:
            return uniform_on(self.device, first, end, self.keys.get(purpose, signed(stream(*key)))).view(rows, each)
        return torch.from_numpy(uniform(np.arange(first, end), *key).reshape(rows, each)).to(self.device)

    def edge_draws(self, nodes: int, graphs: int) -> Tensor:
        """The uniform numbers (m, graphs * s) that decide this step's sampled graphs."""
        return self.draws(0, nodes, graphs * self.options.edges, "links")

    def sample_graphs(self, adjacency: Tensor, graphs: int) -> Tensor:
        """Equation 4: the edges (graphs, m, s) of this step's sampled graphs."""
        return self.network.links.sample(adjacency, self.edge_draws(len(adjacency), graphs), graphs)

    def take_rewards(self, rewards: Tensor, standardise: bool) -> tuple[Tensor, dict[str, Tensor]]:
        """The sampled graphs' advantages, and what the step reports of them."""
        if not len(rewards):
            return rewards, {}
        advantages = self.reward.advantages(rewards, standardise)
        return advantages, {"reward": rewards.mean(), "reward_average": self.reward.average.clone()}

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
        advantages, results = self.take_rewards(rewards[: len(edges)], standardise=not as_printed)
        penalty = self.network.links.penalty(task_loss, log_weights, edges, advantages, self.options, as_printed)
        # The task's loss is a plain number by now, so its gradient joins by the chain rule.
        through_adjacency = (log_weights.exp() * task_gradient).sum()
        (penalty + through_adjacency).backward()
        return results
