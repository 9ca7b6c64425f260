"""Table2Graph as a LightningModule: equation 7, one step at a time, on any number of workers."""

from math import cos, pi
from typing import Any, cast

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch import Tensor

from data_pipeline.datamodule import TableDataModule
from data_pipeline.loader import Batch
from data_pipeline.randomness import uniform
from t2g.embedding import drop_values
from t2g.exchange import exchange
from t2g.gradients import accumulate_gradients
from t2g.graph import sample_links, sparsity_loss
from t2g.metrics import Scores
from t2g.network import Table2GraphNetwork
from t2g.options import ModelOptions
from t2g.precision import choose_precision
from t2g.reward import RunningReward, plan_probes, reinforcement_loss, relative_rewards
from t2g.sparse import RowAdagrad, RowGradients
from t2g.tasks import predictions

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
        self.network = Table2GraphNetwork(dataset.schema, self.options)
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
        state = {f"module/{name}": values for name, values in self.state_dict().items()}
        for i, optimizer in enumerate(self.trainer.optimizers):
            for index, sums in optimizer.state_dict()["state"].items():
                state |= {f"optimizer{i}/{index}/{name}": values for name, values in sums.items()}
        return state

    def restore(self, step: int, state: dict[str, Tensor]) -> None:
        """Call before `fit`, with what `training_state` gave."""
        self.first_step = step
        self.load_state_dict(_under("module", state))
        self._restored = {name: values for name, values in state.items() if not name.startswith("module/")}

    @property
    def precision_in_use(self) -> str:
        return choose_precision(self.options.precision, self.rows, self.device)

    def adjacency(self) -> Tensor:
        """The learned graph (m, m), in the order of the schema's features. Each row sums to 1."""
        return self.network.log_adjacency().detach().exp()

    def forward(self, codes: Tensor, numbers: Tensor) -> Tensor:
        return self.network(codes, numbers)

    def configure_optimizers(self) -> Any:
        rate, links = self.options.learning_rate, list(self.network.links.parameters())
        others = [weights for weights in self._dense() if all(weights is not link for link in links)]
        link_rate = rate * GRAPH_RATE if self.options.graph == "free" else rate
        groups: list[dict[str, Any]] = [{"params": others}, {"params": links, "lr": link_rate}]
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
        assert options.lambda1 is not None and options.lambda2 is not None and options.lambda3 is not None
        log_weights = network.log_adjacency()
        adjacency = log_weights.exp()
        graph = network.with_loops(adjacency.detach()).requires_grad_()
        for weights in (*self._dense(), graph):
            weights.grad = torch.zeros_like(weights)
        paper = options.reward == "paper"
        probes = plan_probes(batch.size, 0 if paper else options.graphs)
        links = self._sample(adjacency.detach(), min(1, options.graphs) if paper else len(probes.rows))
        share = accumulate_gradients(network, self._with_dropout(batch), graph, links, probes, self.arithmetic)

        summed = [graph, *(w for name, w in network.named_parameters() if w.requires_grad and "links." not in name)]
        gradients = [cast(Tensor, weights.grad) for weights in summed]
        stop = share.loss.new_tensor(self.wants_stop)
        touched = exchange([share.loss, share.probe_losses, stop, *gradients], share.touched)

        # From here on every worker holds the same numbers, and repeats the same arithmetic.
        loss = share.loss / batch.size
        if not (loss + sum(gradient.div_(batch.size).sum() for gradient in gradients)).isfinite():
            raise FloatingPointError(f"the loss is no longer finite at step {self.step + 1:,}.")
        graph_loss = (adjacency * gradients[0]).sum() + sparsity_loss(log_weights, options.lambda2, options.lambda3)
        results = {"loss": loss, "stop": stop}
        if len(links):
            rewards = 1 / (loss[None] + 1e-12) if paper else relative_rewards(*share.probe_losses)
            advantages = self.reward.advantages(rewards, standardise=not paper)
            weight = options.lambda1 if paper else options.lambda1 / len(adjacency)
            graph_loss = graph_loss + weight * reinforcement_loss(log_weights, links, advantages)
            results |= {"reward": rewards.mean(), "reward_average": self.reward.average.clone()}
        graph_loss.backward()
        self._update(touched)
        return results

    def _dense(self) -> list[Tensor]:
        return [weights for weights in self.network.parameters() if weights.requires_grad]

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
        dense.step()

    def validation_step(self, batch: Batch, batch_index: int) -> None:
        self.scores.update(self.network(batch.codes, batch.numbers), batch.target)

    def test_step(self, batch: Batch, batch_index: int) -> None:
        self.validation_step(batch, batch_index)

    def predict_step(self, batch: Batch, batch_index: int) -> Tensor:
        return predictions(self.network(batch.codes, batch.numbers), self.network.schema.target)

    def on_validation_epoch_end(self) -> None:
        self._log_scores("valid")

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def _log_scores(self, split: str) -> None:
        scores = self.scores.compute()
        self.scores.reset()
        self.log_dict({f"{split}_{name}": value for name, value in scores.items()}, sync_dist=True, reduce_fx="max")
