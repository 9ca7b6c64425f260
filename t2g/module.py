"""Table2Graph as a LightningModule: equation 7, one step at a time, on any number of workers."""

from math import cos, pi
from typing import Any, cast

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch import Tensor

from data_pipeline.datamodule import TableDataModule
from data_pipeline.errors import InputError
from data_pipeline.loader import Batch
from data_pipeline.randomness import uniform
from t2g.averaging import follow, twin_of
from t2g.embedding import drop_values
from t2g.exchange import exchange
from t2g.gradients import accumulate_gradients
from t2g.graph import sample_links, sparsity_loss
from t2g.metrics import Scores
from t2g.network import build_network
from t2g.options import ModelOptions
from t2g.precision import choose_precision
from t2g.reward import RunningReward, plan_probes, reinforcement_loss, relative_rewards
from t2g.sparse import RowAdagrad, RowGradients
from t2g.tasks import predictions
from t2g.weighting import TrainingLoss

SHARED_TABLE = "average.embedding.table"
USUAL_LOSS = 0.25
"""Below this loss the graph's own terms shrink with it, so that they never outweigh what is left to learn."""
GRAPH_RATE = 10.0
"""A free graph learns this many times as fast as the other weights."""


def _under(prefix: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(f"{prefix}/"): each for name, each in state.items() if name.startswith(f"{prefix}/")}


