"""What the modules of tables and of logs share: a step's number, draws, rates and reward, and the state to save."""

from functools import cached_property
from math import cos, pi
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch import Tensor

from data_pipeline.randomness import uniform
from t2g.draws import uniform_on
from t2g.exchange import Exchange
from t2g.graph import sample_links, sparsity_loss
from t2g.reward import RunningReward, reinforcement_loss
from t2g.sparse import RowGradients, RowOptimizer

SHARED_TABLE = "average.embedding.table"
STEPS_BETWEEN_LOOKS = 20
USUAL_LOSS = 0.25
"""Below this loss the graph's own terms shrink with it, so that they never outweigh what is left to learn."""


def _under(prefix: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(f"{prefix}/"): each for name, each in state.items() if name.startswith(f"{prefix}/")}


def scheduled(optimizers: list[Any]) -> list[Any]:
    """optimizers: that of the dense weights, and that of the embedding table."""
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        group["initial_lr"] = group["lr"]
    return optimizers


class SteppedModule(LightningModule):
    options: Any
    network: Any
    scores: Any
    rows: int

    @property
    def provisional(self) -> bool:
        """Whether the model is still being pretrained, so that any later one replaces it, better or not."""
        return False

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.reward = RunningReward()
        self.wants_stop = False
        """Set on any one worker, this shows in the next step's `stop` on all of them."""
        self.steps: int | None = None
        """The length of the learning rates' schedule. By default it is the Trainer's."""
        self.asynchronous = False
        """No shape depends on the data, and the host waits for the device only in the steps that `looks`."""
        self.exchange, self.first_step = Exchange(), 0
        self._unchecked: Tensor | None = None
        self._restored: dict[str, Tensor] = {}

    @property
    def step(self) -> int:
        """Steps taken, those before `restore` included."""
        return self.first_step + self.global_step

    def training_state(self) -> dict[str, Tensor]:
        """With `step`, all that decides the steps to come: weights, the reward's statistics, the optimisers' sums."""
        self._check_now(self.step)
        state = {f"module/{name}": values for name, values in self.state_dict().items() if name != SHARED_TABLE}
        for i, optimizer in enumerate(self.trainer.optimizers):
            for index, sums in optimizer.state_dict()["state"].items():
                state |= {f"optimizer{i}/{index}/{name}": values for name, values in sums.items()}
        return state

    def restore(self, step: int, state: dict[str, Tensor]) -> None:
        """Call before `fit`, with what `training_state` gave."""
        self.first_step = step
        shared = {SHARED_TABLE: state["module/network.embedding.table"]} if SHARED_TABLE in self.state_dict() else {}
        self.load_state_dict(_under("module", state) | shared)
        self._restored = {name: values for name, values in state.items() if not name.startswith("module/")}

    def save_model(self, path: Path) -> None:
        """The model to use, without what only training needs."""
        raise NotImplementedError

    def on_train_start(self) -> None:
        self.schedule_steps = self.steps or self.trainer.estimated_stepping_batches
        for i, optimizer in enumerate(self.trainer.optimizers if self._restored else []):
            indices = {name.split("/")[0] for name in _under(f"optimizer{i}", self._restored)}
            sums = {int(index): _under(f"optimizer{i}/{index}", self._restored) for index in indices}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": sums})
        self._restored = {}

    def _check_finite(self, total: Tensor) -> None:
        self._unchecked = total if self._unchecked is None else self._unchecked + total
        if self.looks(self.step + 1):
            self._check_now(self.step + 1)

    def _check_now(self, step: int) -> None:
        total, self._unchecked = self._unchecked, None
        if total is not None and not total.isfinite():
            raise FloatingPointError(f"the loss is no longer finite at step {step:,}.")

    def looks(self, step: int) -> bool:
        """Whether the host reads that step's results."""
        return not self.asynchronous or step % STEPS_BETWEEN_LOOKS == 0

    def _rewarded(self, rewards: Tensor, standardise: bool) -> tuple[Tensor, dict[str, Tensor]]:
        """The sampled graphs' advantages, and what the step reports of them."""
        if not len(rewards):
            return rewards, {}
        advantages = self.reward.advantages(rewards, standardise)
        return advantages, {"reward": rewards.mean(), "reward_average": self.reward.average.clone()}

    def _graph_backward(
        self,
        log_weights: Tensor,
        gradient: Tensor,
        links: Tensor,
        rewards: Tensor,
        task_loss: Tensor,
        paper: bool = False,
    ) -> dict[str, Tensor]:
        """Equation 7's gradient for the graph's own weights. gradient: the task loss's, by the adjacency."""
        options, (advantages, results) = self.options, self._rewarded(rewards[: len(links)], standardise=not paper)
        loss = sparsity_loss(log_weights, options.lambda2, options.lambda3)
        if len(links):
            weight = options.lambda1 if paper else options.lambda1 / len(log_weights)
            loss = loss + weight * reinforcement_loss(log_weights, links, advantages)
        scale = 1 if paper else (task_loss / USUAL_LOSS).clamp(max=1)
        ((log_weights.exp() * gradient).sum() + scale * loss).backward()
        return results

    def _dense(self, links: bool) -> list[Tensor]:
        """The weights that make the graph, or all others but the embedding table."""
        return [weights for name, weights in self._trained if name.startswith("links.") == links]

    @cached_property
    def _trained(self) -> list[tuple[str, Tensor]]:
        return [(name, weights) for name, weights in self.network.named_parameters() if weights.requires_grad]

    def _draws(self, start: int, rows: int, each: int, purpose: str) -> Tensor:
        """Uniform numbers (rows, each) that depend on the seed, the step and the row, and not on the worker."""
        if self.asynchronous:
            key = self.options.seed, purpose, self.step
            return uniform_on(self.device, start * each, (start + rows) * each, *key).view(rows, each)
        draws = uniform(np.arange(start * each, (start + rows) * each), self.options.seed, purpose, self.step)
        return torch.from_numpy(draws.reshape(rows, each)).to(self.device)

    def _sample(self, adjacency: Tensor, graphs: int) -> Tensor:
        nodes, each = len(adjacency), self.options.links
        links = sample_links(adjacency, self._draws(0, nodes, graphs * each, "links"))
        return links.view(nodes, graphs, each).transpose(0, 1)

    def _update(self, touched: list[RowGradients]) -> None:
        dense, table = cast(list[LightningOptimizer], self.optimizers())
        decay = (1 + cos(pi * min(1.0, self.step / self.schedule_steps))) / 2
        for group in (*dense.param_groups, *table.param_groups):
            group["lr"] = group["initial_lr"] * decay
        # Lightning counts a step for each call on its wrapper, so the table's optimiser is called directly.
        sparse = cast(RowOptimizer, table.optimizer)
        sparse.gradients = touched
        sparse.step()
        dense.step()

    def on_validation_epoch_end(self) -> None:
        self._log_scores("valid")

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def _log_scores(self, split: str) -> None:
        scores = self.scores.compute()
        self.scores.reset()
        self.log_dict({f"{split}_{name}": value for name, value in scores.items()}, sync_dist=True, reduce_fx="max")