class Table2GraphModule(LightningModule):
    """Trains on a `TableDataModule`, under one device or DDP. It sums gradients over the workers itself.

    Logs `valid_loss` and the task's scores as `valid_*` and `test_*`. Leave the Trainer's precision at its default,
    and set `options.precision`.
    """

    code_counts: Tensor

    def __init__(self, data: TableDataModule, options: ModelOptions | None = None) -> None:
        super().__init__()
        self.automatic_optimization = False
        dataset = data.dataset
        self.rows = dataset.rows["train"]
        self.options = (options or ModelOptions()).for_table(self.rows, len(dataset.schema.features))
        self.network = build_network(dataset.schema, self.options)
        self.average = twin_of(self.network)
        """The model to use: it validates, tests and predicts."""
        self.loss = TrainingLoss(dataset.schema.target, self.options.class_weight)
        self.reward = RunningReward()
        self.scores = Scores(dataset.schema.target)
        self.register_buffer("code_counts", torch.from_numpy(dataset.code_counts()), persistent=False)
        self.wants_stop = False
        """Set on any one worker, this shows in the next step's `stop` on all of them."""
        self.steps: int | None = None
        """The length of the learning rates' schedule. By default it is the Trainer's."""
        self.first_step = 0
        self._restored: dict[str, Tensor] = {}

    @property
    def step(self) -> int:
        """Steps taken, those before `restore` included."""
        return self.first_step + self.global_step

    def training_state(self) -> dict[str, Tensor]:
        """With `step`, all that decides the steps to come: weights, the reward's statistics, the optimisers' sums."""
        state = {f"module/{name}": values for name, values in self.state_dict().items() if name != SHARED_TABLE}
        for i, optimizer in enumerate(self.trainer.optimizers):
            for index, sums in optimizer.state_dict()["state"].items():
                state |= {f"optimizer{i}/{index}/{name}": values for name, values in sums.items()}
        return state

    def restore(self, step: int, state: dict[str, Tensor]) -> None:
        """Call before `fit`, with what `training_state` gave."""
        self.first_step = step
        self.load_state_dict(_under("module", state) | {SHARED_TABLE: state["module/network.embedding.table"]})
        self._restored = {name: values for name, values in state.items() if not name.startswith("module/")}

    @property
    def precision_in_use(self) -> str:
        return choose_precision(self.options.precision, self.rows, self.device)

    def adjacency(self) -> Tensor:
        """The learned graph (m, m), in the order of the schema's features. Each row sums to 1."""
        if (logarithms := self.average.log_adjacency()) is None:
            raise InputError(f"the model {self.options.model!r} learns no graph.")
        return logarithms.detach().exp()

    def forward(self, codes: Tensor, numbers: Tensor) -> Tensor:
        return self.average.eval()(codes, numbers)

    def configure_optimizers(self) -> Any:
        rate, links, others = self.options.learning_rate, self._dense(links=True), self._dense(links=False)
        link_rate = rate * GRAPH_RATE if self.options.graph == "free" else rate
        groups: list[dict[str, Any]] = [{"params": others}]
        groups += [{"params": links, "lr": link_rate}] if links else []
        assert self.options.embedding_learning_rate is not None
        optimizers = [
            torch.optim.Adam(groups, rate, fused=True),
            RowAdagrad(self.network.embedding.table, self.options.embedding_learning_rate),
        ]
        for group in (group for optimizer in optimizers for group in optimizer.param_groups):
            group["initial_lr"] = group["lr"]
        return optimizers

    def on_train_start(self) -> None:
        self.schedule_steps = self.steps or self.trainer.estimated_stepping_batches
        for i, optimizer in enumerate(self.trainer.optimizers if self._restored else []):
            indices = {name.split("/")[0] for name in _under(f"optimizer{i}", self._restored)}
            sums = {int(index): _under(f"optimizer{i}/{index}", self._restored) for index in indices}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": sums})
        self._restored = {}
        self.arithmetic = torch.bfloat16 if self.precision_in_use == "bf16" else torch.float32

    def training_step(self, batch: Batch, batch_index: int) -> dict[str, Tensor]:
        """Returns the global batch's `loss`, `reward` and `reward_average`, and whether any worker said `stop`."""
        network, options = self.network, self.options
        log_weights, paper = network.log_adjacency(), options.reward == "paper"
        probes = plan_probes(batch.size, 0 if paper or log_weights is None else options.graphs)
        graph = links = None
        if log_weights is not None:
            adjacency = log_weights.detach().exp()
            graph = network.with_loops(adjacency).requires_grad_()
            links = self._sample(adjacency, min(1, options.graphs) if paper else len(probes.rows))
        summed = [*self._dense(links=False), *([] if graph is None else [graph])]
        for weights in (*summed, *self._dense(links=True)):
            weights.grad = torch.zeros_like(weights)
        share = accumulate_gradients(
            network, self.loss, self._with_dropout(batch), graph, links, probes, self.arithmetic
        )
        gradients = [cast(Tensor, weights.grad) for weights in summed]
        stop = share.loss.new_tensor(self.wants_stop)
        touched = exchange([share.loss, share.probe_losses, stop, *gradients], share.touched)

        # From here on every worker holds the same numbers, and repeats the same arithmetic.
        loss = share.loss / batch.size
        if not (loss + sum(gradient.div_(batch.size).sum() for gradient in gradients)).isfinite():
            raise FloatingPointError(f"the loss is no longer finite at step {self.step + 1:,}.")
        results = {"loss": loss, "stop": stop}
        if log_weights is not None and links is not None:
            rewards = 1 / (loss[None] + 1e-12) if paper else relative_rewards(*share.probe_losses)
            results |= self._graph_backward(log_weights, gradients[-1], links, rewards, loss)
        self._update(touched)
        return results

    def _graph_backward(
        self, log_weights: Tensor, gradient: Tensor, links: Tensor, rewards: Tensor, task_loss: Tensor
    ) -> dict[str, Tensor]:
        """Equation 7's gradient for the graph's own weights. gradient: the task loss's, by the adjacency."""
        options, results, paper = self.options, {}, self.options.reward == "paper"
        assert options.lambda1 is not None and options.lambda2 is not None and options.lambda3 is not None
        loss = sparsity_loss(log_weights, options.lambda2, options.lambda3)
        if len(links):
            advantages = self.reward.advantages(rewards, standardise=not paper)
            weight = options.lambda1 if paper else options.lambda1 / len(log_weights)
            loss = loss + weight * reinforcement_loss(log_weights, links, advantages)
            results = {"reward": rewards.mean(), "reward_average": self.reward.average.clone()}
        scale = 1 if paper else (task_loss / USUAL_LOSS).clamp(max=1)
        ((log_weights.exp() * gradient).sum() + scale * loss).backward()
        return results

    def _dense(self, links: bool) -> list[Tensor]:
        """The weights that make the graph, or all others but the embedding table."""
        named = self.network.named_parameters()
        return [weights for name, weights in named if weights.requires_grad and name.startswith("links.") == links]

    def _draws(self, start: int, rows: int, each: int, purpose: str) -> Tensor:
        """Uniform numbers (rows, each) that depend on the seed, the step and the row, and not on the worker."""
        draws = uniform(np.arange(start * each, (start + rows) * each), self.options.seed, purpose, self.step)
        return torch.from_numpy(draws.reshape(rows, each)).to(self.device)

    def _sample(self, adjacency: Tensor, graphs: int) -> Tensor:
        nodes, each = len(adjacency), self.options.links
        links = sample_links(adjacency, self._draws(0, nodes, graphs * each, "links"))
        return links.view(nodes, graphs, each).transpose(0, 1)

    def _with_dropout(self, batch: Batch) -> Batch:
        if not self.options.value_dropout:
            return batch
        rows, nodes = batch.codes.shape
        counts = self.code_counts.index_select(0, (batch.codes + self.network.embedding.starts).flatten())
        draws = self._draws(batch.start, rows, nodes, "dropout")
        return batch._replace(
            codes=drop_values(batch.codes, counts.view(rows, nodes), draws, self.options.value_dropout)
        )

    def _update(self, touched: RowGradients) -> None:
        dense, table = cast(list[LightningOptimizer], self.optimizers())
        decay = (1 + cos(pi * min(1.0, self.step / self.schedule_steps))) / 2
        for group in (*dense.param_groups, *table.param_groups):
            group["lr"] = group["initial_lr"] * decay
        # Lightning counts a step for each call on its wrapper, so the table's optimiser is called directly.
        sparse = cast(RowAdagrad, table.optimizer)
        sparse.gradients = touched
        sparse.step()
        step = self.step
        dense.step()
        follow(self.average, self.network, step)

    def validation_step(self, batch: Batch, batch_index: int) -> None:
        self.scores.update(self(batch.codes, batch.numbers), batch.target, batch.weight.prod(dim=1))

    def test_step(self, batch: Batch, batch_index: int) -> None:
        self.validation_step(batch, batch_index)

    def predict_step(self, batch: Batch, batch_index: int) -> Tensor:
        return predictions(self(batch.codes, batch.numbers), self.network.schema.target)

    def on_validation_epoch_end(self) -> None:
        self._log_scores("valid")

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def _log_scores(self, split: str) -> None:
        scores = self.scores.compute()
        self.scores.reset()
        self.log_dict({f"{split}_{name}": value for name, value in scores.items()}, sync_dist=True, reduce_fx="max")
